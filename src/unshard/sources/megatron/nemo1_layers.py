"""The settings of NeMo 1.x's own transformer layer, which its GPT and T5 share."""

from unshard.sources.findings import Findings
from unshard.sources.megatron.gpt_model import as_computed
from unshard.sources.model import Activation, Norm
from unshard.sources.ops.base import Packing
from unshard.sources.settings import Settings

# Each with whether it adds one to its weight.
_NORMS = {
    "layernorm": ("LayerNorm", False),
    "layernorm1p": ("LayerNorm", True),
    "rmsnorm": ("RMSNorm", False),
}
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "geglu": "gelu",
    "fast-geglu": "gelu",
    "swiglu": "silu",
    "fast-swiglu": "silu",
    "reglu": "relu",
    "fast-reglu": "relu",
    "squared-relu": "relu2",
    "approx-gelu": "quick_gelu",
}


def read_norm(settings: Settings, prefix: str) -> Norm:
    found = Findings(settings)
    kind, adds_one = settings.choice(f"{prefix}normalization", "layernorm", _NORMS)
    found.put(settings.take_origin(), kind=kind, adds_one=adds_one, has_bias=kind == "LayerNorm")
    found["epsilon"] = settings.number(f"{prefix}layernorm_epsilon", 1e-5)
    return found.build(Norm)


def read_activation(settings: Settings, found: Findings, prefix: str, can_fuse: bool) -> None:
    key = f"{prefix}activation"
    activation = settings.choice(key, "gelu", _ACTIVATIONS)
    if settings.flag(f"{prefix}openai_gelu"):
        activation = "gelu_tanh"
    elif activation == "gelu" and can_fuse:
        fusion = settings.first_held(f"{prefix}bias_activation_fusion", f"{prefix}bias_gelu_fusion")
        activation = as_computed(settings, activation, settings.flag(fusion, True))
    found["activation"] = activation
    found["gated"] = str(settings.get(key, "gelu")).lower().endswith("glu")


def read_packing(settings: Settings, prefix: str) -> Packing:
    """How the layers without Megatron Core arrange their fused rows."""
    fused_gate = str(settings.peek(f"{prefix}activation")).lower().startswith("fast-")
    if settings.number("checkpoint_version", 3) == 1:
        return Packing("head, channel, role", fused_gate)
    if settings.flag(f"{prefix}megatron_legacy"):
        return Packing("role, head, channel", fused_gate)
    return Packing("group, role, channel", fused_gate)


def refuse_other_layers(settings: Settings, prefix: str) -> None:
    settings.require_off(f"{prefix}headscale")
    settings.require_off(f"{prefix}onnx_safe")  # it replaces some activations by GELU
    why = "Its norms do not come before each block (pre-LN), as in every class that is written."
    settings.require_off(f"{prefix}transformer_block_type", "pre_ln", why=why)
    settings.require_off(f"{prefix}attention_type", "multihead")
