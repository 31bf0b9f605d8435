"""One rank's part in a recording: import, save, run in float32."""

import os
from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file

SOURCE, CHECKPOINT, EXPECTED = "source", "checkpoints", "expected.safetensors"
_CUDA_ONLY = (
    *("apply_rope_fusion", "gradient_accumulation_fusion"),
    *("moe_permute_fusion", "moe_router_fusion"),
)


def run(options: Namespace, ids: torch.Tensor, rank: int) -> None:
    """Works in the current folder."""
    os.environ["LOCAL_RANK"] = str(rank)
    bridge, models = _import(options)
    bridge.save_megatron_model(models, CHECKPOINT, hf_tokenizer_path=SOURCE)
    if options.export:
        bridge.save_hf_pretrained(models, options.export, show_progress=False, strict=False)
    logits = _forward(_in_float32(models[0]), ids)
    if rank == dist.get_world_size() - 1:
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        save_file(inputs | {"logits": logits}, EXPECTED)


def _import(options: Namespace) -> tuple[Any, list[Any]]:
    """As `AutoBridge.import_ckpt` does, but on several ranks."""
    from megatron.bridge import AutoBridge

    bridge = AutoBridge.from_hf_pretrained(SOURCE)
    fields = {
        "tensor_model_parallel_size": options.tp,
        "pipeline_model_parallel_size": options.pp,
        "expert_model_parallel_size": options.ep,
        "expert_tensor_parallel_size": 1 if options.ep > 1 else options.tp,
        "sequence_parallel": options.tp > 1,
        "pipeline_dtype": torch.bfloat16,
        "use_cpu_initialization": True,
    }
    has_builder = getattr(bridge._model_bridge, "USE_MODEL_CONFIG_FOR_CONVERSION", False)
    by_builder = has_builder and not options.provider
    config = bridge.get_model_config() if by_builder else bridge.to_megatron_provider()
    for key, value in (fields | dict(options.set)).items():
        getattr(config, key)  # a misspelt field must not pass
        setattr(config, key, value)
    bare = {"wrap_with_ddp": False, "mixed_precision_wrapper": None}
    if by_builder:
        return bridge, bridge.get_model(config, **bare)
    config.finalize()
    return bridge, config.provide_distributed_model(use_cpu_initialization=True, **bare)


def _in_float32(model: Any) -> Any:
    for module in model.float().eval().modules():
        if hasattr(module, "scaled_masked_softmax_fusion"):
            module.scaled_masked_softmax_fusion = module.input_in_float16 = False
        config = getattr(module, "config", None)
        if hasattr(config, "params_dtype"):
            config.params_dtype = config.pipeline_dtype = config.autocast_dtype = torch.float32
            config.bf16 = config.fp16 = False
            for fusion in _CUDA_ONLY:
                setattr(config, fusion, False)
    # Multi-token prediction computes its loss even without labels, with a CUDA kernel.
    model.compute_language_model_loss = lambda labels, logits, **_: torch.zeros(labels.shape)
    return model


@torch.no_grad()
def _forward(model: Any, ids: torch.Tensor) -> torch.Tensor | None:
    """The logits on the last pipeline stage, and None on the others."""
    from megatron.core import parallel_state as state

    if not state.is_pipeline_first_stage():
        received = [None]
        dist.recv_object_list(received, state.get_pipeline_model_parallel_prev_rank(), device="cpu")
        model.set_input_tensor(received[0])
    positions = torch.arange(ids.shape[1]).expand_as(ids)
    output = model(ids, positions, None, runtime_gather_output=True)
    if state.is_pipeline_last_stage():
        return output.contiguous()
    dist.send_object_list([output], state.get_pipeline_model_parallel_next_rank(), device="cpu")
    return None
