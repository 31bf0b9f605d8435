"""NeMo 1.x's MegatronT5Model (T5 and UL2): its math, its keys and their roles."""

import re
from collections.abc import Iterator
from dataclasses import replace

from unshard.containers import dtypes
from unshard.containers.tensor import Tensor
from unshard.errors import some
from unshard.sources.checkpoint import Inventory
from unshard.sources.findings import Findings
from unshard.sources.megatron import naming, nemo1_layers
from unshard.sources.megatron.stores import Parallelism, RankTensors
from unshard.sources.model import Block, Embedding, Head, Model, Norm, Stack
from unshard.sources.ops.attention import POSITION_BIAS, Attention, CrossAttention, PositionBias
from unshard.sources.ops.base import Packing
from unshard.sources.ops.mlp import Mlp
from unshard.sources.roles import EMBEDDING, FINAL_NORM, HEAD, Arrangement, Owner, Role
from unshard.sources.settings import Settings, show

STACKS = ("encoder", "decoder")
_WRAPPERS = re.compile(r"^(enc_dec_model\.|module\.)+")
_TABLE = "relative_position_embedding"
_OUTSIDE_LAYERS = {
    "encoder_embedding.word_embeddings.weight": (EMBEDDING, Arrangement.ROWS),
    "decoder_embedding.word_embeddings.weight": (EMBEDDING, Arrangement.ROWS),
    "word_embeddings.weight": (EMBEDDING, Arrangement.ROWS),  # a tied head, on the last stage
    "tokens_head.weight": (HEAD, Arrangement.ROWS),
    **{
        f"{stack}.final_layernorm.weight": (Role(Owner(stack), FINAL_NORM), Arrangement.COPIES)
        for stack in STACKS
    },
    **{
        key: (Role(Owner(stack, 0, Attention.kind), POSITION_BIAS), Arrangement.OWN_COLUMNS)
        for stack in STACKS
        for key in (
            f"{stack}_{_TABLE}.{_TABLE}.weight",
            f"{stack}.layers.0.self_attention.relative_attention_bias.weight",  # NeMo 1.10
        )
    },
}


def read_model(settings: Settings, ranks: list[RankTensors]) -> tuple[Model, dict[str, Packing]]:
    prefixes = {stack: f"{stack}." if "encoder" in settings.values else "" for stack in STACKS}
    first = prefixes["encoder"]
    found = Findings(settings)
    hidden = tuple(dict.fromkeys(f"{prefix}hidden_size" for prefix in prefixes.values()))
    found["hidden"] = settings.integer(hidden)
    dropout = f"{first}hidden_dropout"
    found["dropout"] = 0.0 if settings.get(dropout, 0.1) == 0 else settings.number(dropout, 0.1)
    stacks = {s: _read_stack(settings, s, prefixes[s], found["hidden"]) for s in STACKS}
    head = Findings(settings)
    head["tied"] = settings.flag("share_decoder_tokens_head_embeddings", True)
    found.update(embedding=Embedding(), stacks=stacks, head=head.build(Head))
    one_table = "T5 in Transformers has one embedding table for both stacks."
    settings.require_off("share_token_embeddings", True, why=one_table)
    settings.require_off("hiddens")
    _drop_zero_biases(settings, ranks, first)
    packings = {stack: nemo1_layers.read_packing(settings, prefixes[stack]) for stack in STACKS}
    return found.build(Model), packings


