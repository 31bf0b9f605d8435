"""A parameter of the candidate that stays in its file, and is read while it is used."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from unshard.parity import streaming


class StoredWeight(torch.Tensor):
    """Products and lookups stream it. Anything else loads it whole.

    Without pieces, or while `is_muted` says so, a matrix is zeros and costs no read.
    """

    pieces: Any  # tensors that are joined along the rows; in a stack, such a list for each index
    is_muted: Callable[[], bool]
    added: tuple[torch.Tensor, torch.Tensor] | None  # the factors of a product that PEFT adds
    _vector: torch.Tensor | None

    @staticmethod
    def __new__(cls: Any, shape: tuple[int, ...], device: torch.device) -> StoredWeight:
        weight: StoredWeight = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=torch.float32, device=device
        )
        weight.pieces, weight.is_muted, weight._vector = [], lambda: False, None
        weight.added = None
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func == torch.Tensor.dtype.__get__:  # type: ignore[attr-defined]
                return torch.get_default_dtype()  # as it would be loaded
            if func is functional.linear and isinstance(args[1], cls):
                return _linear(*args, **kwargs or {})
            if func is torch.addmm and isinstance(args[2], cls):
                return args[0] + _times(args[1], args[2])
            if func in (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__) and isinstance(
                args[1], cls
            ):
                return _times(*args)
            if func is functional.embedding and args[1].pieces:
                distinct, places = args[0].unique(return_inverse=True)
                return functional.embedding(places, streaming.rows_at(args[1].pieces[0], distinct))
            if func is functional.embedding:
                return torch.zeros(*args[0].shape, args[1].shape[1], device=args[1].device)
            if func is torch.Tensor.__getitem__ and args[0].dim() == 3 and _is_one_index(args[1]):
                return _one_of(args[0], int(args[1]))
            if func is torch.baddbmm and isinstance(args[0], cls):
                return _with_product(args[0], args[1] * (kwargs or {}).get("alpha", 1), args[2])
            if func is torch.Tensor.to and args[1:] == (torch.get_default_dtype(),):
                return args[0]
            if func is functional.conv1d:  # it compares their dtypes before they would be loaded
                args, kwargs = tree_map_only(cls, cls.load, (args, kwargs))
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.set_.source_Tensor and args[1] is args[0]:
            return args[0]  # as PEFT adapts a parameter
        args, kwargs = tree_map_only(cls, cls.load, (args, kwargs or {}))
        return func(*args, **kwargs)

    def load(self) -> torch.Tensor:
        if self.is_idle():
            return torch.zeros(self.shape, device=self.device)
        if self.dim() > 1:
            whole = torch.cat([streaming.load(piece, self.device) for piece in self.pieces])
            return whole + self.added[0] @ self.added[1] if self.added else whole
        if self._vector is None:  # small, and every probe passes all the norms
            self._vector = streaming.load(self.pieces[0], self.device)
        return self._vector.to(torch.get_default_dtype())

    def is_idle(self) -> bool:
        return not self.pieces or (self.dim() > 1 and self.is_muted())


def _linear(
    x: torch.Tensor, weight: StoredWeight, bias: torch.Tensor | None = None
) -> torch.Tensor:
    if weight.is_idle():
        return x.new_zeros(*x.shape[:-1], weight.shape[0])
    parts = [streaming.times_transposed(x, piece) for piece in weight.pieces]
    result = torch.cat(parts, -1) if parts[1:] else parts[0]
    if weight.added:
        result += x @ weight.added[1].T @ weight.added[0].T
    return result if bias is None else result + bias


def _times(x: torch.Tensor, weight: StoredWeight) -> torch.Tensor:
    if weight.is_idle():
        return x.new_zeros(*x.shape[:-1], weight.shape[1])
    result = streaming.times(x, weight.pieces[0])
    return result + x @ weight.added[0] @ weight.added[1] if weight.added else result


def _with_product(stack: StoredWeight, left: torch.Tensor, right: torch.Tensor) -> StoredWeight:
    summed = StoredWeight(tuple(stack.shape), stack.device)
    summed.pieces, summed.is_muted, summed.added = stack.pieces, stack.is_muted, (left, right)
    return summed


def _is_one_index(index: object) -> bool:
    return isinstance(index, int) or (isinstance(index, torch.Tensor) and index.dim() == 0)


def _one_of(stack: StoredWeight, index: int) -> StoredWeight:
    if stack.pieces and not isinstance(stack.pieces[0], list):  # it is stored as one
        stack.pieces = [[piece] for piece in stack.pieces[0].unstack(0)]
    matrix = StoredWeight(tuple(stack.shape[1:]), stack.device)
    matrix.pieces, matrix.is_muted = stack.pieces and stack.pieces[index], stack.is_muted
    matrix.added = stack.added and (stack.added[0][index], stack.added[1][index])
    return matrix
