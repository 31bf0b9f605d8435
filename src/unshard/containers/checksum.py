"""The CRC-32 of a range whose pieces pass by in any order."""

from bisect import bisect_right

from isal import isal_zlib

from unshard.containers.blob import Blob

READ_BYTES = 1 << 20
SMALLEST_PIECE = 4096  # below this, reading again costs less than keeping track


class Ledger:
    """Notes the checksum of each piece, so that the whole needs no second pass."""

    __slots__ = ("_pieces",)

    def __init__(self) -> None:
        self._pieces: dict[int, tuple[int, int]] = {}  # start -> size, checksum

    def note(self, offset: int, data: memoryview) -> None:
        if len(data) >= SMALLEST_PIECE or (offset == 0 and data):
            self._pieces[offset] = len(data), isal_zlib.crc32(data)

    def total(self, blob: Blob) -> int:
        """Reads only the bytes of `blob` that never passed by."""
        starts = [*sorted(self._pieces), blob.size]
        buffer = memoryview(b"")
        position = total = 0
        while position < blob.size:
            if position in self._pieces:
                size, checksum = self._pieces[position]
                total = isal_zlib.crc32_combine(total, checksum, size)
            else:
                size = min(starts[bisect_right(starts, position)] - position, READ_BYTES)
                if len(buffer) < size:
                    buffer = memoryview(bytearray(size))
                blob.read_into(position, buffer[:size])
                total = isal_zlib.crc32(buffer[:size], total)
            position += size
        return int(total)
