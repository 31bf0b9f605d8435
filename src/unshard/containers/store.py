"""Where files lie: on a disk or in an archive. `remote` and `web` add the network."""

import errno
import os
import posixpath
import stat
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from unshard.containers.blob import Blob, DiskFile

_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class Found(NamedTuple):
    """A file that exists in a store."""

    blob: Blob
    stamp: str = ""  # changes when the file is written
    modified: float = 0  # in seconds since 1970, where the store tells
    touched: int = 0  # changes even if the writer puts the time back, but also with chmod


class Store(ABC):
    """Paths are absolute, with slashes."""

    is_archive = False
    is_distant = False  # each question is a request

    @abstractmethod
    def find(self, path: str) -> Found | None:
        """The file at `path`, if there is one."""

    @abstractmethod
    def names(self, path: str) -> list[str] | None:
        """What the folder at `path` holds, if there is one."""

    @abstractmethod
    def address(self, path: str) -> str:
        """As a user would type it, with any credentials."""

    def without_cache(self) -> Store:
        return self


class Disk(Store):
    def find(self, path: str) -> Found | None:
        try:
            status = os.stat(path)  # noqa: PTH116 - called once for each chunk
        except OSError as error:
            if error.errno in _NOT_THERE:
                return None
            raise
        if not stat.S_ISREG(status.st_mode):
            return None
        file = DiskFile(path, status)
        blob = Blob(path, file, 0, status.st_size)
        return Found(blob, file.stamp, status.st_mtime, status.st_ctime_ns)

    def names(self, path: str) -> list[str] | None:
        try:
            return os.listdir(path)  # noqa: PTH208
        except OSError as error:
            if error.errno in _NOT_THERE:
                return None
            raise

    def address(self, path: str) -> str:
        return path


class Archive(Store):
    """A store whose files are all known in advance."""

    is_archive = True

    def __init__(self, name: str, blobs: Mapping[str, Blob]) -> None:
        self._name = name
        self._blobs = {posixpath.normpath("/" + path): blob for path, blob in blobs.items()}
        self._folders: dict[str, set[str]] = defaultdict(set)
        for path in self._blobs:
            while path.strip("/"):
                path, child = posixpath.split(path)
                self._folders[path].add(child)

    def find(self, path: str) -> Found | None:
        return Found(self._blobs[path]) if path in self._blobs else None

    def names(self, path: str) -> list[str] | None:
        return list(self._folders[path]) if path in self._folders else None

    def address(self, path: str) -> str:
        return self._name + path.rstrip("/")
