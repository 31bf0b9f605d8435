"""Transformer Engine's FP8 and FP4 tensors, which pickle as a call of one of its functions."""

import re

from unshard.containers.unpickle import Inert
from unshard.errors import Refusal

_KINDS = {"FP4": "fp4", "FP8": "float8|fp8|quantized"}


def refuse_if_quantized(value: object, name: str) -> None:
    if not isinstance(value, Inert):
        return
    # A method is pickled as getattr(its class, its name), and a plain subclass names itself.
    makers = [value, *value.arguments[:1], *getattr(value.maker, "arguments", ())[:1]]
    names = " ".join(str(getattr(maker, "pickled_name", "")) for maker in makers)
    for kind, pattern in _KINDS.items():
        if re.search(pattern, names, re.IGNORECASE):
            raise Refusal(
                f"{name} is an {kind} tensor of Transformer Engine, as {kind.lower()}_param_gather "
                f"keeps them. {kind} weights do not convert. Load the run in a current Megatron "
                "and save it with --ckpt-format torch_dist, which stores them in 16 bits."
            )
