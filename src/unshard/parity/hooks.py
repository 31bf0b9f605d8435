"""Ways into a Transformers module that work however it is called."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle


class Enough(Exception):
    """Ends a forward pass that has shown what was wanted."""


def replacing_input(
    module: nn.Module, change: Callable[[torch.Tensor], torch.Tensor]
) -> RemovableHandle:
    def hook(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (change(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": change(kwargs["hidden_states"])}

    return module.register_forward_pre_hook(hook, with_kwargs=True)


def first_of(output: Any) -> torch.Tensor:
    result: torch.Tensor = output[0] if isinstance(output, tuple) else output
    return result
