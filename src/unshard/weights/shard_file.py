"""One safetensors file, filled in any order by several threads."""

import math
import os
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from unshard.containers.blob import write_at
from unshard.containers.checksum import Ledger
from unshard.containers.dtypes import Array
from unshard.containers.place import open_place
from unshard.weights.plan import Output, Shard
from unshard.weights.write_back import STRETCH_BYTES, WriteBack


class ShardFile:
    """Open only from its first write to its last, after which it is synced and reported."""

    def __init__(
        self, shard: Shard, folder: Path, finished: Callable[[str, int], None], keep_cached: bool
    ) -> None:
        self._write_back = WriteBack(keep_cached)
        self.written = 0
        self._shard = shard
        self._path = folder / shard.file
        self._finished = finished
        self._offsets = {output.rule.target: offset for offset, output in shard.outputs}
        self._missing = {output.rule.target: output.nbytes for _, output in shard.outputs}
        self._ledger = Ledger()
        self._lock = threading.Lock()
        self._descriptor: int | None = None

    def write(self, output: Output, row: int, column: int, values: Array) -> None:
        """Writes a box of the output that starts at (row, column), and spans any later axes."""
        descriptor = self._open()
        pitch = output.nbytes // output.tensor.shape[0]
        cell = math.prod(values.shape[2:]) * values.itemsize
        start = self._offsets[output.rule.target] + row * pitch + column * cell
        data = values.reshape(-1).view(np.uint8).data
        width = len(data) // len(values)
        if width == pitch:
            self._ledger.note(start, data)
            write_at(descriptor, data, start)
        else:
            for index in range(len(values)):
                write_at(
                    descriptor, data[index * width : (index + 1) * width], start + index * pitch
                )
        self._account(output, start, len(data), whole_rows=width == pitch)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self) -> int:
        with self._lock:
            if self._descriptor is None:
                self._path.unlink(missing_ok=True)  # a try that failed may have left one
                self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
                os.ftruncate(self._descriptor, self._shard.size)
                write_at(self._descriptor, memoryview(self._shard.header), 0)
                self.written = len(self._shard.header)
            return self._descriptor

    def _account(self, output: Output, start: int, size: int, whole_rows: bool) -> None:
        name = output.rule.target
        if whole_rows and (start + size) // STRETCH_BYTES > start // STRETCH_BYTES:
            # The stretch before the last, which other threads have by now filled.
            stretch = (start // STRETCH_BYTES - 1) * STRETCH_BYTES
            self._write_back.start(self._open(), stretch, STRETCH_BYTES)
        elif not whole_rows:
            with self._lock:
                self._missing[name] -= size
                tensor_is_whole = self._missing[name] == 0
            if tensor_is_whole:
                self._write_back.start(self._open(), self._offsets[name], output.nbytes)
        with self._lock:
            self.written += size
            file_is_whole = self.written == self._shard.size
        if file_is_whole:
            checksum = self._ledger.total(open_place(self._path).blob())
            os.fsync(self._open())
            self.close()
            self._finished(self._shard.file, checksum)
