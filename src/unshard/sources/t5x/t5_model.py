"""The math of a T5X network: sizes from the arrays, the rest from the gin file or the user."""

import math
from dataclasses import replace

from unshard.errors import Refusal
from unshard.sources.checkpoint import Inventory
from unshard.sources.findings import Findings
from unshard.sources.model import Activation, Block, Embedding, Head, Model, Norm, Op, Stack
from unshard.sources.ops.attention import (
    POSITION_BIAS,
    QUERY,
    Attention,
    CrossAttention,
    PositionBias,
)
from unshard.sources.ops.mlp import GATE, Mlp
from unshard.sources.roles import EMBEDDING, HEAD, OUTPUT, Owner, Role
from unshard.sources.settings import Settings, show

_ARRAYS = "the arrays"
# Flax's gelu is the tanh form.
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_SETTING_NAMES = {
    "hidden": "emb_dim",
    "heads": "num_heads",
    "head_dim": "head_dim",
    "ffn": "mlp_dim",
    "buckets": "num_buckets",
    "encoder_layers": "num_encoder_layers",
    "decoder_layers": "num_decoder_layers",
    "tied": "logits_via_embedding",
}


def read_activation(settings: Settings, found: Findings, gated: bool) -> bool:
    """Returns whether the linear branch comes first."""
    usual = '["gelu","linear"]' if gated else '["relu"]'
    complete = settings.peek("network_is_complete") and not gated
    names = settings.get("mlp_activations", ["relu"] if complete else None)
    names = [names] if isinstance(names, str) else names
    found["activation"] = "relu"
    if names is None:
        settings.refuse(
            "The arrays do not show the activation, and no config.gin gives it. Pass "
            f"--set 'mlp_activations={usual}' if that is what was trained; it is the usual one."
        )
        return False
    active = [n for n in names if n != "linear"] if isinstance(names, list) else []
    if len(active) != 1 or len(names) > 2 or str(active[0]) not in _ACTIVATIONS:
        settings.refuse(
            f"mlp_activations is {show(names)}. Transformers has one activated branch "
            f"({', '.join(_ACTIVATIONS)}) and at most one linear branch."
        )
        return False
    if (len(names) == 2) != gated:
        branches = "two input kernels" if gated else "one input kernel"
        settings.refuse(f"mlp_activations is {show(names)}, but each MLP has {branches}.")
    found.update(activation=_ACTIVATIONS[active[0]])
    return bool(names[0] == "linear")


def build(settings: Settings, mlp: Findings, inventory: Inventory, shared_table: bool) -> Model:
    """`mlp` holds the activation."""
    sizes = _sizes(inventory)
    for field, key in _SETTING_NAMES.items():
        _require_agreement(settings, key, sizes[field])
    _require_agreement(settings, "vocab_size", inventory.parameters[EMBEDDING].pieces[0].shape[0])
    mlp.put(_ARRAYS, width=sizes["ffn"], gated=sizes["gated"])
    bias = Findings(settings)
    bias.put(_ARRAYS, buckets=sizes["buckets"], shared=shared_table)
    bias["max_distance"] = settings.integer("max_distance", 128, assumed=True)
    heads = Findings(settings)
    heads.put(_ARRAYS, heads=sizes["heads"], groups=sizes["heads"], head_dim=sizes["head_dim"])
    is_scaled = settings.flag(("scale_attn_logits", "rescale_logits"), assumed=True)
    heads["score_scale"] = sizes["head_dim"] ** -0.5 if is_scaled else 1.0
    attention = replace(heads.build(Attention), position_bias=bias.build(PositionBias))
    ops: dict[str, list[Op]] = {
        "encoder": [attention, mlp.build(Mlp)],
        "decoder": [attention, heads.build(CrossAttention), mlp.build(Mlp)],
    }

    found, head = Findings(settings), Findings(settings)
    no_dropout = settings.get("dropout_rate", 0.1) == 0
    found["dropout"] = 0.0 if no_dropout else settings.number("dropout_rate", 0.1)
    head.put(_ARRAYS, tied=sizes["tied"], scale=sizes["hidden"] ** -0.5 if sizes["tied"] else 1.0)
    stacks = {name: _stack(settings, name, sizes[f"{name}_layers"], ops[name]) for name in ops}
    found.put(_ARRAYS, hidden=sizes["hidden"], embedding=Embedding(), head=head.build(Head))
    found.put(_ARRAYS, stacks=stacks)
    return found.build(Model)


def _stack(settings: Settings, name: str, layers: int, ops: list[Op]) -> Stack:
    def norm(component: str) -> Norm:
        found = Findings(settings)
        found["epsilon"] = settings.number("epsilon", 1e-6, assumed=True)
        found["has_weight"] = component not in settings.peek("norms_without_weight", [])
        found["adds_one"] = settings.flag("center_scale_at_zero") and found["has_weight"]
        return found.build(Norm)

    if not layers:
        raise Refusal(f"The checkpoint has no {name} layers, so it is not a T5 network.")
    inner = norm(f"{name.title()}Layer")
    blocks = tuple(Block(layer=i, op=op, norm_before=inner) for i in range(layers) for op in ops)
    return Stack(blocks=blocks, final_norm=norm(name.title()), origins={"layers": _ARRAYS})


def _require_agreement(settings: Settings, key: str, stored: int) -> None:
    stated = settings.peek(key)
    if stated is not None and stated != stored:
        settings.refuse(
            f"{key} is {show(stated)} in the settings, but {show(stored)} in the arrays."
        )


def _sizes(inventory: Inventory) -> dict[str, int]:
    parameters = inventory.parameters
    if not any(role.owner.stack == "encoder" for role in parameters):
        raise Refusal("The checkpoint has no encoder. Decoder-only T5X models do not convert.")

    def shape(role: Role) -> tuple[int, ...]:
        if role in parameters and len(parameters[role].pieces[0].shape) > 1:
            return parameters[role].pieces[0].shape
        raise Refusal(f"The checkpoint has no matrix for {role}, so it is not a T5 network.")

    def layers(stack: str) -> int:
        return len({role.owner.layer for role in parameters if role.owner.stack == stack} - {None})

    attention, mlp = (Owner("encoder", 0, op.kind) for op in (Attention, Mlp))
    heads, buckets = shape(Role(attention, POSITION_BIAS))[:2]
    return {
        "hidden": shape(EMBEDDING)[1],
        "heads": heads,
        "buckets": buckets,
        "head_dim": math.prod(shape(Role(attention, QUERY))[1:]) // heads,
        "ffn": shape(Role(mlp, OUTPUT))[0],
        "encoder_layers": layers("encoder"),
        "decoder_layers": layers("decoder"),
        "gated": Role(mlp, GATE) in parameters,
        "tied": HEAD not in parameters,
    }
