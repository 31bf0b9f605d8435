"""The settings of NeMo 1.x's own transformer layer, which its GPT and T5 share."""

from unshard.sources.megatron.gpt_settings import as_computed
from unshard.sources.settings import Findings, Settings
from unshard.sources.spec import Activation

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


def read_activation(settings: Settings, found: Findings, prefix: str, can_fuse: bool) -> None:
    key = f"{prefix}activation"
    activation = settings.choice(key, "gelu", _ACTIVATIONS)
    if settings.flag(f"{prefix}openai_gelu"):
        activation = "gelu_tanh"
    elif activation == "gelu" and can_fuse:
        fused = settings.flag(
            (f"{prefix}bias_activation_fusion", f"{prefix}bias_gelu_fusion"), True
        )
        activation = as_computed(activation, fused)
    found["activation"] = activation
    found["gated"] = str(settings.get(key, "gelu")).lower().endswith("glu")


def read_layout(settings: Settings, found: Findings, prefix: str) -> None:
    """How the layers without Megatron Core arrange their fused rows."""
    found["fused_gate"] = str(settings.get(f"{prefix}activation")).lower().startswith("fast-")
    if settings.number("checkpoint_version", 3) == 1:
        found["row_order"] = "head, channel, role"
    elif settings.flag(f"{prefix}megatron_legacy"):
        found["row_order"] = "role, head, channel"
    else:
        found["row_order"] = "group, role, channel"


def refuse_other_layers(settings: Settings, prefix: str) -> None:
    settings.require_off(f"{prefix}headscale")
    settings.require_off(f"{prefix}transformer_block_type", "pre_ln")
    settings.require_off(f"{prefix}attention_type", "multihead")