def _read_stack(settings: Settings, stack: str, prefix: str, hidden: int) -> Stack:
    _refuse_other_layers(settings, stack, prefix)
    norm = Findings(settings)
    norm["epsilon"] = settings.number(f"{prefix}layernorm_epsilon", 1e-5)
    mlp = Findings(settings)
    mlp["width"] = settings.integer(f"{prefix}ffn_hidden_size")
    has_bias = bool(settings.peek(f"{prefix}bias", True))
    nemo1_layers.read_activation(settings, mlp, prefix, can_fuse=has_bias)
    found = Findings(settings)
    found["layers"] = settings.integer(f"{prefix}num_layers")

    blocks = []
    for layer in range(settings.within_limit(f"{prefix}num_layers", found["layers"])):
        attention = _read_attention(settings, prefix, hidden, layer)
        cross = replace(attention.build(CrossAttention), position_bias=None)
        ops = [attention.build(Attention), *([cross] if stack == "decoder" else []), mlp.build(Mlp)]
        blocks += [Block(layer=layer, op=op, norm_before=norm.build(Norm)) for op in ops]
    return Stack(blocks=tuple(blocks), final_norm=norm.build(Norm), origins=found.origins)


def _read_attention(settings: Settings, prefix: str, hidden: int, layer: int) -> Findings:
    # Layer n sees n times the bias, and n times its scores unless they are normalised.
    bias = Findings(settings)
    scales_by_layer = settings.flag(f"{prefix}apply_query_key_layer_scaling", True)
    bias["factor"] = layer + 1.0 if scales_by_layer else 1.0
    bias["buckets"] = settings.integer(f"{prefix}relative_attention_num_buckets", 32)
    bias["max_distance"] = settings.integer(f"{prefix}relative_attention_max_distance", 128)
    found = Findings(settings)
    found["heads"] = heads = settings.integer(f"{prefix}num_attention_heads")
    found["head_dim"] = settings.integer(f"{prefix}kv_channels", max(1, hidden // heads))
    is_normalised = settings.flag(f"{prefix}normalize_attention_scores", True)
    found["score_scale"] = found["head_dim"] ** -0.5 if is_normalised else bias["factor"]
    found.put(found.origins["heads"], groups=heads, position_bias=bias.build(PositionBias))
    return found


def _refuse_other_layers(settings: Settings, stack: str, prefix: str) -> None:
    nemo1_layers.refuse_other_layers(settings, prefix)
    for key, default, only in [
        ("position_embedding_type", "learned_absolute", "relative"),
        ("normalization", "layernorm", "rmsnorm"),
        ("arch" if prefix else f"{stack}_arch", "transformer", "transformer"),
        ("relative_position_bias_self_attention_only", True, True),
        ("num_moe_experts", 1, 1),
    ]:
        if key.endswith("_only") and stack == "encoder":
            continue
        why = f"T5 in Transformers has only {show(only)}."
        settings.require_off(prefix + key, only, default=default, why=why)


def _drop_zero_biases(settings: Settings, ranks: list[RankTensors], prefix: str) -> None:
    live: dict[bool, list[str]] = {True: [], False: []}
    stored = 0
    for rank in ranks:
        for key in [key for key in rank.tensors if key.endswith(".bias")]:
            bias, in_head = rank.tensors.pop(key), "tokens_head" in key
            stored += not in_head
            rank.skipped[key] = "a bias of zeros"
            if bias.dtype not in dtypes.FLOATS or dtypes.to_float32(bias.read(), bias.dtype).any():
                live[in_head].append(key)
    if live[True]:
        settings.refuse(
            "tokens_head.bias is not zero (tokens_head_bias), and the output layer of T5 in "
            "Transformers has no bias."
        )
    if live[False] or (not stored and settings.peek(f"{prefix}bias", True)):
        example = f" (not zero: {some(live[False], 1)})" if live[False] else ""
        settings.refuse(f"bias is true{example}, and T5 in Transformers has no bias vectors.")


def name_tensors(
    ranks: list[RankTensors], sizes: Parallelism, model: Model, packings: dict[str, Packing]
) -> Inventory:
    def spell(rank: RankTensors) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in rank.tensors.items():
            yield _WRAPPERS.sub("", key).replace("coder.model.", "coder."), tensor

    return naming.name_tensors(ranks, spell, sizes, model, _OUTSIDE_LAYERS, packings)
