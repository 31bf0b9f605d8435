"""Threads for work that releases the GIL: reads, writes, checksums, decompression and numpy."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from functools import partial

lazy from threadpoolctl import threadpool_limits

Job = Callable[[], object]
MOST_THREADS = 16
GC_THRESHOLDS = (200_000, 20, 100)  # for our own processes: imports and plans make lasting objects
REQUESTS = 32  # in flight over a network, whatever the number of cores
a_core_is_taken = threading.Event()  # by a thread that holds the GIL, and that all will wait for


def cores() -> int:
    return os.process_cpu_count() or 1


def without_blas_threads() -> AbstractContextManager[object]:
    """numpy's threads would spin between a merge's small products, against ours or torch's."""
    limits: AbstractContextManager[object] = threadpool_limits(1, "blas")
    return limits


def run_all(jobs: Iterable[Job], tick: Callable[[], None] = lambda: None, threads: int = 0) -> None:
    """Starts the jobs in order. A failure or an interrupt lets only the running ones finish."""
    queue, lock, stop = iter(jobs), threading.Lock(), threading.Event()

    def work(gives_way: bool) -> None:
        while not stop.is_set():
            if gives_way and a_core_is_taken.is_set():
                stop.wait(0.05)
                continue
            with lock:
                job = next(queue, stop.set)
            job()

    count = threads or min(cores() + 1, MOST_THREADS)  # one more, for waiting on the disk
    steady = threads or max(1, cores() - 1)
    with ThreadPoolExecutor(count) as pool:
        pending = {pool.submit(work, index >= steady) for index in range(count)}
        try:
            while pending:
                done, pending = wait(pending, 0.2, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                tick()
        finally:
            stop.set()


def each[T, R](function: Callable[[T], R], items: Iterable[T], are_requests: bool) -> list[R]:
    """As `map`, but requests wait together."""
    if not are_requests:
        return list(map(function, items))
    results: dict[int, R] = {}

    def call(index: int, item: T) -> None:
        results[index] = function(item)

    run_all((partial(call, *pair) for pair in enumerate(items)), threads=REQUESTS)
    return [results[index] for index in range(len(results))]


class MemoryBudget:
    def __init__(self, limit: int) -> None:
        self._limit = self._free = limit
        self._changed = threading.Condition()

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        size = min(size, self._limit)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify_all()
