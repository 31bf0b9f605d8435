"""The flat run of bytes behind a tensor, stored plainly or compressed."""

import threading
from collections.abc import Callable, Iterator
from typing import IO, Literal, cast

from isal import isal_zlib
lazy import deflate  # faster than a stream
lazy import numpy as np
lazy import zstandard
lazy from isal import igzip
lazy from numpy.typing import NDArray

from unshard.containers.blob import Blob, Scratch
from unshard.containers.checksum import Ledger
from unshard.errors import damage, parsing

Codec = Literal["gzip", "zstd"]
LARGEST_IN_MEMORY = 72 << 20  # T5X cuts its chunks at 64 MiB


class Storage:
    """Plain bytes. Their checksum is taken as they pass."""

    __slots__ = ("_ledger", "_measured", "_stored", "blob", "size")

    def __init__(self, blob: Blob, stored_checksum: int | None = None) -> None:
        self.blob = blob
        self.size = blob.size
        self._stored = stored_checksum
        self._measured: int | None = None
        self._ledger: Ledger | None = None  # only while it is read in parts

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.blob.read_into(offset, buffer)
        if self._measured is not None:
            return
        if len(buffer) == self.blob.size:
            self._measured = isal_zlib.crc32(buffer)
        else:
            # If two threads each start a ledger, one's piece is merely read again.
            self._ledger = ledger = self._ledger or Ledger()
            ledger.note(offset, buffer)

    @property
    def is_verified(self) -> bool:
        return self._stored in (None, self._measured)

    def in_files(self) -> Iterator[Storage]:
        """Itself, or those that it is computed from."""
        yield self

    def stored_checksum(self) -> int | None:
        return self._stored

    def checksum(self) -> int:
        """Names the content. It costs a read only where none is stored and none has happened."""
        stored = self.stored_checksum()
        return self._measure() if stored is None else stored

    def verify(self) -> None:
        if not self.is_verified and self._measure() != self._stored:
            raise damage(self.blob.name, "its bytes do not match the stored checksum")

    def _measure(self) -> int:
        if self._measured is None:
            self._measured, self._ledger = (self._ledger or Ledger()).total(self.blob), None
        return self._measured


class PackedStorage(Storage):
    """Compressed bytes. Whoever wants only a part gets it from a copy in the scratch file."""

    def __init__(self, blob: Blob, codec: Codec, size: int, scratch: Scratch) -> None:
        super().__init__(blob)
        self.size = size
        self._codec = codec
        self._scratch = scratch
        self._start: int | None = None
        self._lock = threading.Lock()

    @property
    def fits_in_memory(self) -> bool:
        return max(self.size, self.blob.size) <= LARGEST_IN_MEMORY

    def stored_checksum(self) -> int | None:
        if self._stored is None and self._codec == "gzip":
            self._stored = int.from_bytes(self.blob.read(self.blob.size - 8, 4), "little")
        return self._stored

    def verify(self) -> None:
        """The codecs check their own checksums while they unpack."""

    def unpack(self) -> bytes | bytearray:
        if self._start is not None:
            self.read_into(0, memoryview(kept := bytearray(self.size)))
            return kept
        with parsing(self.blob.name):
            data = self._decode()
        self._require_size(len(data))
        return data

    def keep(self, unpacked: bytes | bytearray | None = None) -> int:
        """Where the unpacked bytes start in the scratch file. They are put there only once."""
        with self._lock:
            if self._start is None:
                start = self._scratch.reserve(self.size)
                if self.fits_in_memory:
                    self._scratch.write(start, unpacked or self.unpack())
                else:
                    self._stream_to(start)
                self._start = start
            return self._start

    def read_into(self, offset: int, buffer: memoryview) -> None:
        Blob(self.blob.name, self._scratch, self.keep(), self.size).read_into(offset, buffer)

    def map(self, offset: int, size: int) -> memoryview:
        return self._scratch.map(self.keep() + offset, size)

    def _decode(self) -> bytes | bytearray:
        if self._codec == "gzip":
            packed: NDArray[np.uint8] = np.empty(self.blob.size, np.uint8)
            self.blob.read_into(0, packed.data)
            return cast(bytearray, deflate.gzip_decompress(packed.data, self.size))
        # One byte more than expected, to notice a frame that holds too much.
        return self._open().read(self.size + 1)

    def _open(self) -> IO[bytes]:
        noted = _Noted(super().read_into)
        return open_stream(Blob(self.blob.name, noted, 0, self.blob.size), self._codec)

    def _stream_to(self, start: int) -> None:
        done = 0
        with parsing(self.blob.name), self._open() as stream:
            while (block := stream.read(4 << 20)) and done + len(block) <= self.size:
                self._scratch.write(start + done, block)
                done += len(block)
        self._require_size(done + len(block))

    def _require_size(self, size: int) -> None:
        if size != self.size:
            raise damage(self.blob.name, f"it does not unpack to the expected {self.size:,} bytes")


class _Noted:
    """A storage's packed bytes as a file, so that a stream's reads count towards its checksum."""

    def __init__(self, fill: Callable[[int, memoryview], None]) -> None:
        self._fill = fill

    def read_into(self, offset: int, buffer: memoryview) -> int:
        self._fill(offset, buffer)
        return len(buffer)


def open_stream(blob: Blob, codec: Codec) -> IO[bytes]:
    if codec == "gzip":
        return cast(IO[bytes], igzip.open(blob.open(1 << 20), "rb"))  # type: ignore[no-untyped-call]
    return zstandard.ZstdDecompressor().stream_reader(blob.open(1 << 20), 1 << 20)
