"""What the watcher remembers of each step: its outcome, and the state of all that it read."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from unshard.containers.place import Place, open_place
from unshard.containers.store import Store
from unshard.pipeline import planning
from unshard.pipeline.params import Model, Params
from unshard.pipeline.planning import Planned
from unshard.privacy import without_credentials


@dataclass(frozen=True)
class Entry:
    """What is remembered of one step."""

    stamp: str = ""
    inputs: list[list[str]] | None = None  # host and path of each; 0.1.0 did not note them
    fingerprint: str | None = None  # of its version
    attempts: int = 0
    has_all_inputs: bool = True  # or the survey stopped early
    outline: str = ""  # of a step in a bucket; it takes the stamp's place once that is registered
    text: str | None = None  # the digest of the one that it was tried with
    model_created: int | None = None  # see `History.created`


class Memory:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._entries: dict[str, Any] = json.loads(file.read_text()) if file.exists() else {}

    @staticmethod
    def of(params: Params) -> Memory:
        return Memory(params.folder / ".unshard" / "watched.json")

    def __getitem__(self, step: Model) -> Entry:
        return Entry(**self._entries.get(_key(step), {}))

    def __setitem__(self, step: Model, entry: Entry) -> None:
        self._entries[_key(step)] = asdict(entry)
        self._save()

    def expire_all_but(self, name: str, present: Iterable[Model]) -> None:
        """A step that leaves its run and comes back has to claim the alias anew."""
        gone = self._entries.keys() - set(map(_key, present))
        entries = (self._entries[key] for key in gone if key.startswith(f"{name}: "))
        if stamped := [entry for entry in entries if entry.get("stamp")]:
            for entry in stamped:
                entry["stamp"] = ""
            self._save()

    def _save(self) -> None:
        self._file.with_suffix(".new").write_text(json.dumps(self._entries, indent=2))
        self._file.with_suffix(".new").replace(self._file)


@dataclass(frozen=True)
class Survey:
    """What a look at one step found, before anything is converted."""

    inputs: list[list[str]]
    planned: Planned | None  # unless it is refused


def survey(step: Model, params: Params) -> Survey:
    """Reads the step as a conversion would, to learn which other files bear on it."""
    source, planned = planning.open_source(step.source, near=params.folder), None
    options = params.options(step.options)
    with suppress(Exception):  # the conversion will meet the same, and report it
        planned = planning.plan(planning.load(source, options))
    if options.expect:
        open_place(options.expect, source.inputs).find()
    host_of = cache(_host)
    own, noted = (
        f"{source.path}/",
        {(host_of(store), path) for store, path in source.inputs.paths()},
    )
    # The step's own files are always watched, and the folders above it change with each new step.
    outside = [
        [host, path]
        for host, path in sorted(noted)
        if host != host_of(source.store)
        or not (f"{path}/".startswith(own) or own.startswith(f"{path}/"))
    ]
    return Survey(outside, planned)


def stamp(step: Model, inputs: list[list[str]], params: Params, in_outline: bool = False) -> str:
    """Changes with the step's files, with those other files, and with its options.

    In outline it leaves out the arrays, each of which would cost a bucket a listing.
    """
    walked = open_place(step.source).walk(with_arrays=not in_outline)
    files = [(path, found.stamp, found.touched, found.modified) for path, found in walked]
    others = [
        (found.stamp, found.touched) if (found := place.find()) else place.names()
        for place in _places(step, inputs)
    ]
    options = without_credentials(params.options(step.options))
    return hashlib.sha256(repr([files, others, options]).encode()).hexdigest()


def is_unchanged(step: Model, entry: Entry, params: Params) -> bool:
    if entry.inputs is None or not entry.stamp:
        return False
    if entry.fingerprint and entry.outline:
        return entry.outline == stamp(step, entry.inputs, params, in_outline=True)
    return entry.stamp == stamp(step, entry.inputs, params)


def _places(step: Model, inputs: list[list[str]]) -> list[Place]:
    """Opened with the credentials of the step's own addresses."""
    typed = (step.source, *map(step.options.get, ("tokenizer", "expect", "base")))
    roots = {_host(place.store): place for place in map(open_place, filter(None, ("/", *typed)))}
    return [roots[host].at(path) for host, path in inputs if host in roots]


def _host(store: Store) -> str:
    return without_credentials(store.address("/"))


def _key(step: Model) -> str:
    return f"{step.name}: {without_credentials(step.source)}"
