"""The paths of T5X's parameters, and their roles."""

import re

from unshard.containers.tensor import Tensor
from unshard.errors import Refusal
from unshard.sources.checkpoint import Inventory
from unshard.sources.ops.attention import (
    KEY,
    POSITION_BIAS,
    QUERY,
    VALUE,
    Attention,
    CrossAttention,
)
from unshard.sources.ops.mlp import GATE, UP, Mlp
from unshard.sources.roles import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    NORM_BEFORE,
    OUTPUT,
    Arrangement,
    Owner,
    Parameter,
    Role,
)
from unshard.sources.settings import MOST_OF_A_KIND, Settings

_SELF, _CROSS, _MLP = Attention.kind, CrossAttention.kind, Mlp.kind
_AS_STORED, _KERNEL = Arrangement.COPIES, Arrangement.KERNEL
_OUTSIDE_LAYERS = {
    "token_embedder.embedding": (EMBEDDING, Arrangement.ROWS),
    "decoder.logits_dense.kernel": (HEAD, _KERNEL),
    **{
        f"{stack}.{path}": entry
        for stack in ("encoder", "decoder")
        for path, entry in {
            f"{stack}_norm.scale": (Role(Owner(stack), FINAL_NORM), _AS_STORED),
            "relpos_bias.rel_embedding": (Role(Owner(stack, 0, _SELF), POSITION_BIAS), _KERNEL),
        }.items()
    },
}
_ATTENTIONS = {"attention": _SELF, "self_attention": _SELF, "encoder_decoder_attention": _CROSS}
_IN_LAYER = {
    "relpos_bias.rel_embedding": (_SELF, POSITION_BIAS, _KERNEL),
    "relative_posemb.rel_embedding": (_SELF, POSITION_BIAS, _KERNEL),
    "pre_attention_layer_norm.scale": (_SELF, NORM_BEFORE, _AS_STORED),
    "pre_self_attention_layer_norm.scale": (_SELF, NORM_BEFORE, _AS_STORED),
    "pre_cross_attention_layer_norm.scale": (_CROSS, NORM_BEFORE, _AS_STORED),
    "pre_mlp_layer_norm.scale": (_MLP, NORM_BEFORE, _AS_STORED),
    "mlp.wi.kernel": (_MLP, UP, _KERNEL),
    "mlp.wo.kernel": (_MLP, OUTPUT, _KERNEL),
    **{
        f"{module}.{part}.kernel": (block, part, _KERNEL)
        for module, block in _ATTENTIONS.items()
        for part in (QUERY, KEY, VALUE)
    },
    **{
        f"{module}.out.kernel": (block, OUTPUT, Arrangement.KERNEL_FROM_HEADS)
        for module, block in _ATTENTIONS.items()
    },
}
_LAYER = re.compile(r"(encoder|decoder)\.(?:layers_(\d+)|\1|layers)\.(.+)")


def name_tensors(arrays: dict[str, Tensor], settings: Settings, linear_first: bool) -> Inventory:
    branches = ("wi_1", "wi_0") if linear_first else ("wi_0", "wi_1")
    in_layer = _IN_LAYER | {
        f"mlp.{branch}.kernel": (_MLP, part, _KERNEL)
        for branch, part in zip(branches, (GATE, UP), strict=True)
    }
    scan_axis = _scan_axis(arrays, settings)
    inventory = Inventory(stored=list(arrays.values()))
    for path, tensor in arrays.items():
        key = path.removeprefix("target.")
        match = _LAYER.fullmatch(key)
        if key in _OUTSIDE_LAYERS:
            role, arrangement = _OUTSIDE_LAYERS[key]
            inventory.parameters[role] = Parameter([tensor], arrangement)
        elif match and match[3] in in_layer:
            block, part, arrangement = in_layer[match[3]]
            layers = {int(match[2]): tensor} if match[2] else _unscanned(tensor, scan_axis)
            for index, piece in layers.items():
                role = Role(Owner(match[1], index, block), part)
                inventory.parameters[role] = Parameter([piece], arrangement)
        else:
            inventory.unplaced.append([tensor])
    return inventory


def has_shared_table(arrays: dict[str, Tensor]) -> bool:
    return any(p.removeprefix("target.") == "encoder.relpos_bias.rel_embedding" for p in arrays)


def _unscanned(tensor: Tensor, axis: int) -> dict[int, Tensor]:
    if len(tensor.shape) <= axis or tensor.shape[axis] > MOST_OF_A_KIND:
        raise Refusal(f"{tensor.name} has no layers on axis {axis}: it is {list(tensor.shape)}.")
    return dict(enumerate(tensor.unstack(axis)))


def _scan_axis(arrays: dict[str, Tensor], settings: Settings) -> int:
    norms = (t for path, t in arrays.items() if path.endswith("pre_mlp_layer_norm.scale"))
    shape = next(norms).shape if any("pre_mlp_layer_norm" in path for path in arrays) else ()
    embedding = arrays.get("target.token_embedder.embedding")
    stated = settings.peek("param_scan_axis")
    if stated in (0, 1):
        return int(stated)
    if len(shape) != 2 or not embedding:
        return 1
    if shape[0] == shape[1] and not settings.peek("network_is_complete"):
        raise Refusal(
            "There are as many layers as channels, so the shapes do not show which axis holds "
            "the layers. Pass --set param_scan_axis=1 (T5X's default) or 0."
        )
    return int(shape[0] == embedding.shape[-1])
