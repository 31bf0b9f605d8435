"""A pool that takes a tensor's blocks side by side, and ahead of whoever uses the results."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from unshard.workers import MOST_THREADS, cores

_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("pool", default=None)


def threads() -> int:
    return min(cores(), MOST_THREADS) if _pool.get() else 1


@contextmanager
def pool() -> Iterator[None]:
    with ThreadPoolExecutor(min(cores(), MOST_THREADS)) as executor:
        token = _pool.set(executor)
        try:
            yield
        finally:
            _pool.reset(token)


@contextmanager
def in_place_of_torchs_threads() -> Iterator[None]:
    """With few tokens, a core does best to read, widen and multiply a block all by itself."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with pool():
            yield
    finally:
        torch.set_num_threads(before)


def in_order[T, R](work: Callable[[T], R], items: Iterable[T], ahead: int = 0) -> Iterator[R]:
    """At most `ahead` results wait, by default two for each thread."""
    executor, items = _pool.get(), list(items)
    if not executor or len(items) < 2:
        return map(work, items)
    return executor.map(work, items, buffersize=ahead or 2 * threads())
