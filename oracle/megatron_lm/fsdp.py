"""Wraps a model in Megatron's own FSDP, on a CPU, so that it can save `fsdp_dtensor`."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh


def wrap(model: Any, ddp_config: Any) -> Any:
    from megatron.core.distributed.fsdp.mcore_adapter_v1 import FullyShardedDataParallelV1
    from megatron.core.transformer.module import Float16Module

    from_group = DeviceMesh.from_group
    DeviceMesh.from_group = lambda groups, device_type, **more: from_group(groups, "cpu", **more)
    FullyShardedDataParallelV1.sync_rng_states_across_tp_group = lambda _: None
    halved = Float16Module(model.config, model)
    return FullyShardedDataParallelV1(model.config, ddp_config, halved, device=torch.device("cpu"))
