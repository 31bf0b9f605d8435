"""Qwen3.5: delta nets between layers of gated attention, with norms that add one."""

from dataclasses import replace

from unshard.families import decoder, gemma, qwen3
from unshard.families.family import BlockNames, Config, Family, Unfit, absent_from_version_4, first
from unshard.families.ops import attention, delta_net, mlp
from unshard.sources.model import Model, Op
from unshard.sources.ops.delta_net import DeltaNet
from unshard.sources.ops.mlp import Mlp

NAMES = replace(
    decoder.NAMES,
    blocks={**decoder.NAMES.blocks, DeltaNet.kind: BlockNames("linear_attn", "input_layernorm")},
)
_LINEAR = "linear_attention"


def config(model: Model) -> Config:
    values = decoder.config(model) | decoder.partial_rope(model) | qwen3.bias_config(model)
    mixers = (block.op for _, block in model.blocks() if block.op.kind != Mlp.kind)
    types = [_LINEAR if isinstance(op, DeltaNet) else "full_attention" for op in mixers]
    if len(types) != model.stacks["decoder"].layers:
        raise Unfit("needs an MLP in every layer")
    return values | delta_net.config(first(model, DeltaNet)) | {"layer_types": types}


def with_mlps(config: Config, mlps: Op | list[Op]) -> Model:
    if config["hidden_act"] != "silu":
        raise Unfit("needs SiLU")
    norm = gemma.norm(config)
    full, linear = (
        attention.with_biases(config, norm, has_output_gate=True),
        delta_net.computed(config),
    )
    mixers = [linear if kind == _LINEAR else full for kind in config["layer_types"]]
    return decoder.computed(config, mixers, mlps, norm)


QWEN3_5 = Family(
    architecture="Qwen3_5ForCausalLM",
    model_type="qwen3_5_text",
    other_names="qwen3[5-9]",
    config=config,
    computes=lambda config: with_mlps(config, mlp.computed(config)),
    names=NAMES,
    folds=decoder.FOLDS,
    fault_in_version_4=absent_from_version_4,
)
