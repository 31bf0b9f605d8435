"""Object stores and whatever else fsspec reaches, read by range."""

import errno
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from datetime import datetime
from pathlib import Path
from typing import Any

import fsspec

from unshard.containers.blob import Blob
from unshard.containers.distant import DistantFile
from unshard.containers.store import Found, Store
from unshard.errors import Refusal, UnshardError, UsageError
from unshard.privacy import without_credentials
from unshard.workers import REQUESTS

PART_BYTES, MOST_PARTS = 8 << 20, 9000
Entry = dict[str, Any]
# Each file system has its own names for these.
_VERSIONS = ("ETag", "etag", "generation", "blob_id")
_TIMES = ("LastModified", "mtime", "updated", "last_modified", "created")


@contextmanager
def reaching(address: str) -> Iterator[None]:
    """Each store's client has errors of its own. As faults of I/O they are retried, and never
    taken for damage. They may quote the address, so they are not chained."""
    try:
        yield
    except UnshardError:
        raise
    except Exception as error:
        usual = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
        code = getattr(error, "errno", None) or usual
        message = without_credentials(f"{type(error).__name__}: {error}")
        raise OSError(code, message, without_credentials(address)) from None


class Remote(Store):
    """Paths start below the bucket or host, so none leads to another.

    Permissions may end at the address that was given. Folders inside it are listed. For
    anything else the store is asked about that one name, and what it forbids counts as absent.
    """

    is_distant = True

    def __init__(self, address: str) -> None:
        parts = re.fullmatch(r"(.*?://[^/]*)(.*?)/*(::\w+://.*)?", address, re.DOTALL)
        assert parts is not None
        self._origin, self.root, self._chain = parts[1], parts[2] or "/", parts[3] or ""
        self._filesystem = _open_filesystem(address)
        self._listings: dict[str, dict[str, Entry]] = {}
        self._entries: dict[str, Entry | None] = {}

    def without_cache(self) -> Remote:
        fresh = copy(self)
        fresh._listings, fresh._entries = {}, {}
        return fresh

    def address(self, path: str) -> str:
        return self._origin + path.rstrip("/") + self._chain

    def find(self, path: str) -> Found | None:
        entry = self._entry(path)
        if entry is None or entry["type"] != "file":
            return None
        name, modified = without_credentials(self.address(path)), _modified(entry)
        version = next(filter(None, map(entry.get, _VERSIONS)), modified)
        blob = Blob(
            name, _Object(self._filesystem, self._key(path), name, entry["size"]), 0, entry["size"]
        )
        return Found(blob, f"{entry['size']}:{version}", modified)

    def names(self, path: str) -> list[str] | None:
        entry = self._entry(path)
        if entry is None or entry["type"] == "file":
            return None
        try:
            return list(self._listing(path)) or None
        except PermissionError:
            if self._is_inside(path):
                raise
            return None

    def upload(self, file: Path, path: str) -> None:
        # s3fs holds all the parts that are on their way, and would make them 50 MB each.
        size = max(PART_BYTES, file.stat().st_size // MOST_PARTS)
        parts = {"chunksize": size} if self._origin.startswith("s3") else {}
        with reaching(self.address(path)):
            self._filesystem.put_file(str(file), self._key(path), **parts)

    def delete(self, path: str) -> None:
        with reaching(self.address(path)), suppress(FileNotFoundError):
            self._filesystem.rm_file(self._key(path))

    def _entry(self, path: str) -> Entry | None:
        folder, name = posixpath.split(path)
        if not name:
            return {"type": "directory"}
        if folder in self._listings or self._is_inside(folder):
            parent = self._entry(folder)
            if parent is None or parent["type"] == "file":
                return None
            with suppress(PermissionError):
                return self._listing(folder).get(name)
        if path not in self._entries:
            self._entries[path] = self._ask(path)
        return self._entries[path]

    def _ask(self, path: str) -> Entry | None:
        try:
            with reaching(self.address(path)), suppress(FileNotFoundError, NotADirectoryError):
                return dict(self._filesystem.info(self._key(path)))
        except PermissionError:
            return {"type": "directory"}  # a permission for `run/` need not cover `run`
        return None

    def _listing(self, folder: str) -> dict[str, Entry]:
        if folder not in self._listings:
            key, listed = self._key(folder), []
            with reaching(self.address(folder)), suppress(FileNotFoundError, NotADirectoryError):
                listed = self._filesystem.ls(key, detail=True)
            paths = {entry["name"].rstrip("/"): entry for entry in listed}
            self._listings[folder] = {
                posixpath.basename(path): entry for path, entry in paths.items() if path != key
            }
        return self._listings[folder]

    def _is_inside(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self.root.rstrip('/')}/")

    def _key(self, path: str) -> str:
        return str(self._filesystem._strip_protocol(self._origin + path)).rstrip("/")


class _Object(DistantFile):
    def __init__(self, filesystem: Any, key: str, name: str, size: int) -> None:
        super().__init__(size)
        self._filesystem = filesystem
        self._key = key
        self._name = name

    def fetch(self, offset: int, size: int) -> bytes:
        with reaching(self._name):
            try:
                return bytes(self._filesystem.cat_file(self._key, start=offset, end=offset + size))
            except FileNotFoundError:
                raise Refusal(f"{self._name} was deleted while it was being read.") from None


def _open_filesystem(address: str) -> Any:
    protocol = address.partition("://")[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        advice = ' From the unshard folder: pip install ".[s3]"' if protocol == "s3" else ""
        raise UsageError(f"Cannot open {protocol}:// addresses. {error}.{advice}") from None
    # A fresh instance without a listing cache: a watcher must see new steps.
    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if protocol in ("s3", "s3a"):  # by default it holds ten connections
        given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": REQUESTS} | given
    with reaching(address):
        return fsspec.core.url_to_fs(address, **options)[0]


def _modified(entry: Entry) -> float:
    time = next(filter(None, map(entry.get, _TIMES)), 0)
    if isinstance(time, str):
        time = datetime.fromisoformat(time)
    return time.timestamp() if isinstance(time, datetime) else float(time)
