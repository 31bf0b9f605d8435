"""Flaxformer's gin has no T5Config: the settings lie on a tree of components."""

import re
from typing import Any

from unshard.containers import limits
from unshard.errors import Causes
from unshard.sources import other_models
from unshard.sources.settings import show
from unshard.sources.t5x.gin import Gin, Reference

# For each component: gin key -> our setting, and Flaxformer's default where it has one.
_SETTINGS: dict[str, dict[str, tuple[str, Any]]] = {
    "EncoderDecoder": {},
    "Encoder": {"num_layers": ("num_encoder_layers", None)},
    "Decoder": {"num_layers": ("num_decoder_layers", None)},
    "EncoderLayer": {},
    "DecoderLayer": {},
    "Embed": {"num_embeddings": ("vocab_size", None), "features": ("emb_dim", None)},
    "DenseGeneral": {"features": ("vocab_size", None)},
    "MlpBlock": {
        "activations": ("mlp_activations", ["relu"]),
        "intermediate_dim": ("mlp_dim", None),
    },
    "MultiHeadDotProductAttention": {
        "num_heads": ("num_heads", None),
        "head_dim": ("head_dim", None),
        "rescale_logits": ("scale_attn_logits", False),
    },
    "RelativePositionBiases": {
        "num_heads": ("num_heads", None),
        "num_buckets": ("num_buckets", None),
        "max_distance": ("max_distance", None),
    },
    "T5LayerNorm": {
        "epsilon": ("epsilon", 1e-6),
        "center_scale_at_zero": ("center_scale_at_zero", False),
    },
}
_HARMLESS = re.compile(
    r"dtype|dropout|_init$|axis_name|^axes$|partitioning|sharding|remat|^name$|^one_hot$|^use_scale$"
    r"|^use_bias$|^precision$|^float32_logits$|^sow_|^spmd_annotations$|^scanned$|^scan_layers$"
    r"|^split_head_kernel$|^reshape_kernel$|^qkv_features$"
)


def read(gin: Gin, root: Reference, causes: Causes) -> dict[str, Any]:
    values: dict[str, Any] = {"norms_without_weight": []}
    visits = 0

    def visit(component: Reference, parent: str) -> None:
        nonlocal visits
        visits += 1
        limits.enforce("The gin file", "components", visits, limits.NESTING)
        settings = _SETTINGS.get(component.name)
        if settings is None:
            other_models.refuse_by_name([component.name])
            causes.append(f"The Flaxformer component {component.name} is not one of T5's.")
            settings = {}
        for key, (name, default) in settings.items():
            value = gin.value(component, key)
            value = default if value is None else value
            if value is not None and values.setdefault(name, value) != value:
                causes.append(f"The network has several values for {key}. T5 has one.")
        if component.name == "Decoder":
            values["logits_via_embedding"] = gin.value(component, "output_logits_factory") is None
        if component.name == "T5LayerNorm" and gin.value(component, "use_scale") is False:
            values["norms_without_weight"].append(parent)

        for key in gin.keys(component):
            if key in settings or _HARMLESS.search(key):
                continue
            value = gin.value(component, key)
            if isinstance(value, Reference):
                visit(value, component.name)
            elif value and component.name in _SETTINGS:
                causes.append(f"{component.name}.{key} is {show(value)}. T5 has no such option.")

    visit(root, "")
    if isinstance(rate := gin.macro("DROPOUT_RATE"), int | float):
        values["dropout_rate"] = rate
    return values
