"""The config and the rules that the rope decoders share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from unshard.families.family import ACTIVATIONS, Config, Trait, attention_part
from unshard.sources.spec import DecoderSpec, Llama3Rope
from unshard.weights.layouts import (
    COLUMNS,
    REPLICATED,
    ROWS,
    Blocks,
    Layout,
    RopeHalves,
    VocabularyRows,
)
from unshard.weights.rules import Rule

USUAL = frozenset(
    {Trait.GROUPED_QUERIES, Trait.OWN_HEAD_SIZE, Trait.UNEVEN_HEADS, Trait.ROPE_SCALING}
)


@dataclass(frozen=True)
class Naming:
    mlp: str = "mlp"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    norm_adds_one: bool = False  # whether the class itself does


USUAL_NAMING = Naming()


def config(spec: DecoderSpec, epsilon_key: str = "rms_norm_eps") -> Config:
    # Version 4's spelling of rope, which version 5 reads too.
    return {
        "num_hidden_layers": spec.cite("layers"),
        "hidden_size": spec.cite("hidden"),
        "intermediate_size": spec.cite("ffn"),
        "num_attention_heads": spec.cite("heads"),
        "num_key_value_heads": spec.cite("groups"),
        "head_dim": spec.cite("head_dim"),
        "hidden_act": spec.cite("activation", ACTIVATIONS[spec.activation]),
        epsilon_key: spec.cite("epsilon"),
        "max_position_embeddings": spec.cite("context"),
        "rope_theta": spec.cite("rope_base"),
        "rope_scaling": spec.cite("rope_scaling", _rope_scaling(spec.rope_scaling)),
        "tie_word_embeddings": spec.cite("tied"),
    }


def window(spec: DecoderSpec) -> Config:
    # Megatron counts earlier tokens. Transformers counts the current one too.
    return {"sliding_window": spec.cite("window", None if spec.window is None else spec.window + 1)}


def partial_rope(spec: DecoderSpec) -> Config:
    return {"partial_rotary_factor": spec.cite("rope_share")}


def rules(spec: DecoderSpec, rows: VocabularyRows, names: Naming = USUAL_NAMING) -> Iterator[Rule]:
    def norm_rules(target: str, source: str, size: int = spec.hidden) -> Iterator[Rule]:
        return norm(spec, target, source, size, names.norm_adds_one)

    yield Rule("model.embed_tokens.weight", (rows.kept, spec.hidden), "embedding", rows)
    for index in range(spec.layers):
        target, source = f"model.layers.{index}", f"layers.{index}"
        yield from norm_rules(f"{target}.input_layernorm", f"{source}.attention_norm")
        yield from _attention(spec, f"{target}.self_attn", source)
        for name in ("q_norm", "k_norm") if spec.qk_norm else ():
            yield from _head_norm(
                spec, norm_rules(f"{target}.self_attn.{name}", f"{source}.{name}", spec.head_dim)
            )
        yield from norm_rules(f"{target}.post_attention_layernorm", f"{source}.mlp_norm")
        mlp = f"{target}.{names.mlp}"
        if spec.experts:
            yield Rule(f"{mlp}.gate.weight", (spec.experts, spec.hidden), f"{source}.router.weight")
        for place in [f".experts.{expert}" for expert in range(spec.experts)] or [""]:
            yield from _mlp(spec, mlp + place, source + place, names)
    yield from norm_rules("model.norm", "final_norm")
    if not spec.tied:
        yield Rule("lm_head.weight", (rows.kept, spec.hidden), "head", rows)


def norm(
    spec: DecoderSpec, target: str, source: str, size: int, class_adds_one: bool = False
) -> Iterator[Rule]:
    shift = float(spec.norm_adds_one) - float(class_adds_one)
    yield Rule(f"{target}.weight", (size,), f"{source}.weight", shift=shift)
    if spec.norm == "LayerNorm":
        yield Rule(f"{target}.bias", (size,), f"{source}.bias" if spec.norm_bias else None)


def _attention(spec: DecoderSpec, target: str, source: str) -> Iterator[Rule]:
    heads = (spec.heads, spec.groups, spec.groups)
    for part, name in enumerate("qkv"):
        layout = attention_part(spec, heads, part)
        if spec.rope_interleaved and name != "v":
            layout = RopeHalves(layout, spec.head_dim, spec.rope_dim)
        shape = (heads[part] * spec.head_dim, spec.hidden)
        yield from _linear(f"{target}.{name}_proj", shape, f"{source}.qkv", layout, spec.qkv_bias)
    shape = (spec.hidden, spec.heads * spec.head_dim)
    yield from _linear(f"{target}.o_proj", shape, f"{source}.out", COLUMNS, spec.linear_bias)


def _head_norm(spec: DecoderSpec, norm_rules: Iterator[Rule]) -> Iterator[Rule]:
    """A norm over a head's channels has to follow them when rope's pairs are reordered."""
    halves = RopeHalves(REPLICATED, spec.head_dim, spec.rope_dim)
    return (replace(rule, layout=halves) if spec.rope_interleaved else rule for rule in norm_rules)


def _mlp(spec: DecoderSpec, target: str, source: str, names: Naming) -> Iterator[Rule]:
    inputs: list[tuple[str, str, Layout]] = [(names.up, "fc1", ROWS)]
    if spec.gated and spec.fused_gate:
        inputs = [(names.gate, "fc1", Blocks(2, 0)), (names.up, "fc1", Blocks(2, 1))]
    elif spec.gated:
        inputs = [(names.gate, "fc1", ROWS), (names.up, "up", ROWS)]
    shape, bias = (spec.ffn, spec.hidden), spec.linear_bias
    for name, role, layout in inputs:
        yield from _linear(f"{target}.{name}", shape, f"{source}.{role}", layout, bias)
    yield from _linear(f"{target}.{names.down}", shape[::-1], f"{source}.fc2", COLUMNS, bias)


def _linear(
    target: str, shape: tuple[int, int], source: str, layout: Layout, bias: bool
) -> Iterator[Rule]:
    yield Rule(f"{target}.weight", shape, f"{source}.weight", layout)
    if bias:
        # Where the ranks split the columns, each holds the whole bias.
        yield Rule(
            f"{target}.bias",
            shape[:1],
            f"{source}.bias",
            REPLICATED if layout == COLUMNS else layout,
        )


def _rope_scaling(scaling: float | Llama3Rope | None) -> Config | None:
    if isinstance(scaling, Llama3Rope):
        return {
            "rope_type": "llama3",
            "factor": scaling.factor,
            "low_freq_factor": scaling.low_frequency_factor,
            "high_freq_factor": scaling.high_frequency_factor,
            "original_max_position_embeddings": scaling.original_context,
        }
    return None if scaling is None else {"rope_type": "linear", "factor": scaling}
