"""The one door: every place notes here what it looks for and what it reads."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from unshard.containers.blob import Scratch
from unshard.containers.store import Found, Store
from unshard.errors import Refusal
from unshard.workers import each


class Inputs:
    def __init__(self, scratch_folder: Path | None = None) -> None:
        self.scratch = Scratch(scratch_folder)
        self.documents: set[str] = set()  # a digest of each config and tokenizer file
        # Also the files that were not there, since one that appears can change the result.
        self._stamps: dict[Store, dict[str, str | None]] = defaultdict(dict)
        self._listed: dict[Store, set[str]] = defaultdict(set)

    def note_file(self, store: Store, path: str, found: Found | None) -> None:
        if not store.is_archive:
            self._stamps[store].setdefault(path, found and found.stamp)

    def note_folder(self, store: Store, path: str) -> None:
        if not store.is_archive:
            self._listed[store].add(path)

    def note_document(self, content: bytes | str) -> None:
        data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        self.documents.add(hashlib.sha256(data).hexdigest())

    def paths(self) -> Iterator[tuple[Store, str]]:
        """All that was looked for or listed."""
        for store, paths in (*self._stamps.items(), *self._listed.items()):
            yield from ((store, path) for path in paths)

    def has_looked_in(self, store: Store, folder: str) -> bool:
        return any(s is store and f"{path}/".startswith(f"{folder}/") for s, path in self.paths())

    def require_unchanged(self) -> None:
        """A file that has gone since it was read does no harm: trainers delete old saves."""
        for store, stamps in self._stamps.items():
            paths, present = [path for path in stamps if stamps[path]], store.without_cache()
            by_folder = {posixpath.dirname(path): path for path in paths}
            each(present.find, by_folder.values(), are_requests=store.is_distant)  # to list them
            for path in paths:
                if (found := present.find(path)) and found.stamp != stamps[path]:
                    raise Refusal(
                        f"{found.blob.name} changed while it was being read. Let the save finish."
                    )
