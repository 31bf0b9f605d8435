"""Files behind a network, where each request costs a round trip whatever its size."""

import threading
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import itemgetter

from unshard.containers.blob import Blob, PagedFile, Scratch
from unshard.workers import REQUESTS, run_all

REQUEST_BYTES = 4 << 20
LARGEST_GAP = 16 << 10  # between ranges that are joined. Optimizer state lies in larger ones.
_lock = threading.Lock()


class DistantFile(PagedFile):
    """Ranges that have been downloaded are read from the scratch file."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._local: list[tuple[int, int, Scratch, int]] = []  # start, stop, and where they lie

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_local": []}

    def read_into(self, offset: int, buffer: memoryview) -> int:
        if local := self._local_at(offset):
            start, stop, scratch, place = local
            return scratch.read_into(place + offset - start, buffer[: stop - offset])
        return super().read_into(offset, buffer)

    def _local_at(self, offset: int) -> tuple[int, int, Scratch, int] | None:
        index = bisect_right(self._local, offset, key=itemgetter(0))
        return self._local[index - 1] if index and offset < self._local[index - 1][1] else None

    def missing(self, blobs: list[Blob]) -> Iterator[tuple[int, int]]:
        """As few requests as cover those blobs that are not here yet."""
        runs: list[list[int]] = []
        for start, stop in sorted((blob.start, blob.start + blob.size) for blob in blobs):
            while start < stop and (local := self._local_at(start)):
                start = local[1]
            if runs and start < stop and start <= runs[-1][1] + LARGEST_GAP:
                runs[-1][1] = max(runs[-1][1], stop)
            elif start < stop:
                runs.append([start, stop])
        for start, stop in runs:
            yield from (
                (at, min(at + REQUEST_BYTES, stop)) for at in range(start, stop, REQUEST_BYTES)
            )

    def download(self, start: int, stop: int, scratch: Scratch) -> None:
        if len(data := self.fetch(start, stop - start)) == stop - start:  # or a read will tell
            scratch.write(place := scratch.reserve(len(data)), data)
            with _lock:
                insort(self._local, (start, stop, scratch, place), key=itemgetter(0))


def is_distant(blob: Blob) -> bool:
    return isinstance(blob.file, DistantFile)


def download(
    blobs: Iterable[Blob], scratch: Scratch, spare: int, progress: Callable[[float], None]
) -> None:
    """In large requests, many at once, so that readers can then take any order.

    If that would not leave `spare` bytes of the disk, they make their own requests.
    """
    by_file = defaultdict(list)
    for blob in blobs:
        if isinstance(blob.file, DistantFile):
            by_file[blob.file].append(blob)
    ranges = [(file, *span) for file, own in by_file.items() for span in file.missing(own)]
    total = sum(stop - start for _, start, stop in ranges)
    if total and total + spare < scratch.free_bytes():
        first = scratch.reserve(0)
        jobs = (partial(file.download, start, stop, scratch) for file, start, stop in ranges)
        run_all(jobs, lambda: progress((scratch.reserve(0) - first) / total), REQUESTS)
