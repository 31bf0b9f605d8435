"""OUT: what is there now, and how a finished folder takes its place."""

import hashlib
import os
from abc import ABC, abstractmethod
from functools import partial
from pathlib import Path

from unshard.containers.place import Place, is_remote, local_path, open_place
from unshard.errors import Refusal
from unshard.pipeline import record
from unshard.pipeline.workspace import Workspace, remove, sync

LAST = "config.json"  # a folder without it does not load
INSIDE = ".unshard-partial"


class Destination(ABC):
    address: str
    workspace_root: Path
    failed_report: Path

    def place(self) -> Place:
        return open_place(self.address)

    def is_vacant(self) -> bool:
        """An upload that was cut short counts as nothing."""
        place = self.place()
        if place.is_file():
            raise Refusal(f"{self.address} is a file. OUT has to be a folder.")
        names = set(place.names()) - {INSIDE, "lost+found"}
        return not names or (LAST not in names and (place / record.RECORD).exists())

    def require_converted(self) -> None:
        if not (self.place() / record.RECORD).exists():
            raise Refusal(
                f"{self.address} already exists, and is not a model that unshard converted. Not "
                "even --overwrite replaces it. Choose another OUT."
            )

    @abstractmethod
    def is_intact(self, files: dict[str, int]) -> bool: ...

    @abstractmethod
    def publish(self, workspace: Workspace) -> None: ...

    @abstractmethod
    def local_copy(self, workspace: Workspace) -> Path: ...

    def recover(self, workspace: Workspace) -> None:  # noqa: B027
        """Undoes a publication that a crash cut short."""


class Folder(Destination):
    def __init__(self, address: str) -> None:
        self._path = path = local_path(address).resolve()
        self.address = str(path)
        # A mounted volume cannot be renamed, and a shell should not lose its working folder.
        self._in_place = path.is_dir() and (
            os.path.ismount(path) or path == Path.cwd() or not os.access(path.parent, os.W_OK)
        )
        self.workspace_root = (
            path / INSIDE if self._in_place else path.with_name(f".{path.name}.partial")
        )
        beside = (
            path.parent if os.access(path.parent, os.W_OK) or not self._in_place else Path.cwd()
        )
        self.failed_report = beside / f"{path.name}.report.html"

    def is_intact(self, files: dict[str, int]) -> bool:
        try:
            return record.checksums(self.place(), files) == files
        except Refusal:
            return False

    def local_copy(self, workspace: Workspace) -> Path:
        return self._path

    def publish(self, workspace: Workspace) -> None:
        for path in [*workspace.model.rglob("*"), workspace.model]:
            sync(path)
        if self._in_place:
            old = [path for path in self._path.iterdir() if path.name not in (INSIDE, "lost+found")]
            for path in sorted(old, key=lambda path: (path.name != LAST, path.is_dir())):
                remove(path)
            for path in sorted(
                workspace.model.iterdir(), key=lambda p: (p.name == LAST, p.is_file())
            ):
                path.rename(self._path / path.name)
        else:
            if self._path.exists():
                self._path.rename(workspace.replaced)
            workspace.model.rename(self._path)
        sync(self._path if self._in_place else self._path.parent)
        self.recover(workspace)

    def recover(self, workspace: Workspace) -> None:
        if workspace.replaced.exists() and not self._path.exists():
            workspace.replaced.rename(self._path)
        remove(workspace.replaced)


class Bucket(Destination):
    """The model is built and proven on the local disk, then uploaded."""

    def __init__(self, address: str, folder: Path) -> None:
        from unshard.containers.remote import open_filesystem, reaching

        self.address = address.rstrip("/")
        self._filesystem, self._path = open_filesystem(address)
        self._reaching = partial(reaching, self.address)
        self.workspace_root = (
            folder / ".unshard" / hashlib.sha256(self.address.encode()).hexdigest()[:16]
        )
        self.failed_report = folder / f"{self._path.rpartition('/')[2]}.report.html"

    def is_intact(self, files: dict[str, int]) -> bool:
        """Weights are only looked for: to check them would be to download them."""
        place = self.place()
        small = {name: crc for name, crc in files.items() if not name.endswith(".safetensors")}
        return (
            all((place / name).is_file() for name in files)
            and record.checksums(place, small) == small
        )

    def local_copy(self, workspace: Workspace) -> Path:
        with self._reaching():
            for path in self._filesystem.find(self._path):
                name = path.removeprefix(self._path + "/")
                file = Path((open_place(workspace.model) / name).path)
                file.parent.mkdir(exist_ok=True, parents=True)
                self._filesystem.get_file(path, str(file))
        return workspace.model

    def publish(self, workspace: Workspace) -> None:
        files = {
            str(p.relative_to(workspace.model)): p
            for p in workspace.model.rglob("*")
            if p.is_file()
        }
        with self._reaching():
            old = {
                path.removeprefix(self._path + "/") for path in self._filesystem.find(self._path)
            }
            for name in sorted(old - (files.keys() - {LAST}), key=lambda name: name != LAST):
                self._filesystem.rm_file(f"{self._path}/{name}")
            for name in sorted(files, key=lambda name: (name == LAST, name != record.RECORD)):
                self._filesystem.put_file(str(files[name]), f"{self._path}/{name}")


def open_destination(address: str, folder: Path) -> Destination:
    return Bucket(address, folder) if is_remote(address) else Folder(address)


def require_apart(source: Place, out: str) -> None:
    one, other = (f"{str(place).rstrip('/')}/" for place in (source, open_place(out)))
    if one.startswith(other) or other.startswith(one):
        raise Refusal(f"OUT ({out}) and SOURCE lie one inside the other. Choose an OUT elsewhere.")
