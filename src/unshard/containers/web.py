"""A web server's files, read by range. A page of links serves as a folder.

fsspec's own client reports a wrong password as a missing file, and reads a whole file into memory
for each range that the server ignores.
"""

import html
import posixpath
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from urllib.parse import quote, unquote, urljoin, urlsplit

import requests

from unshard.containers import limits
from unshard.containers.blob import Blob, Scratch
from unshard.containers.distant import DistantFile
from unshard.containers.remote import reaching
from unshard.containers.store import Found, Store
from unshard.errors import Refusal
from unshard.privacy import without_credentials
from unshard.workers import REQUESTS

TIMEOUT_SECONDS = 60
_ABSENT = (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
# A signature for one file gets any of these at the others.
_FORBIDDEN = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_LINK = re.compile(r"""href=["']([^"'?#]+)["']""", re.IGNORECASE)


class Web(Store):
    is_distant = True

    def __init__(self, address: str, scratch: Scratch) -> None:
        with reaching(address):
            self._url = urlsplit(address)
        self.root = unquote(self._url.path).rstrip("/") or "/"
        self.scratch = scratch
        self._session = requests.Session()
        self._session.headers["Accept-Encoding"] = "identity"
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=REQUESTS))
        self._found: dict[str, Found | None] = {}
        self._names: dict[str, list[str] | None] = {}

    def without_cache(self) -> Web:
        fresh = copy(self)
        fresh._found, fresh._names = {}, {}
        return fresh

    def address(self, path: str) -> str:
        # A signature covers the path as it was spelled.
        spelled = self._url.path.rstrip("/") if path == self.root else quote(path, "/=")
        return self._url._replace(path=spelled).geturl()

    def find(self, path: str) -> Found | None:
        if path not in self._found:
            with self.get(path) as answer:  # not HEAD, which a signed address does not allow
                is_file = answer.ok and not _is_page(answer)
                self._found[path] = self._describe(path, answer) if is_file else None
        return self._found[path]

    def names(self, path: str) -> list[str] | None:
        if path not in self._names and not self.find(path):
            with self.get(path) as answer:
                self._names[path] = _links(answer) if answer.ok else None
        return self._names.get(path)

    @contextmanager
    def get(self, path: str, **headers: str) -> Iterator[requests.Response]:
        """An answer that is not `ok` means that nothing is there, or nothing for us."""
        address = self.address(path)
        with (
            reaching(address),
            self._session.get(
                address, headers=headers, stream=True, timeout=TIMEOUT_SECONDS
            ) as answer,
        ):
            if answer.status_code in _FORBIDDEN and path == self.root:
                raise PermissionError(f"the server answers {answer.status_code} {answer.reason}")
            if answer.status_code not in _ABSENT + _FORBIDDEN:
                answer.raise_for_status()
            yield answer

    def _describe(self, path: str, answer: requests.Response) -> Found:
        name, headers = without_credentials(self.address(path)), answer.headers
        if "Content-Length" not in headers:
            raise Refusal(f"The server does not tell the size of {name}. Download it first.")
        size, date = int(headers["Content-Length"]), headers.get("Last-Modified")
        return Found(
            Blob(name, _WebFile(self, path, size), 0, size),
            f"{size}:{headers.get('ETag') or date}",
            parsedate_to_datetime(date).timestamp() if date else 0,
        )


class _WebFile(DistantFile):
    """From a server that ignores ranges, it is downloaded once, into the scratch file."""

    def __init__(self, web: Web, path: str, size: int) -> None:
        self._web = web
        self._path = path
        super().__init__(size)
        self._start: int | None = None
        self._lock = threading.Lock()

    def fetch(self, offset: int, size: int) -> bytes:
        if self._start is None:
            with self._web.get(self._path, Range=f"bytes={offset}-{offset + size - 1}") as answer:
                if not answer.ok:
                    raise Refusal(f"{answer.url} was deleted while it was being read.")
                if answer.status_code == HTTPStatus.PARTIAL_CONTENT:
                    return answer.content
                with self._lock:
                    self._start = self._download(answer) if self._start is None else self._start
        return Blob(self._path, self._web.scratch, self._start, self.size).read(offset, size)

    def _download(self, answer: requests.Response) -> int:
        if int(answer.headers["Content-Length"]) != self.size:
            raise Refusal(f"{answer.url} changed while it was being read. Let the save finish.")
        start = position = self._web.scratch.reserve(self.size)
        for block in answer.iter_content(4 << 20):
            self._web.scratch.write(position, block)
            position += len(block)
        return start


def _is_page(answer: requests.Response) -> bool:
    return answer.headers.get("Content-Type", "").startswith("text/html")


def _links(answer: requests.Response) -> list[str] | None:
    page = b""
    for block in answer.iter_content(1 << 20):
        page += block
        limits.enforce(answer.url, "the size of a page", len(page), limits.CONFIG_BYTES)
    folder = urlsplit(answer.url).path.rstrip("/") + "/"
    names = set()
    for link in _LINK.findall(page.decode("utf-8", "replace")):
        parent, name = posixpath.split(urljoin(folder, html.unescape(link)).rstrip("/"))
        if name and f"{parent.rstrip('/')}/" == folder:
            names.add(unquote(name))
    return list(names) or None
