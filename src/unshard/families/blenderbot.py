"""Blenderbot: an encoder-decoder with LayerNorm, biases, learned positions and an ungated MLP.

Pegasus computes the same, but takes its table of positions for a fixed one, and loses it on saving.
"""

from unshard.families import norms
from unshard.families.family import (
    ACTIVATIONS,
    BlockNames,
    Config,
    Family,
    Names,
    Unfit,
    activation_named,
    first,
)
from unshard.families.ops import attention, mlp
from unshard.sources.model import Block, Embedding, Head, Model, Norm, Op, Stack
from unshard.sources.ops.attention import Attention, CrossAttention
from unshard.sources.ops.mlp import UP, Mlp
from unshard.sources.roles import OUTPUT

_NORM = Norm(kind="LayerNorm", epsilon=1e-5, has_bias=True)


def config(model: Model) -> Config:
    if "encoder" not in model.stacks or not model.head:
        raise Unfit("needs an encoder")
    values: Config = {"d_model": model.cite("hidden")}
    for name, stack in model.stacks.items():
        own = model.but(stacks={name: stack})
        heads, dense = first(own, Attention), first(own, Mlp)
        values |= {
            f"{name}_layers": stack.cite("layers"),
            f"{name}_attention_heads": heads.cite("heads", _heads_that_fill(model.hidden, heads)),
            f"{name}_ffn_dim": dense.cite("width"),
        }
    return values | {
        "activation_function": dense.cite("activation", ACTIVATIONS[dense.activation]),
        "max_position_embeddings": model.embedding.cite("learned_positions"),
        "scale_embedding": False,
        "dropout": model.cite("dropout"),
        "tie_word_embeddings": model.head.cite("tied"),
        "is_encoder_decoder": True,
        # The class's defaults for these two are the chat model's, and change the scores.
        "encoder_no_repeat_ngram_size": 0,
        "forced_eos_token_id": None,
    }


def _heads_that_fill(hidden: int, op: Attention) -> int:
    """Its heads always share out the hidden size. Zeros make up what the source's leave over."""
    counts = range(op.heads, hidden // op.head_dim + 1)
    return next((count for count in counts if hidden % count == 0), op.heads)


def computes(config: Config) -> Model:
    activation = activation_named(config["activation_function"])

    def stack(name: str, *attentions: type[Attention]) -> Stack:
        heads = config[f"{name}_attention_heads"]
        head_dim, rest = divmod(config["d_model"], heads)
        if rest:
            raise Unfit("needs a hidden size that the heads divide")
        sizes = {"heads": heads, "groups": heads, "head_dim": head_dim}
        ops: list[Op] = [
            kind(**sizes, score_scale=head_dim**-0.5, qkv_bias=True, output_bias=True)
            for kind in attentions
        ]
        width = config[f"{name}_ffn_dim"]
        ops.append(Mlp(width=width, activation=activation, gated=False, has_bias=True))
        layers = range(config[f"{name}_layers"])
        blocks = tuple(Block(layer=i, op=op, norm_before=_NORM) for i in layers for op in ops)
        return Stack(blocks=blocks, final_norm=_NORM)

    return Model(
        hidden=config["d_model"],
        embedding=Embedding(learned_positions=config["max_position_embeddings"]),
        stacks={
            "encoder": stack("encoder", Attention),
            "decoder": stack("decoder", Attention, CrossAttention),
        },
        head=Head(tied=config["tie_word_embeddings"], has_bias=True),
    )


_OUT = {OUTPUT: "out_proj"}
BLENDERBOT = Family(
    architecture="BlenderbotForConditionalGeneration",
    model_type="blenderbot",
    config=config,
    computes=computes,
    names=Names(
        {
            Attention.kind: BlockNames("self_attn", "self_attn_layer_norm", parts=_OUT),
            CrossAttention.kind: BlockNames("encoder_attn", "encoder_attn_layer_norm", parts=_OUT),
            Mlp.kind: BlockNames("", "final_layer_norm", parts={UP: "fc1", OUTPUT: "fc2"}),
        },
        layer="model.{stack}.layers.{layer}",
        embedding="model.shared",
        untied_embedding="model.{stack}.embed_tokens",
        positions="model.{stack}.embed_positions",
        final_norm="model.{stack}.layer_norm",
        head_bias="final_logits_bias",
    ),
    folds=(
        attention.zero_biases,
        attention.zero_heads,
        attention.score_scale_into_queries,
        mlp.zero_biases,
    ),
    fold_of_the_stream=norms.stream_epsilon,
)
