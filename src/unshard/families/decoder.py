"""The config, the names and the layers that the rope decoders share."""

from collections.abc import Sequence

from unshard.families.family import ACTIVATIONS, BlockNames, Config, Names, Unfit, first
from unshard.families.ops import attention, experts, mlp, rope
from unshard.sources.model import Block, Embedding, Head, Model, Norm, Op, Stack
from unshard.sources.ops.attention import Attention
from unshard.sources.ops.experts import Experts
from unshard.sources.ops.mlp import Mlp
from unshard.sources.ops.rope import Rope

NAMES = Names(
    {
        Attention.kind: BlockNames("self_attn", "input_layernorm"),
        Mlp.kind: BlockNames("mlp", "post_attention_layernorm"),
    }
)
FOLDS = (
    attention.zero_biases,
    attention.rope_by_halves,
    attention.score_scale_into_queries,
    mlp.zero_biases,
    experts.routing_factor_into_experts,
)


def config(model: Model, epsilon_key: str = "rms_norm_eps") -> Config:
    heads = first(model, Attention)
    return layers_config(
        model,
        {
            "num_attention_heads": heads.cite("heads"),
            "num_key_value_heads": heads.cite("groups"),
            "head_dim": heads.cite("head_dim"),
        },
        rope.config(first_rope(model)),
        epsilon_key,
    )


def layers_config(
    model: Model, heads: Config, positions: Config, epsilon_key: str = "rms_norm_eps"
) -> Config:
    if list(model.stacks) != ["decoder"] or not model.head:
        raise Unfit("has only a decoder")
    stack, dense = model.stacks["decoder"], first_mlp(model)
    return {
        "num_hidden_layers": stack.cite("layers"),
        "hidden_size": model.cite("hidden"),
        "intermediate_size": dense.cite("width"),
        **heads,
        "hidden_act": dense.cite("activation", ACTIVATIONS[dense.activation]),
        epsilon_key: stack.final_norm.cite("epsilon"),
        "max_position_embeddings": model.cite("context"),
        **positions,
        "tie_word_embeddings": model.head.cite("tied"),
    }


def partial_rope(model: Model) -> Config:
    return {"partial_rotary_factor": first_rope(model).cite("share")}


def biases(model: Model) -> Config:
    return {
        "attention_bias": first(model, Attention).cite("qkv_bias"),
        "mlp_bias": first_mlp(model).cite("has_bias"),
    }


def first_rope(model: Model) -> Rope:
    return next((op.rope for op in model.ops(Attention) if op.rope), rope.ANY)


def first_mlp(model: Model) -> Mlp:
    """A hybrid may have none, and its config still needs the keys."""
    mlps = [*model.ops(Mlp), *(op.expert for op in model.ops(Experts))]
    return next(iter(mlps), Mlp(width=model.hidden, activation="relu2", gated=False))


def rms_norm(config: Config) -> Norm:
    return Norm(epsilon=config["rms_norm_eps"])


def computed(
    config: Config,
    attentions: Op | Sequence[Op],
    mlps: Op | Sequence[Op],
    norm: Norm | None = None,
    norm_after: Norm | None = None,
) -> Model:
    """An op is either that of every layer, or given for each."""
    norm, layers = norm or rms_norm(config), config["num_hidden_layers"]
    if any(not isinstance(ops, Op) and len(ops) != layers for ops in (attentions, mlps)):
        raise Unfit("needs attention and an MLP in every layer")
    blocks = tuple(
        Block(
            layer=layer,
            op=ops if isinstance(ops, Op) else ops[layer],
            norm_before=norm,
            norm_after=norm_after,
        )
        for layer in range(layers)
        for ops in (attentions, mlps)
    )
    return Model(
        hidden=config["hidden_size"],
        context=config["max_position_embeddings"],
        embedding=Embedding(),
        stacks={"decoder": Stack(blocks=blocks, final_norm=norm)},
        head=Head(tied=config["tie_word_embeddings"], cap=config.get("final_logit_softcapping")),
    )
