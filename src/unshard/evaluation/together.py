"""Runs many forward passes side by side, so that they share one read of each weight.

Each pass is a coroutine. At a module that treats every token alike, it waits for the others, and
the module then runs once on all their tokens. So no record is padded, and none sees another.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import nn

from unshard.parity.anatomy import unwrapped

# Any other module is searched for such parts, so a name that is missing here costs only time.
_TOKEN_BY_TOKEN = re.compile(r"(Linear|Conv1D|MLP|Mo[eE](Block)?)$")


class _Call(NamedTuple):
    forward: Callable[..., Any]
    tokens: torch.Tensor


class Together:
    def __init__(self, model: nn.Module, most_tokens: int) -> None:
        self._most_tokens = most_tokens  # in one call. Only a single, longer record needs several.
        self._passes: list[greenlet] = []
        self._modules = list(_token_by_token(model))
        for module in self._modules:
            module.forward = partial(self._wait, module.forward)

    def run(
        self, forwards: Sequence[Callable[[], torch.Tensor]], progress: Callable[[float], None]
    ) -> list[torch.Tensor]:
        self._passes = passes = [greenlet(forward) for forward in forwards]
        try:
            states, calls = [one.switch() for one in passes], count(1)
            while waiting := _by_module(states):
                forward, indices = next(iter(waiting.items()))
                answers = self._answers(forward, [states[index].tokens for index in indices])
                for index in indices:
                    states[index] = passes[index].switch(answers.pop(0))
                progress(next(calls) / len(self._modules))
            return states
        finally:
            for one in passes:
                one.throw()  # ends those that a failure has left waiting
            self._passes = []

    def _wait(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        scheduler = getcurrent().parent
        if not scheduler or getcurrent() not in self._passes or keywords or len(arguments) != 1:
            return forward(*arguments, **keywords)
        return scheduler.switch(_Call(forward, arguments[0]))

    def _answers(self, forward: Callable[..., Any], inputs: list[torch.Tensor]) -> list[Any]:
        shapes = [tokens.shape[:-1] for tokens in inputs]
        rows = _joined([tokens.flatten(0, -2) for tokens in inputs])
        parts = [forward(part[None]) for part in rows.split(self._most_tokens)]
        is_pair = isinstance(parts[0], tuple)  # with a router's scores, which only training uses
        result = _joined([(part[0] if is_pair else part).flatten(0, -2) for part in parts])
        answers = result.split([shape.numel() for shape in shapes])
        shaped = (own.view(*shape, -1) for own, shape in zip(answers, shapes, strict=True))
        return [(own, None) if is_pair else own for own in shaped]


def _by_module(states: list[Any]) -> dict[Callable[..., Any], list[int]]:
    waiting = defaultdict(list)
    for index, state in enumerate(states):
        if isinstance(state, _Call):
            waiting[state.forward].append(index)
    return waiting


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _token_by_token(parent: nn.Module) -> Iterator[nn.Module]:
    for module in parent.children():
        if _TOKEN_BY_TOKEN.search(type(unwrapped(module)).__name__):
            yield module
        else:
            yield from _token_by_token(module)
