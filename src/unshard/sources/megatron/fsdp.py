"""What Megatron's two FSDP formats leave as the ranks had it, and what they lose."""

import re

from unshard.errors import Refusal
from unshard.sources.megatron.stores import RankTensors
from unshard.sources.megatron.tensor_keys import count_experts
from unshard.sources.model import Model
from unshard.sources.ops.experts import Experts
from unshard.sources.settings import Settings

_GROUPED_BIAS = re.compile(r"\.experts\.linear_fc2\.bias(\d+)$")


def interpret(held: RankTensors, settings: Settings, model: Model) -> None:
    _refuse_collisions(held, settings, model)
    tensor = settings.integer("tensor_model_parallel_size", 1)
    expert_tensor = settings.count("expert_tensor_parallel_size") or tensor
    # The ranks' pieces lie end to end, so a fused tensor repeats its parts for each rank. Only
    # SwiGLU's halves were taken apart first.
    held.joined_ranks = {
        key: expert_tensor if ".experts." in key else tensor
        for key in held.tensors
        if not key.endswith(("_w", "_v"))
    }
    half = "bfloat16" if settings.peek("bf16") else settings.peek("fp16") and "float16"
    if half and all(t.dtype == "float32" for t in held.tensors.values()):
        settings.note(
            f"The run computed in {half}, and FSDP saved its float32 main weights. "
            f"--dtype {half} gives those that it computed with."
        )


def _refuse_collisions(held: RankTensors, settings: Settings, model: Model) -> None:
    """Of the tensors that several ranks hold under one key, only one is saved."""
    if settings.integer("pipeline_model_parallel_size", 1) > 1:
        raise Refusal(
            "pipeline_model_parallel_size is above 1. Each stage numbers its layers from 0, so an "
            "FSDP checkpoint cannot tell them apart. Save with --ckpt-format torch_dist."
        )
    for key in ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"):
        if model.ops(Experts) and settings.peek(key):
            raise Refusal(
                f"{key} is set. FSDP is not known to save such rows in their plain order."
            )
    biases = {match[1] for key in held.tensors if (match := _GROUPED_BIAS.search(key))}
    experts = count_experts(model)
    if 0 < len(biases) < experts:
        raise Refusal(
            f"The checkpoint has the biases of only {len(biases)} of its {experts} experts. With "
            "expert parallelism, fsdp_dtensor saves those of all ranks' grouped experts under the "
            "same keys, so the others are lost."
        )
