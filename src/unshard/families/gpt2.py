"""GPT-2: learned positions, LayerNorm and biases. Its linear weights are [in, out]."""

from collections.abc import Iterator

from unshard.families.family import ACTIVATIONS, Config, Family, Trait, attention_part
from unshard.families.llama_like import norm
from unshard.sources.spec import DecoderSpec
from unshard.weights.layouts import COLUMNS, REPLICATED, ROWS, Stacked, Transposed, VocabularyRows
from unshard.weights.rules import Rule


def config(spec: DecoderSpec) -> Config:
    return {
        "n_layer": spec.cite("layers"),
        "n_embd": spec.cite("hidden"),
        "n_inner": spec.cite("ffn"),
        "n_head": spec.cite("heads"),
        "n_positions": spec.cite("context"),
        "activation_function": spec.cite("activation", ACTIVATIONS[spec.activation]),
        "layer_norm_epsilon": spec.cite("epsilon"),
        "tie_word_embeddings": spec.cite("tied"),
    }


def rules(spec: DecoderSpec, rows: VocabularyRows) -> Iterator[Rule]:
    hidden = spec.hidden
    qkv = Stacked(tuple(attention_part(spec, (spec.heads,) * 3, part) for part in range(3)))
    yield Rule("transformer.wte.weight", (rows.kept, hidden), "embedding", rows)
    yield Rule("transformer.wpe.weight", (spec.context, hidden), "positions")
    for index in range(spec.layers):
        target, source = f"transformer.h.{index}", f"layers.{index}"
        yield from norm(spec, f"{target}.ln_1", f"{source}.attention_norm", hidden)
        yield from norm(spec, f"{target}.ln_2", f"{source}.mlp_norm", hidden)
        for name, shape, role, layout, bias_layout, has_bias in [
            ("attn.c_attn", (hidden, 3 * hidden), "qkv", qkv, qkv, spec.qkv_bias),
            ("attn.c_proj", (hidden, hidden), "out", COLUMNS, REPLICATED, spec.linear_bias),
            ("mlp.c_fc", (hidden, spec.ffn), "fc1", ROWS, ROWS, spec.linear_bias),
            ("mlp.c_proj", (spec.ffn, hidden), "fc2", COLUMNS, REPLICATED, spec.linear_bias),
        ]:
            bias = f"{source}.{role}.bias" if has_bias else None
            yield Rule(
                f"{target}.{name}.weight", shape, f"{source}.{role}.weight", Transposed(layout)
            )
            yield Rule(f"{target}.{name}.bias", shape[1:], bias, bias_layout)
    yield from norm(spec, "transformer.ln_f", "final_norm", hidden)
    if not spec.tied:
        yield Rule("lm_head.weight", (rows.kept, hidden), "head", rows)


GPT2 = Family(
    architecture="GPT2LMHeadModel",
    model_type="gpt2",
    config=config,
    rules=rules,
    needs=frozenset({Trait.LEARNED_POSITIONS, Trait.LAYER_NORM, Trait.UNGATED}),
    allows=frozenset({Trait.ALL_BIASES, Trait.QKV_BIAS}),
)
