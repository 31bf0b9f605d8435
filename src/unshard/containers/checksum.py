"""The CRC-32 of a range whose pieces pass by in any order."""

import threading
from bisect import bisect_right
from collections.abc import Mapping
from functools import partial

from isal import isal_zlib

from unshard.containers.blob import Blob
from unshard.workers import run_all

READ_BYTES = 1 << 20
PART_BYTES = 64 << 20
SMALLEST_PIECE = 4096  # below this, reading again costs less than keeping track

_lock = threading.Lock()  # one for all ledgers, since a checkpoint may have a million


class Ledger:
    """Notes the checksum of each piece, so that the whole needs no second pass.

    Pieces that touch are joined, so the ledger does not grow with the range.
    """

    __slots__ = ("_pieces", "_start_by_end")

    def __init__(self) -> None:
        self._pieces: dict[int, tuple[int, int]] = {}  # start -> size, checksum
        self._start_by_end: dict[int, int] = {}

    def note(self, offset: int, data: memoryview) -> None:
        if len(data) >= SMALLEST_PIECE or (offset == 0 and data):
            checksum = isal_zlib.crc32(data)
            with _lock:
                self._join(offset, offset + len(data), checksum)

    def read(self, blob: Blob, offset: int, size: int) -> None:
        checksum = Ledger().total(blob.part(offset, size))
        with _lock:
            self._join(offset, offset + size, checksum)

    def _join(self, start: int, end: int, checksum: int) -> None:
        if start in self._pieces or end in self._start_by_end:
            return  # read before
        if start in self._start_by_end:
            size, start = end - start, self._start_by_end.pop(start)
            checksum = isal_zlib.crc32_combine(self._pieces[start][1], checksum, size)
        if end in self._pieces:
            size, following = self._pieces.pop(end)
            checksum, end = isal_zlib.crc32_combine(checksum, following, size), end + size
        self._pieces[start] = end - start, checksum
        self._start_by_end[end] = start

    def total(self, blob: Blob) -> int:
        """Reads only the bytes of `blob` that never passed by."""
        with _lock:  # other threads may still be reading
            pieces = dict(self._pieces)
        starts = [*sorted(pieces), blob.size]
        buffer = memoryview(b"")
        position = total = 0
        while position < blob.size:
            if position in pieces:
                size, checksum = pieces[position]
                total = isal_zlib.crc32_combine(total, checksum, size)
            else:
                size = min(starts[bisect_right(starts, position)] - position, READ_BYTES)
                if len(buffer) < size:
                    buffer = memoryview(bytearray(size))
                blob.read_into(position, buffer[:size])
                total = isal_zlib.crc32(buffer[:size], total)
            position += size
        return int(total)


def of_each(blobs: Mapping[str, Blob]) -> dict[str, int]:
    """In parts, so that even one file is read on all cores."""
    ledgers = {name: Ledger() for name in blobs}
    run_all(
        partial(ledgers[name].read, blob, at, min(PART_BYTES, blob.size - at))
        for name, blob in blobs.items()
        for at in range(0, blob.size, PART_BYTES)
    )
    return {name: ledgers[name].total(blob) for name, blob in blobs.items()}
