"""The config and the rules that T5 and UMT5 share."""

from collections.abc import Iterator
from dataclasses import replace

from unshard.families.family import ACTIVATIONS, Config, attention_part
from unshard.sources.spec import T5Spec
from unshard.weights.layouts import (
    COLUMNS,
    ROWS,
    Blocks,
    Layout,
    OwnColumns,
    Transposed,
    VocabularyRows,
)
from unshard.weights.rules import Rule

Source = tuple[str, Layout]


def config(spec: T5Spec, encoder_only: bool) -> Config:
    activation = ACTIVATIONS[spec.activation]
    # In feed_forward_proj, "gated-gelu" means the tanh form.
    gated_name = {"gelu_new": "gelu", "gelu": "gelu_python"}.get(activation, activation)
    # generate() sizes its cache by `decoder_layers`, and without that by the encoder's depth.
    is_uneven = spec.encoder_layers != spec.decoder_layers and not encoder_only
    return {
        "num_layers": spec.cite("encoder_layers"),
        "num_decoder_layers": spec.cite("decoder_layers"),
        **({"decoder_layers": spec.cite("decoder_layers")} if is_uneven else {}),
        "d_model": spec.cite("hidden"),
        "d_ff": spec.cite("ffn"),
        "num_heads": spec.cite("heads"),
        "d_kv": spec.cite("head_dim"),
        "feed_forward_proj": spec.cite(
            "activation", f"gated-{gated_name}" if spec.gated else activation
        ),
        "dense_act_fn": spec.cite("activation", activation),
        "is_gated_act": spec.cite("gated"),
        "layer_norm_epsilon": spec.cite("epsilon"),
        "relative_attention_num_buckets": spec.cite("buckets"),
        "relative_attention_max_distance": spec.cite("max_distance"),
        "dropout_rate": spec.cite("dropout"),
        "tie_word_embeddings": spec.cite("tied"),
        "is_encoder_decoder": not encoder_only,
        "use_cache": not encoder_only,
    }


def rules(
    spec: T5Spec, rows: VocabularyRows, encoder_only: bool, bias_per_layer: bool
) -> Iterator[Rule]:
    yield Rule("shared.weight", (rows.kept, spec.hidden), "embedding", rows)
    for stack in ("encoder",) if encoder_only else ("encoder", "decoder"):
        for index in range(spec.layers(stack)):
            if bias_per_layer or index == 0:
                yield _position_bias(spec, stack, index)
            yield from _layer(spec, stack, index)
        final = _norm(spec, f"{stack}.final_layer_norm.weight", f"{stack}.final_norm")
        if stack == "decoder" and spec.tied and not spec.scaled_output:
            # With a tied head, Transformers divides by sqrt(hidden) whether we like it or not.
            final = replace(final, scale=spec.hidden**0.5)
        yield final
    if not (encoder_only or spec.tied):
        layout = Transposed() if spec.layout == "t5x" else rows
        yield Rule("lm_head.weight", (rows.kept, spec.hidden), "head", layout)


def _position_bias(spec: T5Spec, stack: str, index: int) -> Rule:
    return Rule(
        f"{stack}.block.{index}.layer.0.SelfAttention.relative_attention_bias.weight",
        (spec.buckets, spec.heads),
        f"{stack}.layers.{index}.self.position_bias"
        if spec.bias_per_layer
        else f"{stack}.position_bias",
        Transposed() if spec.layout == "t5x" else OwnColumns(),
        scale=index + 1 if spec.layer_scaling else 1,
    )


def _layer(spec: T5Spec, stack: str, index: int) -> Iterator[Rule]:
    # T5 does not scale its scores, so the source's factor goes into the queries.
    query_scale = (
        spec.head_dim**-0.5 if spec.scaled_scores else index + 1 if spec.layer_scaling else 1
    )
    inner = spec.heads * spec.head_dim
    blocks = {"self": "SelfAttention", "cross": "EncDecAttention", "mlp": "DenseReluDense"}
    if stack == "encoder":
        del blocks["cross"]
    for position, (block, module) in enumerate(blocks.items()):
        target, source = (
            f"{stack}.block.{index}.layer.{position}",
            f"{stack}.layers.{index}.{block}",
        )
        yield _norm(spec, f"{target}.layer_norm.weight", f"{source}.norm")
        width = spec.ffn if block == "mlp" else inner
        for name, (role, layout) in (
            _mlp(spec) if block == "mlp" else _attention(spec, block)
        ).items():
            shape = (spec.hidden, width) if name in ("o", "wo") else (width, spec.hidden)
            scale = query_scale if name == "q" else 1
            yield Rule(f"{target}.{module}.{name}.weight", shape, f"{source}.{role}", layout, scale)


def _attention(spec: T5Spec, block: str) -> dict[str, Source]:
    if spec.layout == "t5x":
        into_heads = Transposed(heads_axis=1)  # (hidden, heads, head_dim)
        return {
            "q": ("query", into_heads),
            "k": ("key", into_heads),
            "v": ("value", into_heads),
            "o": ("out", Transposed(heads_axis=0)),  # (heads, head_dim, hidden)
        }
    fused = "qkv" if block == "self" else "kv"
    heads = (spec.heads,) * len(fused)
    parts = {name: (fused, attention_part(spec, heads, part)) for part, name in enumerate(fused)}
    return {"q": ("query", ROWS), **parts, "o": ("out", COLUMNS)}


def _mlp(spec: T5Spec) -> dict[str, Source]:
    up, down = (Transposed(), Transposed()) if spec.layout == "t5x" else (ROWS, COLUMNS)
    if not spec.gated:
        return {"wi": ("fc1", up), "wo": ("fc2", down)}
    if spec.fused_gate:
        return {"wi_0": ("fc1", Blocks(2, 0)), "wi_1": ("fc1", Blocks(2, 1)), "wo": ("fc2", down)}
    return {"wi_0": ("fc1", up), "wi_1": ("up", up), "wo": ("fc2", down)}


def _norm(spec: T5Spec, target: str, role: str) -> Rule:
    if role in spec.unit_norms:
        return Rule(target, (spec.hidden,), source=None, shift=1)
    return Rule(target, (spec.hidden,), role, shift=float(spec.norm_adds_one))
