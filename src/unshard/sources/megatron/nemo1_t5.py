"""NeMo 1.x's T5, UL2 and BART, which are one network: its math, its keys and their roles."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from unshard.containers.tensor import Tensor
from unshard.sources.checkpoint import Inventory
from unshard.sources.findings import Findings
from unshard.sources.megatron import core_t5, naming, nemo1_gpt, nemo1_layers
from unshard.sources.megatron.stock_settings import refuse_other_math
from unshard.sources.megatron.stores import Parallelism, RankTensors
from unshard.sources.model import Block, Embedding, Head, Model, Stack
from unshard.sources.ops.attention import POSITION_BIAS, Attention, CrossAttention, PositionBias
from unshard.sources.ops.base import Packing
from unshard.sources.ops.mlp import Mlp
from unshard.sources.roles import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    HEAD_BIAS,
    POSITIONS,
    Arrangement,
    Owner,
    Role,
)
from unshard.sources.settings import Settings, section

STACKS = ("encoder", "decoder")
_WRAPPERS = re.compile(r"^(enc_dec_model\.|module\.)+")
_IS_RELATIVE = {"learned_absolute": False, "relative": True}
_TIED = "share_decoder_tokens_head_embeddings"
_TABLE = "relative_position_embedding"
_OUTSIDE_LAYERS = {
    "encoder_embedding.word_embeddings.weight": (EMBEDDING, Arrangement.ROWS),
    "decoder_embedding.word_embeddings.weight": (EMBEDDING, Arrangement.ROWS),
    "word_embeddings.weight": (EMBEDDING, Arrangement.ROWS),  # a tied head, on the last stage
    "encoder_embedding.position_embeddings.weight": (POSITIONS, Arrangement.COPIES),
    "decoder_embedding.position_embeddings.weight": (POSITIONS, Arrangement.COPIES),
    "tokens_head.weight": (HEAD, Arrangement.ROWS),
    "tokens_head.bias": (HEAD_BIAS, Arrangement.ROWS),
    **{
        f"{stack}.final_layernorm.{end}": (
            Role(Owner(stack), FINAL_NORM, end == "bias"),
            Arrangement.COPIES,
        )
        for stack in STACKS
        for end in ("weight", "bias")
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


def read_core_model(settings: Settings) -> Model:
    """With mcore_t5, `encoder:` is laid over the other keys, and `decoder:` gives only a depth."""
    encoder = section(settings.values.get("encoder"), "`encoder`")
    own_keys = {
        "encoder_num_layers": settings.integer("encoder.num_layers"),
        "num_layers": settings.integer("decoder.num_layers"),
        "share_embeddings_and_output_weights": settings.flag(_TIED, True),
        "encoder_seq_length": None,
        "layernorm_zero_centered_gamma": None,
    }
    with settings.replaced(**encoder | own_keys):
        model = core_t5.read_model(settings, partial(nemo1_gpt.read_basics, settings, True))
        with settings.replaced(onnx_safe=None):  # only NeMo's own layers read it
            refuse_other_math(settings, "nemo1", model)
    return model


def read_model(settings: Settings) -> tuple[Model, dict[str, Packing]]:
    prefixes = {stack: f"{stack}." if "encoder" in settings.values else "" for stack in STACKS}
    found = Findings(settings)
    hidden = tuple(dict.fromkeys(f"{prefix}hidden_size" for prefix in prefixes.values()))
    found["hidden"] = settings.integer(hidden)
    dropout = f"{prefixes['encoder']}hidden_dropout"
    found["dropout"] = 0.0 if settings.get(dropout, 0.1) == 0 else settings.number(dropout, 0.1)
    stacks = {s: _read_stack(settings, s, prefixes[s], found["hidden"]) for s in STACKS}
    embedding, head = Findings(settings), Findings(settings)
    if not all(_is_relative(settings, prefix) for prefix in prefixes.values()):
        embedding["learned_positions"] = settings.integer("max_position_embeddings")
    head["tied"] = settings.flag(_TIED, True)
    found.update(embedding=embedding.build(Embedding), stacks=stacks, head=head.build(Head))
    one_table = "Transformers 4 would silently give both stacks one embedding table."
    settings.require_off("share_token_embeddings", True, why=one_table)
    settings.require_off("hiddens")
    packings = {stack: nemo1_layers.read_packing(settings, prefixes[stack]) for stack in STACKS}
    return found.build(Model), packings


def _is_relative(settings: Settings, prefix: str) -> bool:
    return settings.choice(f"{prefix}position_embedding_type", "learned_absolute", _IS_RELATIVE)


def _read_stack(settings: Settings, stack: str, prefix: str, hidden: int) -> Stack:
    _refuse_other_layers(settings, stack, prefix)
    norm = nemo1_layers.read_norm(settings, prefix)
    mlp = Findings(settings)
    mlp["width"] = settings.integer(f"{prefix}ffn_hidden_size")
    mlp["has_bias"] = settings.flag(f"{prefix}bias", True)
    nemo1_layers.read_activation(settings, mlp, prefix, can_fuse=mlp["has_bias"])
    found = Findings(settings)
    found["layers"] = settings.integer(f"{prefix}num_layers")

    blocks = []
    for layer in range(settings.within_limit(f"{prefix}num_layers", found["layers"])):
        attention = _read_attention(settings, prefix, hidden, layer)
        cross = replace(attention.build(CrossAttention), position_bias=None)
        ops = [attention.build(Attention), *([cross] if stack == "decoder" else []), mlp.build(Mlp)]
        blocks += [Block(layer=layer, op=op, norm_before=norm) for op in ops]
    return Stack(blocks=tuple(blocks), final_norm=norm, origins=found.origins)


def _read_attention(settings: Settings, prefix: str, hidden: int, layer: int) -> Findings:
    # Layer n sees n times the bias, and n times its scores unless they are normalised.
    bias = Findings(settings)
    scales_by_layer = settings.flag(f"{prefix}apply_query_key_layer_scaling", True)
    bias["factor"] = layer + 1.0 if scales_by_layer else 1.0
    bias["buckets"] = settings.integer(f"{prefix}relative_attention_num_buckets", 32)
    bias["max_distance"] = settings.integer(f"{prefix}relative_attention_max_distance", 128)
    found = Findings(settings)
    found["heads"] = heads = settings.integer(f"{prefix}num_attention_heads")
    found.put(found.origins["heads"], groups=heads)
    found["head_dim"] = settings.integer(f"{prefix}kv_channels", max(1, hidden // heads))
    is_normalised = settings.flag(f"{prefix}normalize_attention_scores", True)
    found["score_scale"] = found["head_dim"] ** -0.5 if is_normalised else bias["factor"]
    found["position_bias"] = bias.build(PositionBias) if _is_relative(settings, prefix) else None
    has_bias = settings.flag(f"{prefix}bias", True)
    found.put(settings.take_origin(), qkv_bias=has_bias, output_bias=has_bias)
    return found


def _refuse_other_layers(settings: Settings, stack: str, prefix: str) -> None:
    nemo1_layers.refuse_other_layers(settings, prefix)
    settings.require_off(f"{prefix}arch" if prefix else f"{stack}_arch", "transformer")
    settings.require_off(f"{prefix}num_moe_experts", 1, why="T5 with experts does not convert.")
    if stack == "decoder" and _is_relative(settings, prefix):
        why = "T5 in Transformers has no position bias in its cross-attention."
        settings.require_off(f"{prefix}relative_position_bias_self_attention_only", True, why=why)


def name_tensors(
    ranks: list[RankTensors], sizes: Parallelism, model: Model, packings: dict[str, Packing]
) -> Inventory:
    def spell(rank: RankTensors) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in rank.tensors.items():
            yield _WRAPPERS.sub("", key).replace("coder.model.", "coder."), tensor

    return naming.name_tensors(ranks, spell, sizes, model, _OUTSIDE_LAYERS, packings)
