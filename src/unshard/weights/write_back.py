"""Starts the disk's work while a large file is still being filled."""

import os
import threading
from collections import deque

STRETCH_BYTES = 8 << 20
STRETCHES_IN_FLIGHT = 16


class WriteBack:
    """Linux takes DONTNEED by starting to write dirty pages, and by freeing clean ones. Given
    twice, it lets a few pages carry the whole file, and pushes out nobody's cache."""

    def __init__(self, keep_cached: bool = False) -> None:
        self._keep_cached = keep_cached
        self._being_written: deque[tuple[int, int]] = deque()
        self._lock = threading.Lock()

    def start(self, descriptor: int, offset: int, size: int) -> None:
        if offset < 0 or size < 1 << 20 or not hasattr(os, "posix_fadvise"):
            return
        ranges = [(offset, size)]
        if not self._keep_cached:
            with self._lock:
                self._being_written.append((offset, size))
                if len(self._being_written) > STRETCHES_IN_FLIGHT:
                    ranges.append(self._being_written.popleft())
        for first, length in ranges:
            os.posix_fadvise(descriptor, first, length, os.POSIX_FADV_DONTNEED)
