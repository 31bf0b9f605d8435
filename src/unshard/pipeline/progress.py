"""Where the steps report how far they are. Whoever wants to know listens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, float], None]  # the step, and the share of it that is done
_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


def report(step: str, done: float) -> None:
    for listener in _listeners.get():
        listener(step, done)


def advance(step: str, done: float) -> None:
    report(step, min(done, 0.999))


@contextmanager
def step(name: str) -> Iterator[None]:
    report(name, 0)
    yield
    report(name, 1)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)
