"""Byte ranges: the one interface through which every container reads."""

import io
import mmap
import os
import tempfile
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from unshard.containers import limits
from unshard.errors import Refusal, damage


class File(Protocol):
    def read_into(self, offset: int, buffer: memoryview) -> int: ...


class DiskFile:
    """Opened for each read, so that 50,000 chunks need no 50,000 descriptors."""

    def __init__(self, path: str, status: os.stat_result) -> None:
        self.path = path
        self.stamp = _stamp(status)

    def read_into(self, offset: int, buffer: memoryview) -> int:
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
    """Holds decompressed bytes. The file has no name, so even a killed run leaves nothing."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._file: io.FileIO | None = None
        self._end = 0
        self._lock = threading.Lock()

    def reserve(self, size: int) -> int:
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._end += size
            return self._end - size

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


@dataclass(frozen=True, slots=True)
class Blob:
    """A range of a file, with the name that messages call it by."""

    name: str
    file: File
    start: int
    size: int

    @staticmethod
    def of(name: str, data: bytes) -> "Blob":
        return Blob(name, MemoryFile(data), 0, len(data))

    def part(self, offset: int, size: int, name: str | None = None) -> "Blob":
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
