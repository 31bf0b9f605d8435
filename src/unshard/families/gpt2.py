"""GPT-2: learned positions, LayerNorm and biases. Its linear weights are [in, out]."""

from dataclasses import replace

from unshard.families import decoder
from unshard.families.family import BlockNames, Config, Family, Names, require_even_heads
from unshard.families.ops import attention, mlp
from unshard.sources.model import Embedding, Model, Norm
from unshard.sources.ops.attention import KEY, QUERY, VALUE, Attention
from unshard.sources.ops.mlp import UP, Mlp
from unshard.sources.roles import NORM_BEFORE, OUTPUT

# Its keys, and the usual ones for the same.
_KEYS = {
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "activation_function": "hidden_act",
    "layer_norm_epsilon": "rms_norm_eps",
    "tie_word_embeddings": "tie_word_embeddings",
}
_FUSED = dict.fromkeys((QUERY, KEY, VALUE), "c_attn")


def config(model: Model) -> Config:
    usual = decoder.config(model)
    for_llama_cpp = {"n_ctx": usual["max_position_embeddings"]}
    return {key: usual[name] for key, name in _KEYS.items()} | for_llama_cpp


def computes(config: Config) -> Model:
    usual = {name: config[key] for key, name in _KEYS.items()}
    require_even_heads(usual)
    heads, head_dim = config["n_head"], config["n_embd"] // config["n_head"]
    plain = Attention(heads=heads, groups=heads, head_dim=head_dim, score_scale=head_dim**-0.5)
    model = decoder.computed(
        usual,
        replace(plain, qkv_bias=True, output_bias=True),
        mlp.computed(usual, gated=False, has_bias=True),
        Norm(kind="LayerNorm", epsilon=config["layer_norm_epsilon"], has_bias=True),
    )
    return replace(model, embedding=Embedding(learned_positions=config["n_positions"]))


GPT2 = Family(
    architecture="GPT2LMHeadModel",
    model_type="gpt2",
    config=config,
    computes=computes,
    names=Names(
        {
            Attention.kind: BlockNames("attn", "ln_1", parts={**_FUSED, OUTPUT: "c_proj"}),
            Mlp.kind: BlockNames("mlp", "ln_2", parts={UP: "c_fc", OUTPUT: "c_proj"}),
        },
        layer="transformer.h.{layer}",
        embedding="transformer.wte",
        positions="transformer.wpe",
        final_norm="transformer.ln_f",
        transposed=True,
        first_in_layer=(NORM_BEFORE,),
    ),
    folds=(attention.zero_biases, mlp.zero_biases),
)
