"""Files and folders that look alike on a disk, in an object store and inside an archive."""

import errno
import os
import posixpath
import re
import stat
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from unshard.containers.blob import Blob, DiskFile, Scratch
from unshard.errors import Refusal

LFS_POINTER = b"version https://git-lfs"
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class Store(Protocol):
    def blob(self, path: str) -> Blob | None:
        """The file at `path`, if there is one."""

    def names(self, path: str) -> list[str] | None:
        """What the folder at `path` holds, if there is one."""

    def describe(self, path: str) -> str: ...


@dataclass(frozen=True)
class Place:
    store: Store
    path: str
    scratch: Scratch

    def __str__(self) -> str:
        return self.store.describe(self.path)

    def __truediv__(self, name: str) -> "Place":
        """Names come from strangers' files, so none may lead out of this folder."""
        if not stays_inside(name):
            raise Refusal(f"{self} names the file {name!r}, which lies outside the checkpoint.")
        return Place(self.store, posixpath.normpath(posixpath.join(self.path, name)), self.scratch)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Place":
        return Place(self.store, posixpath.dirname(self.path), self.scratch)

    def is_file(self) -> bool:
        return self.store.blob(self.path) is not None

    def is_dir(self) -> bool:
        return self.store.names(self.path) is not None

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def names(self) -> list[str]:
        return sorted(self.store.names(self.path) or [])

    def blob(self) -> Blob:
        blob = self.store.blob(self.path)
        if blob is None:
            raise Refusal(f"{self} is missing. Copy the checkpoint again, or use another step.")
        if blob.size == 0:
            raise Refusal(f"{self} is empty. Copy the checkpoint again, or use another step.")
        if 100 < blob.size < 200 and blob.head(len(LFS_POINTER)) == LFS_POINTER:
            raise Refusal(f"{self} is a git-lfs pointer, not the file itself. Run `git lfs pull`.")
        return blob

    def holding(self, blobs: Mapping[str, Blob]) -> "Place":
        """This archive as a folder of its members."""
        return Place(Listing(str(self), blobs), "/", self.scratch)


def stays_inside(name: str) -> bool:
    return not (name.startswith("/") or ".." in name.split("/") or "\0" in name)


class Disk:
    def blob(self, path: str) -> Blob | None:
        try:
            status = os.stat(path)  # noqa: PTH116 - called once for each chunk
        except OSError as error:
            if error.errno in _NOT_THERE:
                return None
            raise
        if not stat.S_ISREG(status.st_mode):
            return None
        return Blob(path, DiskFile(path, status), 0, status.st_size)

    def names(self, path: str) -> list[str] | None:
        try:
            return os.listdir(path)  # noqa: PTH208
        except OSError as error:
            if error.errno in _NOT_THERE:
                return None
            raise

    def describe(self, path: str) -> str:
        return path


class Listing:
    """A store whose files are all known in advance."""

    def __init__(self, name: str, blobs: Mapping[str, Blob]) -> None:
        self._name = name
        self._blobs = {posixpath.normpath("/" + path): blob for path, blob in blobs.items()}
        self._folders: dict[str, set[str]] = defaultdict(set)
        for path in self._blobs:
            while path.strip("/"):
                path, child = posixpath.split(path)
                self._folders[path].add(child)

    def blob(self, path: str) -> Blob | None:
        return self._blobs.get(path)

    def names(self, path: str) -> list[str] | None:
        return list(self._folders[path]) if path in self._folders else None

    def describe(self, path: str) -> str:
        return self._name + path.rstrip("/")


def is_remote(address: str) -> bool:
    return bool(re.match(r"(?!file:)[a-z][a-z0-9+]*://", address))


def local_path(address: str | os.PathLike[str], base: Path = Path()) -> Path:
    # Unlike pathlib's, this expanduser leaves a name such as `~old` alone.
    return (base / os.path.expanduser(os.fspath(address).removeprefix("file://"))).absolute()  # noqa: PTH111


def open_place(address: str | os.PathLike[str], scratch: Scratch | None = None) -> Place:
    scratch = scratch or Scratch()
    address = os.fspath(address)
    if is_remote(address):
        from unshard.containers.remote import Remote

        store = Remote(address)
        return Place(store, store.root, scratch)
    path = local_path(address)
    target = path.resolve()
    if re.fullmatch(r"[0-9a-f]{30,}", target.name) and target.is_file():
        # A link into a content-addressed cache: the file's neighbours lie beside the link.
        target = path.parent.resolve() / path.name
    return Place(Disk(), str(target), scratch)
