"""Object stores and whatever else fsspec reaches, read by range."""

import errno
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import fsspec

from unshard.containers.blob import Blob
from unshard.errors import Refusal, UnshardError, UsageError


def open_filesystem(address: str) -> tuple[Any, str]:
    try:
        # A fresh instance without a listing cache: a watcher must see new steps.
        filesystem, path = fsspec.core.url_to_fs(
            address, skip_instance_cache=True, use_listings_cache=False
        )
    except (ImportError, ValueError) as error:
        protocol = address.partition("://")[0]
        advice = ' From the unshard folder: pip install ".[s3]"' if protocol == "s3" else ""
        raise UsageError(f"Cannot open {protocol}:// addresses. {error}.{advice}") from None
    return filesystem, path.rstrip("/")


@contextmanager
def reaching(address: str) -> Iterator[None]:
    """Each store's client has errors of its own. As faults of I/O they are retried, and never
    taken for damage."""
    try:
        yield
    except UnshardError:
        raise
    except Exception as error:
        usual = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
        code = getattr(error, "errno", None) or usual
        raise OSError(code, f"{type(error).__name__}: {error}", address) from error


class Remote:
    def __init__(self, address: str) -> None:
        self._filesystem, self.root = open_filesystem(address)
        self._folders: dict[str, dict[str, dict[str, Any]]] = {}

    def blob(self, path: str) -> Blob | None:
        folder, name = posixpath.split(path)
        entry = self._entries(folder).get(name)
        if entry is None or entry["type"] != "file":
            return None
        return Blob(self.describe(path), _Object(self._filesystem, path, entry), 0, entry["size"])

    def names(self, path: str) -> list[str] | None:
        return list(self._entries(path)) or None

    def describe(self, path: str) -> str:
        return str(self._filesystem.unstrip_protocol(path))

    def _entries(self, folder: str) -> dict[str, dict[str, Any]]:
        if folder not in self._folders:
            listed: list[dict[str, Any]] = []
            with reaching(self.describe(folder)), suppress(FileNotFoundError, NotADirectoryError):
                listed = self._filesystem.ls(folder, detail=True) if folder else []
            paths = {entry["name"].rstrip("/"): entry for entry in listed}
            self._folders[folder] = {
                posixpath.basename(path): entry for path, entry in paths.items() if path != folder
            }
        return self._folders[folder]


class _Object:
    def __init__(self, filesystem: Any, path: str, entry: dict[str, Any]) -> None:
        self._filesystem = filesystem
        self._path = path
        self.stamp = ":".join(str(entry.get(key)) for key in ("size", "ETag", "mtime", "created"))

    def read_into(self, offset: int, buffer: memoryview) -> int:
        with reaching(self._path):
            try:
                data = self._filesystem.cat_file(self._path, start=offset, end=offset + len(buffer))
            except FileNotFoundError:
                raise Refusal(f"{self._path} was deleted while it was being read.") from None
        buffer[: len(data)] = data
        return len(data)
