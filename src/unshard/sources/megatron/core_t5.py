"""Megatron Core's T5Model as blocks. Both stacks have the same settings, but for their depth."""

from collections.abc import Iterable
from dataclasses import replace

from unshard.sources.findings import Findings
from unshard.sources.megatron.gpt_model import Positions, ReadBasics
from unshard.sources.model import Block, Cited, Embedding, Head, Model, Op, Stack
from unshard.sources.ops.attention import Attention, CrossAttention, PositionBias
from unshard.sources.ops.base import Basics
from unshard.sources.ops.mlp import Mlp
from unshard.sources.settings import Settings

_POSITIONS: dict[str, Positions] = {"learned_absolute": "learned", "relative": "none"}
_BUCKETS = {"relative_attention_num_buckets": 32, "relative_attention_max_distance": 128}


def is_shown_by(keys: Iterable[str]) -> bool:
    """Megatron-LM's args look like a GPT's."""
    return any(".cross_attention." in key for key in keys)


def read_model(settings: Settings, read_basics: ReadBasics) -> Model:
    settings.take_origin()
    depth = settings.cited(
        settings.integer(settings.first_held("encoder_num_layers", "num_layers"))
    )
    with settings.replaced(encoder_num_layers=None):
        basics = read_basics(_POSITIONS)
    settings.require_off("use_mup", why="T5Model applies only some of muP's multipliers.")
    for key in ("num_moe_experts", "num_experts"):
        settings.require_off(key, 0, 1, why="T5 with experts does not convert.")

    plain, mlp = Attention.read(settings, basics, 0), Mlp.read(settings, basics, 0)
    cross = CrossAttention(**vars(plain)).but(qkv_bias=basics.cite("linear_bias"))
    own = plain if basics.learned_positions else _with_position_bias(settings, plain)
    stacks = {
        "encoder": _stack(settings, basics, depth, own, mlp),
        "decoder": _stack(settings, basics, basics.cite("layers"), own, cross, mlp),
    }
    embedding, head, found = (Findings(settings) for _ in range(3))
    if basics.learned_positions:
        embedding.take(basics, learned_positions="context")
    head.take(basics, "tied", has_bias="tied")  # whatever add_bias_linear says
    found.take(basics, "hidden")
    found["dropout"] = settings.optional_number("hidden_dropout") or 0.0
    found.update(embedding=embedding.build(Embedding), stacks=stacks, head=head.build(Head))
    return found.build(Model)


def _with_position_bias(settings: Settings, attention: Attention) -> Attention:
    why = "Only some of Transformer Engine's kernels then multiply the position bias too."
    settings.require_off("apply_query_key_layer_scaling", why=why)
    # NeMo saves these two, and never hands them to the model.
    with settings.replaced(**{} if settings.is_of("Megatron-LM") else dict.fromkeys(_BUCKETS)):
        found = Findings(settings)
        for field, key in zip(("buckets", "max_distance"), _BUCKETS, strict=True):
            found[field] = settings.integer(key, _BUCKETS[key])
    return replace(attention, position_bias=found.build(PositionBias))


def _stack(settings: Settings, basics: Basics, depth: Cited, *ops: Op) -> Stack:
    assert isinstance(depth.value, int)
    layers = range(settings.within_limit("num_layers", depth.value))
    blocks = tuple(Block(layer=i, op=op, norm_before=basics.norm) for i in layers for op in ops)
    return Stack(blocks=blocks, final_norm=basics.norm, origins={"layers": depth.origin})
