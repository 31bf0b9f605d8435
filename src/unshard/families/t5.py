"""T5 has one table of position biases for each stack; UMT5 has one for each layer.

mT5 and ByT5 are written as T5, whose math they share. Transformers 5 never scales MT5's output.
"""

from dataclasses import replace
from functools import partial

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
from unshard.sources.ops.attention import (
    KEY,
    POSITION_BIAS,
    QUERY,
    VALUE,
    Attention,
    CrossAttention,
    PositionBias,
)
from unshard.sources.ops.mlp import GATE, UP, Mlp
from unshard.sources.roles import OUTPUT

_HEADS = {QUERY: "q", KEY: "k", VALUE: "v", OUTPUT: "o"}
_MLP = {GATE: "wi_0", UP: "wi_1", OUTPUT: "wo", mlp.UNGATED_UP: "wi"}


def config(model: Model) -> Config:
    heads, dense = first(model, Attention), first(model, Mlp)
    if "encoder" not in model.stacks or not (heads.position_bias and model.head):
        raise Unfit("needs an encoder with relative positions")
    encoder, decoder = model.stacks["encoder"], model.stacks["decoder"]
    activation = ACTIVATIONS[dense.activation]
    # In feed_forward_proj, "gated-gelu" means the tanh form.
    gated_name = {"gelu_new": "gelu", "gelu": "gelu_python"}.get(activation, activation)
    return {
        "num_layers": encoder.cite("layers"),
        "num_decoder_layers": decoder.cite("layers"),
        # generate() sizes its cache by this key, and without it by the encoder's depth.
        **({"decoder_layers": decoder.cite("layers")} if encoder.layers != decoder.layers else {}),
        "d_model": model.cite("hidden"),
        "d_ff": dense.cite("width"),
        "num_heads": heads.cite("heads"),
        "d_kv": heads.cite("head_dim"),
        "feed_forward_proj": dense.cite(
            "activation", f"gated-{gated_name}" if dense.gated else activation
        ),
        "dense_act_fn": dense.cite("activation", activation),
        "is_gated_act": dense.cite("gated"),
        "layer_norm_epsilon": encoder.final_norm.cite("epsilon"),
        "relative_attention_num_buckets": heads.position_bias.cite("buckets"),
        "relative_attention_max_distance": heads.position_bias.cite("max_distance"),
        "dropout_rate": model.cite("dropout"),
        "tie_word_embeddings": model.head.cite("tied"),
        "is_encoder_decoder": True,
        "use_cache": True,
    }


def computes(config: Config, shared_table: bool) -> Model:
    norm, heads = Norm(epsilon=config["layer_norm_epsilon"]), config["num_heads"]
    cross = CrossAttention(heads=heads, groups=heads, head_dim=config["d_kv"], score_scale=1.0)
    bias = PositionBias(
        buckets=config["relative_attention_num_buckets"],
        max_distance=config["relative_attention_max_distance"],
        shared=shared_table,
    )
    own = replace(Attention(**vars(cross)), position_bias=bias)
    activation = activation_named(config["dense_act_fn"])
    dense = Mlp(width=config["d_ff"], activation=activation, gated=config["is_gated_act"])

    def stack(layers: int, *ops: Op) -> Stack:
        blocks = (Block(layer=i, op=op, norm_before=norm) for i in range(layers) for op in ops)
        return Stack(blocks=tuple(blocks), final_norm=norm)

    tied = config["tie_word_embeddings"]
    return Model(
        hidden=config["d_model"],
        embedding=Embedding(),
        stacks={
            "encoder": stack(config["num_layers"], own, dense),
            "decoder": stack(config["num_decoder_layers"], own, cross, dense),
        },
        head=Head(tied=tied, scale=config["d_model"] ** -0.5 if tied else 1.0),
    )


T5 = Family(
    architecture="T5ForConditionalGeneration",
    encoder_architecture="T5EncoderModel",
    model_type="t5",
    config=config,
    computes=partial(computes, shared_table=True),
    names=Names(
        {
            Attention.kind: BlockNames("SelfAttention", "layer_norm", parts=_HEADS),
            CrossAttention.kind: BlockNames("EncDecAttention", "layer_norm", parts=_HEADS),
            Mlp.kind: BlockNames("DenseReluDense", "layer_norm", parts=_MLP),
        },
        layer="{stack}.block.{layer}.layer.{position}",
        embedding="shared",
        final_norm="{stack}.final_layer_norm",
        first_in_layer=(POSITION_BIAS,),
    ),
    folds=(attention.score_scale_into_queries,),
)
UMT5 = replace(
    T5,
    architecture="UMT5ForConditionalGeneration",
    encoder_architecture="UMT5EncoderModel",
    model_type="umt5",
    computes=partial(computes, shared_table=False),
    folds=(*T5.folds, attention.position_table_for_each_layer),
)
