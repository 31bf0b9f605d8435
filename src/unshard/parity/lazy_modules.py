"""Gives a weightless Transformers model its weights from the files, only while they are used."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from unshard.parity import streaming

if TYPE_CHECKING:
    from unshard.containers.tensor import Tensor


def attach(module: Any, stored: Mapping[str, Tensor], device: torch.device) -> None:
    """`stored` has a tensor for each of the module's own parameters."""
    if type(module) in (nn.Linear, Conv1D):
        module.forward = _matrix_forward(stored, transposed=type(module) is nn.Linear)
    elif issubclass(type(module), nn.Embedding):
        module.forward = _embedding_forward(module, stored["weight"])
    else:
        forward = module.forward

        def with_weights(*inputs: Any) -> Any:
            loaded = {name: streaming.load(tensor, device) for name, tensor in stored.items()}
            return _call_with(module, loaded, forward, *inputs)

        module.forward = with_weights


class ExpertStack:
    """Stands in for a parameter that holds all experts, and loads the one that is indexed."""

    def __init__(self, experts: list[list[Tensor]], device: torch.device) -> None:
        self._experts = experts
        self._device = device

    def __getitem__(self, expert: torch.Tensor) -> torch.Tensor:
        pieces = self._experts[int(expert)]
        heights = [piece.shape[0] for piece in pieces]
        matrix = torch.empty(sum(heights), pieces[0].shape[1], device=self._device)
        for rows, piece in zip(matrix.split(heights), pieces, strict=True):
            streaming.load_into(rows, piece)
        return matrix


def _matrix_forward(stored: Mapping[str, Tensor], transposed: bool) -> Callable[..., torch.Tensor]:
    def forward(x: torch.Tensor) -> torch.Tensor:
        result = (streaming.times_transposed if transposed else streaming.times)(
            x, stored["weight"]
        )
        return result + streaming.load(stored["bias"], x.device) if "bias" in stored else result

    return forward


def _embedding_forward(module: nn.Embedding, stored: Tensor) -> Callable[..., Any]:
    real_forward = module.forward  # a subclass may scale what it looks up
    module.padding_idx = None  # it bears only on gradients

    def forward(ids: torch.Tensor) -> Any:
        distinct, places = ids.unique(return_inverse=True)
        return _call_with(
            module, {"weight": streaming.rows_at(stored, distinct)}, real_forward, places
        )

    return forward


def _call_with(
    module: nn.Module, weights: dict[str, torch.Tensor], forward: Callable[..., Any], *inputs: Any
) -> Any:
    weightless = {name: getattr(module, name) for name in weights}
    for name, values in weights.items():
        setattr(module, name, nn.Parameter(values, requires_grad=False))
    try:
        return forward(*inputs)
    finally:
        for name, parameter in weightless.items():
            setattr(module, name, parameter)
