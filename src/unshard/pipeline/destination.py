"""How a finished folder takes its place at OUT. Only our own files are ever replaced."""

import hashlib
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from unshard.containers.inputs import Inputs
from unshard.containers.model_folder import ADAPTER_CONFIG
from unshard.containers.place import Place, is_remote, is_web, local_path, open_place
from unshard.errors import Refusal, UsageError
from unshard.pipeline import record
from unshard.pipeline.contents import UNFINISHED, WORKSPACE_INSIDE, Contents
from unshard.pipeline.files import sync
from unshard.pipeline.workspace import Workspace
from unshard.workers import run_all
lazy from unshard.containers.remote import Remote

LAST = ("config.json", ADAPTER_CONFIG)  # a folder without one does not load


class Destination(ABC):
    address: str
    workspace_root: Path
    failed_report: Path
    puts_at_once = 1

    def contents(self) -> Contents:
        return Contents.read(open_place(self.address))

    def publish(self, workspace: Workspace, names: list[str], old: Contents) -> None:
        """File by file. Meanwhile the folder does not load, and is marked as ours to finish."""
        new = sorted(set(names) - old.foreign)
        record.write_json(workspace.mark, {"files": sorted({*old.ours, *new})})
        self._put(workspace.mark, UNFINISHED)
        for name in (*(set(LAST) - old.foreign), *old.ours - {UNFINISHED, *new}):
            self._delete(name)
        puts = {name: partial(self._put, workspace.model / name, name) for name in new}
        for is_last in (False, True):
            run_all(
                (put for name, put in puts.items() if (name in LAST) == is_last),
                threads=self.puts_at_once,
            )
        self._delete(UNFINISHED)

    @abstractmethod
    def local_copy(self, workspace: Workspace, names: list[str]) -> Path: ...

    def recover(self, workspace: Workspace) -> None:  # noqa: B027
        """Undoes a publication that a crash cut short."""

    @abstractmethod
    def _put(self, file: Path, name: str) -> None: ...

    @abstractmethod
    def _delete(self, name: str) -> None: ...


class Folder(Destination):
    def __init__(self, address: str) -> None:
        self._path = path = local_path(address).resolve()
        self.address = str(path)
        # A mounted volume cannot be renamed, and a shell should not lose its working folder.
        self._in_place = path.is_dir() and (
            os.path.ismount(path) or path == Path.cwd() or not os.access(path.parent, os.W_OK)
        )
        self.workspace_root = (
            path / WORKSPACE_INSIDE if self._in_place else path.with_name(f".{path.name}.partial")
        )
        beside = (
            path.parent if os.access(path.parent, os.W_OK) or not self._in_place else Path.cwd()
        )
        self.failed_report = beside / f"{path.name}.report.html"

    def local_copy(self, workspace: Workspace, names: list[str]) -> Path:
        return self._path

    def publish(self, workspace: Workspace, names: list[str], old: Contents) -> None:
        for path in [*workspace.model.rglob("*"), workspace.model]:
            sync(path)
        if self._in_place or old.foreign or workspace.replaced.exists():
            super().publish(workspace, names, old)
            sync(self._path / "conversion")
            sync(self._path)
            return
        if self._path.exists():
            self._path.rename(workspace.replaced)
        workspace.model.rename(self._path)
        sync(self._path.parent)
        self.recover(workspace)

    def recover(self, workspace: Workspace) -> None:
        old = workspace.replaced
        if old.exists() and not self._path.exists():
            old.rename(self._path)
        elif old.exists():
            remove_files(old, Contents.read(open_place(old)).ours)
            for folder in (old / "conversion", old):  # whatever came into it meanwhile goes back
                with suppress(OSError):
                    for path in folder.iterdir():
                        if not os.path.lexists(target := self._path / path.relative_to(old)):
                            path.rename(target)
                    folder.rmdir()

    def _put(self, file: Path, name: str) -> None:
        sync(file)
        (self._path / name).parent.mkdir(parents=True, exist_ok=True)
        file.replace(self._path / name)

    def _delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)


class Bucket(Destination):
    """The model is built and proven on the local disk, then uploaded."""

    puts_at_once = 3  # each in ten parts at a time

    def __init__(self, address: str, folder: Path) -> None:
        self._store = Remote(address)
        self._place = Place(self._store, self._store.root, Inputs())
        self.address = self._place.address
        key = hashlib.sha256(str(self._place).encode()).hexdigest()[:16]
        self.workspace_root = folder / ".unshard" / key
        self.failed_report = folder / f"{str(self._place).rpartition('/')[2]}.report.html"

    def local_copy(self, workspace: Workspace, names: list[str]) -> Path:
        place = open_place(self.address)
        for name in names:
            (workspace.model / name).parent.mkdir(exist_ok=True)
            with (workspace.model / name).open("wb") as file:
                shutil.copyfileobj((place / name).blob().open(), file, 16 << 20)
        return workspace.model

    def _put(self, file: Path, name: str) -> None:
        self._store.upload(file, (self._place / name).path)

    def _delete(self, name: str) -> None:
        self._store.delete((self._place / name).path)


def remove_files(folder: Path, ours: Iterable[str]) -> None:
    """First it stops loading. The list of our files goes last, and the folder if it is empty."""
    for name in sorted(ours, key=lambda n: (n == UNFINISHED, n == record.RECORD, n not in LAST)):
        (folder / name).unlink(missing_ok=True)
    for empty in (folder / "conversion", folder):
        with suppress(OSError):
            empty.rmdir()


def open_destination(address: str, folder: Path) -> Destination:
    return Bucket(address, folder) if is_remote(address) else Folder(address)


def require_apart(source: Place, out: str, name: str = "SOURCE") -> None:
    if is_web(out):
        raise UsageError(f"OUT is {out}, and a web server can only be read.")
    one, other = (f"{str(place).rstrip('/')}/" for place in (source, open_place(out)))
    if one.startswith(other) or other.startswith(one):
        raise Refusal(f"OUT ({out}) and {name} lie one inside the other. Choose an OUT elsewhere.")
