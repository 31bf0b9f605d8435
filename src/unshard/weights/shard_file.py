"""One safetensors file, filled in any order by several threads."""

import math
import os
import threading
from collections import Counter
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
    """Open only from its first write to its last, after which it is reported."""

    def __init__(
        self, shard: Shard, folder: Path, finished: Callable[[str, int], None], keep_cached: bool
    ) -> None:
        self._write_back = WriteBack(keep_cached)
        self.written = 0
        self._shard = shard
        self._path = folder / shard.file
        self._finished = finished
        self._offsets = {output.rule.target: offset for offset, output in shard.outputs}
        self._filled: Counter[str] = Counter()
        self._ledger = Ledger()
        self._lock = threading.Lock()
        self._writing = threading.Lock()  # here a thread sleeps; at the kernel's lock it would spin
        self._descriptor: int | None = None

    def write(self, output: Output, row: int, column: int, values: Array) -> None:
        """Writes a box of the output that starts at (row, column), and spans any later axes."""
        pitch = output.nbytes // output.tensor.shape[0]
        cell = math.prod(values.shape[2:]) * values.itemsize
        start = self._offsets[output.rule.target] + row * pitch + column * cell
        data = values.reshape(-1).view(np.uint8).data
        width = len(data) // len(values)
        if width == pitch:
            self._write_run(start, data)
            return
        with self._writing:
            for index in range(len(values)):
                row_data = data[index * width : (index + 1) * width]
                write_at(self._open(), row_data, start + index * pitch)
        name = output.rule.target
        with self._lock:
            self._filled[name] += len(data)
            tensor_is_whole = self._filled[name] == output.nbytes
        if tensor_is_whole:
            self._write_back.start(self._open(), self._offsets[name], output.nbytes)
        self._account(len(data))

    def write_from(self, output: Output, data: memoryview) -> None:
        """Whole outputs, starting with this one."""
        self._write_run(self._offsets[output.rule.target], data)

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

    def _write_run(self, start: int, data: memoryview) -> None:
        self._ledger.note(start, data)
        with self._writing:
            write_at(self._open(), data, start)
        if (start + len(data)) // STRETCH_BYTES > start // STRETCH_BYTES:
            # The stretch before the last, which other threads have by now filled.
            stretch = (start // STRETCH_BYTES - 1) * STRETCH_BYTES
            self._write_back.start(self._open(), stretch, STRETCH_BYTES)
        self._account(len(data))

    def _account(self, size: int) -> None:
        with self._lock:
            self.written += size
            file_is_whole = self.written == self._shard.size
        if file_is_whole:
            checksum = self._ledger.total(open_place(self._path).blob())
            self.close()
            self._finished(self._shard.file, checksum)
