"""The reference for a checkpoint."""

from typing import Any

from unshard.parity.reference.gpt import Gpt
from unshard.parity.reference.model import Reference
from unshard.parity.reference.t5 import T5X, NemoT5
from unshard.parity.reference.weights import Weights
from unshard.sources.spec import DecoderSpec, T5Spec


def reference_for(
    spec: DecoderSpec | T5Spec, weights: Weights, encoder_only: bool = False
) -> Reference[Any]:
    if isinstance(spec, DecoderSpec):
        return Gpt(spec, weights)
    return (NemoT5 if spec.layout == "nemo" else T5X)(spec, weights, encoder_only)
