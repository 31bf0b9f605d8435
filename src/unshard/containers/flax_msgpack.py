"""Flax's msgpack tree. The msgpack library would load every array, so this walks over them."""

import math
import struct
from dataclasses import dataclass
from typing import Any

from unshard.containers import dtypes, limits
from unshard.containers.blob import Blob
from unshard.containers.storage import Storage
from unshard.containers.tensor import Shape, Tensor
from unshard.errors import damage, parsing

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
_SIZED = {
    **{0xC4 + i: ("bytes", code) for i, code in enumerate("BHI")},
    **{0xC7 + i: ("extension", code) for i, code in enumerate("BHI")},
    **{0xD9 + i: ("text", code) for i, code in enumerate("BHI")},
    **{0xDC + i: ("list", code) for i, code in enumerate("HI")},
    **{0xDE + i: ("map", code) for i, code in enumerate("HI")},
}
_ARRAY, _SCALAR = 1, 3


@dataclass(frozen=True)
class InlineArray:
    dtype: str
    shape: Shape
    pieces: tuple[Blob, ...]

    def open(self, name: str) -> Tensor:
        blob = self.pieces[0]
        if len(self.pieces) > 1:
            blob = Blob(blob.name, _Joined(self.pieces), 0, sum(p.size for p in self.pieces))
        size = math.prod(self.shape) * dtypes.itemsize(self.dtype)
        if self.dtype in dtypes.CARRIERS and blob.size != size:
            raise damage(blob.name, f"{name} holds {blob.size:,} bytes, not {size:,}")
        return Tensor.over(name, self.dtype, self.shape, Storage(blob))


def is_tree(head: bytes) -> bool:
    """A small map whose first key is a short text."""
    return len(head) > 1 and 0x81 <= head[0] <= 0x8F and 0xA1 <= head[1] <= 0xBF


def load(blob: Blob) -> Any:
    with parsing(blob.name):
        return _Walker(blob).value(0)


class _Walker:
    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._stream = blob.open(16 << 10)
        self._count = 0

    def value(self, depth: int) -> Any:
        self._count += 1
        limits.enforce(self._blob.name, "nesting", depth, limits.NESTING)
        limits.enforce(self._blob.name, "entries", self._count, limits.ENTRIES)
        tag = self._number("B")
        if tag < 0x80 or tag >= 0xE0:
            return tag if tag < 0x80 else tag - 0x100
        if tag in _CONSTANTS:
            return _CONSTANTS[tag]
        if tag in _NUMBERS:
            return self._number(_NUMBERS[tag])
        kind, size = self._kind_and_size(tag)
        if kind == "map":
            entries = {self.value(depth + 1): self.value(depth + 1) for _ in range(size)}
            return _join(entries) if "__msgpack_chunked_array__" in entries else entries
        if kind == "list":
            return [self.value(depth + 1) for _ in range(size)]
        if kind == "text":
            limits.enforce(self._blob.name, "the length of a name", size, limits.CONFIG_BYTES)
            return self._take(size).decode()
        if kind == "extension" and self._number("b") in (_ARRAY, _SCALAR):
            shape, dtype, data = self.value(depth + 1)
            return InlineArray(str(dtype), tuple(map(int, shape)), (data.part(0, data.size),))
        part = self._blob.part(self._stream.tell(), size)
        self._stream.seek(size, 1)
        return part

    def _kind_and_size(self, tag: int) -> tuple[str, int]:
        if tag < 0xA0:
            return "map" if tag < 0x90 else "list", tag & 0x0F
        if tag < 0xC0:
            return "text", tag & 0x1F
        if 0xD4 <= tag <= 0xD8:
            return "extension", 1 << (tag - 0xD4)
        kind, code = _SIZED[tag]
        return kind, self._number(code)

    def _number(self, code: str) -> Any:
        return struct.unpack(">" + code, self._take(struct.calcsize(">" + code)))[0]

    def _take(self, size: int) -> bytes:
        data = self._stream.read(size)
        if len(data) < size:
            raise damage(self._blob.name, "it is cut off")
        return data


def _join(entries: dict[str, Any]) -> InlineArray:
    """Flax cuts an array of over a gibibyte into flat pieces, keyed "0", "1" and so on."""
    shape, pieces = (
        [d[str(i)] for i in range(len(d))] for d in (entries["shape"], entries["chunks"])
    )
    return InlineArray(pieces[0].dtype, tuple(map(int, shape)), tuple(p.pieces[0] for p in pieces))


class _Joined:
    def __init__(self, pieces: tuple[Blob, ...]) -> None:
        self._pieces = pieces

    def read_into(self, offset: int, buffer: memoryview) -> int:
        for piece in self._pieces:
            if offset < piece.size:
                count = min(len(buffer), piece.size - offset)
                piece.read_into(offset, buffer[:count])
                return count
            offset -= piece.size
        return 0
