"""The math of a T5X network: sizes from the arrays, the rest from the gin file or the user."""

import math
import re

from unshard.errors import Refusal
from unshard.sources.checkpoint import Inventory
from unshard.sources.settings import Findings, Settings, show
from unshard.sources.spec import Activation, T5Spec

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


def build(settings: Settings, found: Findings, inventory: Inventory) -> T5Spec:
    sizes = _sizes(inventory)
    found.put("the arrays", **sizes)
    for field, key in _SETTING_NAMES.items():
        _require_agreement(settings, key, sizes[field])
    _require_agreement(settings, "vocab_size", inventory.parameters["embedding"][0].shape[0])

    found["max_distance"] = settings.integer("max_distance", 128, assumed=True)
    found["epsilon"] = settings.number("epsilon", 1e-6, assumed=True)
    found["scaled_scores"] = settings.flag(("scale_attn_logits", "rescale_logits"), assumed=True)
    found["norm_adds_one"] = settings.flag("center_scale_at_zero")
    no_dropout = settings.get("dropout_rate", 0.1) == 0
    found["dropout"] = 0.0 if no_dropout else settings.number("dropout_rate", 0.1)
    found.put("the arrays", scaled_output=sizes["tied"])
    found.put("fixed in T5X", layout="t5x", layer_scaling=False, fused_gate=False)
    found.put("fixed in T5X", row_order="role, head, channel")
    found.put("config.gin", unit_norms=_unit_norms(settings, sizes))
    return T5Spec(**found, origins=found.origins)


def _require_agreement(settings: Settings, key: str, stored: int) -> None:
    stated = settings.peek(key)
    if stated is not None and stated != stored:
        settings.refuse(
            f"{key} is {show(stated)} in the settings, but {show(stored)} in the arrays."
        )


def _sizes(inventory: Inventory) -> dict[str, int]:
    parameters = inventory.parameters
    if not any(role.startswith("encoder.") for role in parameters):
        raise Refusal("The checkpoint has no encoder. Decoder-only T5X models do not convert.")

    def shape(*roles: str) -> tuple[int, ...]:
        for role in roles:
            if role in parameters and len(parameters[role][0].shape) > 1:
                return parameters[role][0].shape
        raise Refusal(f"The checkpoint has no matrix for {roles[0]}, so it is not a T5 network.")

    def layers(stack: str) -> int:
        matches = (re.match(rf"{stack}\.layers\.(\d+)\.", role) for role in parameters)
        return len({match[1] for match in matches if match})

    heads, buckets = shape("encoder.position_bias", "encoder.layers.0.self.position_bias")[:2]
    return {
        "hidden": shape("embedding")[1],
        "heads": heads,
        "buckets": buckets,
        "head_dim": math.prod(shape("encoder.layers.0.self.query")[1:]) // heads,
        "ffn": shape("encoder.layers.0.mlp.fc2")[0],
        "encoder_layers": layers("encoder"),
        "decoder_layers": layers("decoder"),
        "gated": "encoder.layers.0.mlp.up" in parameters,
        "tied": "head" not in parameters,
        "bias_per_layer": "encoder.position_bias" not in parameters,
    }


def _unit_norms(settings: Settings, sizes: dict[str, int]) -> frozenset[str]:
    roles = set(settings.peek("unit_norms", []))
    for stack, blocks in ("encoder", ("self", "mlp")), ("decoder", ("self", "cross", "mlp")):
        if f"{stack.title()}Layer" in roles:
            layers = range(sizes[f"{stack}_layers"])
            roles |= {f"{stack}.layers.{i}.{block}.norm" for i in layers for block in blocks}
    return frozenset(roles)
