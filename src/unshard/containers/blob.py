"""Byte ranges: the one interface through which every container reads."""

import io
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from unshard.containers import limits
from unshard.errors import Refusal, damage

PAGE, SMALL_READ = 32 << 10, 4 << 10


class File(Protocol):
    def read_into(self, offset: int, buffer: memoryview) -> int: ...


class PagedFile(ABC):
    """Headers and small tensors lie close together, so small reads share whole pages."""

    def __init__(self, size: int) -> None:
        self.size = size

    @abstractmethod
    def fetch(self, offset: int, size: int) -> bytes: ...

    def read_into(self, offset: int, buffer: memoryview) -> int:
        if len(buffer) > SMALL_READ:
            return self.fetch_into(offset, buffer)
        number, start = divmod(offset, PAGE)
        piece = _page(self, number)[start : start + len(buffer)]
        buffer[: len(piece)] = piece
        return len(piece)

    def fetch_into(self, offset: int, buffer: memoryview) -> int:
        data = self.fetch(offset, len(buffer))
        buffer[: len(data)] = data
        return len(data)


@lru_cache(maxsize=256)
def _page(file: PagedFile, number: int) -> bytes:
    return file.fetch(number * PAGE, min(PAGE, file.size - number * PAGE))


class DiskFile(PagedFile):
    """Opened for each read, so that 50,000 chunks need no 50,000 descriptors."""

    def __init__(self, path: str, status: os.stat_result) -> None:
        super().__init__(status.st_size)
        self.path = path
        self.stamp = _stamp(status)

    def fetch(self, offset: int, size: int) -> bytes:
        buffer = memoryview(bytearray(size))
        return bytes(buffer[: self.fetch_into(offset, buffer)])

    def fetch_into(self, offset: int, buffer: memoryview) -> int:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            raise Refusal(f"{self.path} was deleted while it was being read.") from None
        try:
            count = os.preadv(descriptor, [buffer], offset)
            if _stamp(os.fstat(descriptor)) != self.stamp:
                raise Refusal(f"{self.path} changed while it was being read. Let the save finish.")
            return count
        finally:
            os.close(descriptor)


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}"


class MemoryFile:
    def __init__(self, data: bytes) -> None:
        self.data = memoryview(data)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        piece = self.data[offset : offset + len(buffer)]
        buffer[: len(piece)] = piece
        return len(piece)


class Scratch:
    """Holds unpacked and downloaded bytes. The file has no name, so a kill leaves nothing."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._file: io.FileIO | None = None
        self._end = 0
        self._lock = threading.Lock()

    @staticmethod
    def reading(copy: Path) -> Scratch:
        scratch = Scratch()
        scratch._file = io.FileIO(copy)
        weakref.finalize(scratch, scratch._file.close)
        return scratch

    def copied_to(self, path: Path) -> Path:
        """For other machines, which open it with `reading`."""
        if not path.exists() or path.stat().st_size != self._end:
            with path.open("wb") as copy:
                shutil.copyfileobj(Blob("", self, 0, self._end).open(), copy, 4 << 20)
        return path

    def reserve(self, size: int) -> int:
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._end += size
            return self._end - size

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder or tempfile.gettempdir()).free

    def write(self, offset: int, data: bytes | bytearray | memoryview) -> None:
        assert self._file is not None
        write_at(self._file.fileno(), memoryview(data), offset)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        assert self._file is not None
        return os.preadv(self._file.fileno(), [buffer], offset)

    def map(self, offset: int, size: int) -> memoryview:
        """Unmapped again as soon as the view is dropped."""
        assert self._file is not None
        lead = offset % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(
            self._file.fileno(), lead + size, prot=mmap.PROT_READ, offset=offset - lead
        )
        return memoryview(pages)[lead:]


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


class Blob(NamedTuple):
    """A range of a file, with the name that messages call it by."""

    name: str
    file: File
    start: int
    size: int

    @staticmethod
    def of(name: str, data: bytes) -> Blob:
        return Blob(name, MemoryFile(data), 0, len(data))

    def part(self, offset: int, size: int, name: str | None = None) -> Blob:
        self._require(offset, size)
        return Blob(name or self.name, self.file, self.start + offset, size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._require(offset, len(buffer))
        while buffer:
            count = self.file.read_into(self.start + offset, buffer)
            if not count:
                raise damage(self.name, "it is cut off")
            buffer, offset = buffer[count:], offset + count

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        size = self.size - offset if size is None else size
        limits.enforce(self.name, "header size in bytes", size, limits.HEADER_BYTES)
        self._require(offset, size)
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def head(self, size: int) -> bytes:
        return self.read(0, min(size, self.size))

    def open(self, buffer_size: int = 4096) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self), buffer_size)

    def _require(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise damage(self.name, f"it is cut off at {self.size:,} of {offset + size:,} bytes")


class _Reader(io.RawIOBase):
    """A blob as a seekable file, for the libraries that want one."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._blob.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._blob.size - self._position))
        if count:
            self._blob.read_into(self._position, memoryview(buffer)[:count])
        self._position += count
        return count
