"""The files of a registered version."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri

from unshard.containers.place import Place, open_place
from unshard.errors import Refusal
from unshard.pipeline import files, record
from unshard.pipeline.contents import Contents
from unshard.pipeline.record import NewerFormat, Record
from unshard.registry.package import LOADER_FILES, TOKENIZER, WEIGHTS


class Altered(Exception):
    """A version's files are not those that its record lists."""


class StoredModel:
    def __init__(self, location: str, working_folder: Path) -> None:
        """Files from a server pass through the working folder."""
        self._repository = get_artifact_repository(location)
        is_local = is_local_uri(location, is_tracking_or_registry_uri=False)
        self._folder = Path(local_file_uri_to_path(location)) if is_local else None
        self._scratch = working_folder / ".unshard"

    @staticmethod
    def of(client: Any, version: Any, working_folder: Path) -> StoredModel:
        location = client.get_model_version_download_uri(version.name, version.version)
        return StoredModel(location, working_folder)

    def delete(self) -> None:
        self._repository.delete_artifacts()

    @contextmanager
    def opened(self) -> Iterator[Place]:
        """The whole Transformers folder, with the recorded bytes."""
        if not (listed := self.record()):
            raise Altered
        with self._holding(*(f"{WEIGHTS}/{name}" for name in listed.own_files)) as root:
            if not Contents.read(root / WEIGHTS).is_intact:
                raise Altered
            yield root / WEIGHTS

    def write(self, folder: Path, names: list[str]) -> None:
        """Only these files, and in a copy that no write to `folder` can reach."""
        if self._folder:
            files.copy(names, folder, self._folder / WEIGHTS)
            return
        for name in map(Path, names):
            self._repository.log_artifact(str(folder / name), (WEIGHTS / name).parent.as_posix())

    def record(self) -> Record | None:
        """None if it is missing or damaged."""
        try:
            with self._holding(f"{WEIGHTS}/{record.RECORD}") as root:
                return Record.read(root / WEIGHTS)
        except NewerFormat:
            raise
        except Refusal:
            return None

    def read(self, names: Sequence[str]) -> dict[str, bytes]:
        with self._holding(*(f"{WEIGHTS}/{name}" for name in names)) as root:
            return (root / WEIGHTS).read_present(names)

    def is_intact(self, listed: Record) -> bool:
        """Whether it can load, and holds the recorded bytes and nothing besides."""
        if not self._names("") >= LOADER_FILES:
            return False
        if not self._names(WEIGHTS) <= {"conversion", *listed.own_files}:
            return False
        wanted = {f"{WEIGHTS}/{name}": checksum for name, checksum in listed.files.items()}
        wanted |= {f"{TOKENIZER}/{n}": listed.files.get(n, -1) for n in self._names(TOKENIZER)}
        groups = [list(wanted)] if self._folder else [[path] for path in wanted]
        try:
            for paths in groups:
                with self._holding(*paths) as root:
                    if not record.checksums(root, paths).items() <= wanted.items():
                        return False
        except Refusal:
            return False
        return True

    def _names(self, folder: str) -> set[str]:
        return {Path(entry.path).name for entry in self._repository.list_artifacts(folder or None)}

    @contextmanager
    def _holding(self, *paths: str) -> Iterator[Place]:
        """A folder that has these files, as far as the version has them."""
        if self._folder:
            yield open_place(self._folder)
            return
        self._scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            for path in paths:
                parent, _, name = path.rpartition("/")
                if name in self._names(parent):
                    self._repository.download_artifacts(path, folder)
            yield open_place(folder)
