"""params.yaml: typed defaults, then the file, then the flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, cast

lazy from omegaconf import OmegaConf
lazy from omegaconf.errors import OmegaConfBaseException

from unshard.containers.documents import parse_yaml, read_text
from unshard.containers.place import is_remote, local_path, open_place
from unshard.errors import Refusal, UsageError
from unshard.evaluation import text as texts
from unshard.evaluation.text import Text
from unshard.pipeline.options import DEFAULT_TOLERANCE, Options

FILE = "params.yaml"


@dataclass
class Parity:
    tolerance: float = DEFAULT_TOLERANCE
    device: str = "auto"


@dataclass
class Evaluate:
    text: str | None = None
    max_tokens: int | None = None


@dataclass
class Registry:
    experiment: str = "unshard"
    alias: str = "champion"
    keep: int | None = None

    def __post_init__(self) -> None:
        if self.keep is not None and self.keep < 1:
            raise UsageError(f"keep is {self.keep}. Write 1 or more, or leave it out to keep all.")


@dataclass
class Watch:
    runs: dict[str, Any] | None = None
    steps: str = "all"  # or "latest", or N for the steps whose number N divides
    cron: str | None = None
    interval: int = 300
    settle: float = 10


@dataclass
class Cluster:
    scheduler: str | None = None


@dataclass(frozen=True)
class Model:
    name: str
    source: str
    options: dict[str, Any]
    evaluate: dict[str, Any] = field(default_factory=dict)  # it wins over the file's section


class Params:
    """Each section is checked when it is used, since the file may also serve a training project."""

    def __init__(self, folder: Path | str = ".") -> None:
        self.folder = local_path(folder)
        file = self.folder / FILE
        try:
            has_text = file.exists() and file.stat().st_size
            tree = parse_yaml(FILE, read_text(open_place(file))) if has_text else None
        except Refusal as refusal:
            raise UsageError(str(refusal)) from None
        self._tree: dict[str, Any] = _section(FILE, tree)

    @property
    def registry(self) -> Registry:
        return _typed(Registry, "registry", self._tree.get("registry"))

    @property
    def cluster(self) -> Cluster:
        return _typed(Cluster, "cluster", self._tree.get("cluster"))

    @property
    def watch(self) -> Watch:
        watch = _typed(Watch, "watch", self._tree.get("watch"))
        if watch.steps not in ("all", "latest") and not (
            watch.steps.isdecimal() and int(watch.steps)
        ):
            raise UsageError(
                f"{FILE}: watch.steps is {watch.steps}. Write all, latest or a number."
            )
        return watch

    @property
    def models(self) -> dict[str, Model]:
        return self._models("models", self._tree.get("models"))

    @property
    def watched(self) -> dict[str, Model]:
        return self._models("watch.runs", self.watch.runs) or self.models

    def listed_options(self, name: str | None) -> dict[str, Any]:
        """Those that the file gives a model of this name, for any checkpoint of it."""
        listed = (self.models | self.watched).get(name) if name else None
        return listed.options if listed else {}

    def evaluate(self, name: str | None = None) -> Evaluate:
        # A training project may have a section of this name too.
        section = self._tree.get("evaluate")
        keys = map(str, section) if isinstance(section, dict) else ()
        is_ours = any(get_close_matches(key, vars(Evaluate()), cutoff=0.8) for key in keys)
        shared = vars(_typed(Evaluate, "evaluate", section if is_ours else None))
        entries = (self.models.get(name), self.watched.get(name)) if name else ()
        chosen = Evaluate(**shared | {k: v for e in entries if e for k, v in e.evaluate.items()})
        return replace(chosen, text=chosen.text and self.resolve(chosen.text))

    def text(self, name: str) -> Text | None:
        """What a model of this name is evaluated on."""
        chosen = self.evaluate(name)
        return texts.read(open_place(chosen.text), chosen.max_tokens) if chosen.text else None

    def options(self, *layers: Mapping[str, Any]) -> Options:
        parity = _typed(Parity, "parity", self._tree.get("parity"))
        options = self.layered(vars(parity), *layers)
        for name in ("tokenizer", "expect"):
            if options.get(name) and Path(path := self.resolve(options[name])).exists():
                options[name] = path  # a tokenizer may also be a hub name
        if options.get("base"):
            options["base"] = self.resolve(options["base"])
        return Options(**options)

    @staticmethod
    def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
        """Later layers win. A value of None in a layer means that it was not given."""
        merged: dict[str, Any] = {}
        for layer in layers:
            given = {key: value for key, value in layer.items() if value is not None}
            for one, other in [("tokenizer", "no_tokenizer"), ("expect", "no_parity")]:
                if given.get(one) or given.get(other):
                    merged = {k: v for k, v in merged.items() if k not in (one, other)}
            ignored = [*merged.get("ignore_settings", ()), *given.get("ignore_settings", ())]
            merged |= given | {"set": merged.get("set", {}) | given.get("set", {})}
            merged |= {"ignore_settings": ignored} if ignored else {}
        return merged

    def resolve(self, address: str) -> str:
        """Paths in the file start from its folder."""
        return address if is_remote(address) else str(local_path(address, self.folder))

    def _models(self, section: str, entries: Any) -> dict[str, Model]:
        models = {}
        for key, entry in _section(f"{FILE}: {section}", entries).items():
            where = f"{section}.{key}"
            options = {
                str(name).replace("-", "_"): value
                for name, value in _section(f"{FILE}: {where}", entry).items()
                if value is not None
            }
            _require_literal(where, options)
            source = options.pop("source", None)
            if not isinstance(source, str) or not source:
                raise UsageError(f"{FILE}: {where} needs a `source`, the path of its checkpoint.")
            evaluate = _given(Evaluate, f"{where}.evaluate", options.pop("evaluate", None))
            options = _given(Options, where, options)
            models[str(key)] = Model(str(key), self.resolve(source), options, evaluate)
        return models


def _section(where: str, values: Any) -> dict[str, Any]:
    if values is not None and not isinstance(values, dict):
        raise UsageError(f"{where} must hold `key: value` lines.")
    return values or {}


def _require_literal(where: str, values: object) -> None:
    if "${" in str(values):
        raise UsageError(f"{FILE}: {where} uses ${{...}}, which DVC would not resolve.")


def _given(schema: type, where: str, values: Any) -> dict[str, Any]:
    """Typed, and without the defaults."""
    typed = vars(_typed(schema, where, values))
    return {name: typed[name] for name in values or () if name in typed}


def _typed[T](schema: type[T], where: str, values: Any) -> T:
    values = {k: v for k, v in _section(f"{FILE}: {where}", values).items() if v is not None}
    if not values:
        return schema()  # spares OmegaConf's import
    _require_literal(where, values)
    try:
        return cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), values)))
    except (OmegaConfBaseException, TypeError) as error:
        key = getattr(error, "full_key", None)
        problem = str(error).splitlines()[0].rstrip(".")
        raise UsageError(f"{FILE}: {where}{f'.{key}' if key else ''}: {problem}.") from None
    except UsageError as error:
        raise UsageError(f"{FILE}: {where}: {error}") from None
