"""Files and folders that look alike on a disk, in an object store and inside an archive."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from unshard.containers.blob import Blob
from unshard.containers.inputs import Inputs
from unshard.containers.store import Archive, Disk, Found, Store
from unshard.errors import Refusal, UsageError
from unshard.privacy import has_unescaped_password, without_credentials
lazy from unshard.containers.remote import Remote
lazy from unshard.containers.web import Web

LFS_POINTER = b"version https://git-lfs"
# Beside one of these files, a folder with a dotted name is a zarr array.
_BESIDE_ARRAYS = frozenset({"checkpoint", "metadata.json", "_METADATA"})


@dataclass(frozen=True, repr=False)
class Place:
    """A path in a store: on a disk, in an archive, in a bucket or on the web."""

    store: Store
    path: str
    inputs: Inputs

    def __str__(self) -> str:
        return without_credentials(self.address)

    def __truediv__(self, name: str) -> Place:
        """Names come from strangers' files, so none may lead out of this folder."""
        if not stays_inside(name):
            raise Refusal(f"{self} names the file {name!r}, which lies outside the checkpoint.")
        return self.at(posixpath.normpath(posixpath.join(self.path, name)))

    def at(self, path: str) -> Place:
        return Place(self.store, path, self.inputs)

    @property
    def address(self) -> str:
        """To open it again. Messages take `str`, which has no credentials."""
        return self.store.address(self.path)

    @property
    def is_distant(self) -> bool:
        return self.store.is_distant

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Place:
        return self.at(posixpath.dirname(self.path))

    def find(self) -> Found | None:
        found = self.store.find(self.path)
        self.inputs.note_file(self.store, self.path, found)
        return found

    def is_file(self) -> bool:
        return self.find() is not None

    def is_dir(self) -> bool:
        return self._names() is not None

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def names(self) -> list[str]:
        return sorted(self._names() or [])

    def walk(self, depth: int = 6, with_arrays: bool = True) -> Iterator[tuple[str, Found]]:
        """This file, or those in this folder, with their paths."""
        if found := self.find():
            yield self.path, found
        elif depth:
            names = self.names()
            skips = not with_arrays and not _BESIDE_ARRAYS.isdisjoint(names)
            for name in names:
                is_array = skips and "." in name and not (self / name).is_file()
                yield from (self / name).walk(0 if is_array else depth - 1, with_arrays)

    def blob(self) -> Blob:
        found = self.find()
        if found is None:
            raise Refusal(f"{self} is missing. Copy the checkpoint again, or use another step.")
        blob = found.blob
        if blob.size == 0:
            raise Refusal(f"{self} is empty. Copy the checkpoint again, or use another step.")
        if 100 < blob.size < 200 and blob.head(len(LFS_POINTER)) == LFS_POINTER:
            raise Refusal(f"{self} is a git-lfs pointer, not the file itself. Run `git lfs pull`.")
        return blob

    def read_present(self, names: Iterable[str]) -> dict[str, bytes]:
        """Those of these small files that the folder has."""
        return {name: found.blob.read() for name in names if (found := (self / name).find())}

    def holding(self, blobs: Mapping[str, Blob]) -> Place:
        """This archive as a folder of its members."""
        return Place(Archive(str(self), blobs), "/", self.inputs)

    def unnoted(self) -> Place:
        """For a look at what is no part of the model, such as the other saves of its run."""
        return replace(self, inputs=Inputs())

    def _names(self) -> list[str] | None:
        self.inputs.note_folder(self.store, self.path)
        return self.store.names(self.path)


def stays_inside(name: str) -> bool:
    return not (name.startswith("/") or ".." in name.split("/") or "\0" in name)


def is_remote(address: str) -> bool:
    return bool(re.match(r"(?!file:)[a-z][a-z0-9+]*://", address))


def is_web(address: str) -> bool:
    return address.startswith(("http://", "https://"))


def local_path(address: str | os.PathLike[str], base: Path = Path()) -> Path:
    # Unlike pathlib's, this expanduser leaves a name such as `~old` alone.
    return (base / os.path.expanduser(os.fspath(address).removeprefix("file://"))).absolute()  # noqa: PTH111


def open_place(address: str | os.PathLike[str], inputs: Inputs | None = None) -> Place:
    inputs = inputs or Inputs()
    address = os.fspath(address)
    if is_remote(address) and has_unescaped_password(address):
        raise UsageError(f"In {address}, write the password's /, ? and # as %2F, %3F and %23.")
    if is_web(address):
        web = Web(address, inputs.scratch)
        return Place(web, web.root, inputs)
    if is_remote(address):
        store = Remote(address)
        return Place(store, store.root, inputs)
    path = local_path(address)
    target = path.resolve()
    if re.fullmatch(r"[0-9a-f]{30,}", target.name) and target.is_file():
        # A link into a content-addressed cache: the file's neighbours lie beside the link.
        target = path.parent.resolve() / path.name
    return Place(Disk(), str(target), inputs)
