"""`--expect`: inputs and logits that were recorded in the training framework itself."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import torch

from unshard.errors import Refusal
from unshard.parity.reference import Inputs, Reference

if TYPE_CHECKING:
    from unshard.containers.tensor import Tensor

RECORDED = "the recorded logits"
_INPUTS = ("input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask")


class Recording:
    def __init__(self, stored: Mapping[str, Tensor], reference: Reference) -> None:
        stacks, device = reference.model.stacks, reference.weights.device
        self._key = "logits" if reference.model.head else "encoder_hidden_states"
        needed = ["input_ids", self._key, *(["decoder_input_ids"] if len(stacks) > 1 else [])]
        if missing := [key for key in needed if key not in stored]:
            raise Refusal(f"The --expect file has no {' and no '.join(missing)}.")
        if stored[self._key].dtype != "float32":
            raise Refusal(
                f"The --expect file's {self._key} are {stored[self._key].dtype}. Record them from "
                "a float32 forward pass: a narrower one is too noisy to prove anything."
            )
        usable = [
            key for key in _INPUTS if key in stored and (len(stacks) > 1 or "decoder" not in key)
        ]
        if any(
            stored[key].dtype not in ("int64", "int32", "bool", "uint8", "float32")
            for key in usable
        ):
            raise Refusal("The ids and masks of the --expect file must be integers.")
        self._inputs = {
            key: torch.from_numpy(stored[key].read()).long().to(device) for key in usable
        }
        self._result = torch.from_numpy(stored[self._key].read()).to(device)
        for stack in stacks:
            ids, mask = reference.inputs_of(stack, self._inputs)
            if (
                ids.dim() != 2
                or mask.shape != ids.shape
                or len(ids) != len(self._result)
                or not mask.any()
            ):
                raise Refusal("The --expect file needs ids and masks of the shape [batch, tokens].")
        self._real = mask
        if self._result.dim() != 3 or self._result.shape[:2] != ids.shape:
            raise Refusal(
                f"The --expect file needs {self._key} of the shape [batch, tokens, width]."
            )

    def run(
        self, model: Callable[[Inputs], torch.Tensor], rows: int, width: int, longest: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The model's result and the recorded one, at the positions that are not padding."""
        for key, ids in self._inputs.items():
            if key.endswith("ids") and (
                ids.min() < 0 or ids.max() >= rows or ids.shape[1] > longest
            ):
                raise Refusal(
                    f"The --expect file's {key} do not fit this model's vocabulary or context."
                )
        if self._result.shape[-1] < width:
            raise Refusal(
                f"The --expect file's {self._key} are {self._result.shape[-1]} wide, not {width}."
            )
        real = self._real
        return model(self._inputs)[..., :width][real], self._result[..., :width][real]
