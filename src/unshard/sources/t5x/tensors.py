"""The paths of T5X's parameters, and their roles."""

import re

from unshard.containers.tensor import Tensor
from unshard.errors import Refusal
from unshard.sources.checkpoint import Inventory
from unshard.sources.settings import Settings

_OUTSIDE_LAYERS = {
    "token_embedder.embedding": "embedding",
    "decoder.logits_dense.kernel": "head",
    **{f"{s}.{s}_norm.scale": f"{s}.final_norm" for s in ("encoder", "decoder")},
    **{f"{s}.relpos_bias.rel_embedding": f"{s}.position_bias" for s in ("encoder", "decoder")},
}
_ATTENTIONS = {"attention": "self", "self_attention": "self", "encoder_decoder_attention": "cross"}
_IN_LAYER = {
    "relpos_bias.rel_embedding": "self.position_bias",
    "relative_posemb.rel_embedding": "self.position_bias",
    "pre_attention_layer_norm.scale": "self.norm",
    "pre_self_attention_layer_norm.scale": "self.norm",
    "pre_cross_attention_layer_norm.scale": "cross.norm",
    "pre_mlp_layer_norm.scale": "mlp.norm",
    "mlp.wi.kernel": "mlp.fc1",
    "mlp.wo.kernel": "mlp.fc2",
    **{
        f"{module}.{kernel}.kernel": f"{block}.{kernel}"
        for module, block in _ATTENTIONS.items()
        for kernel in ("query", "key", "value", "out")
    },
}
_LAYER = re.compile(r"(encoder|decoder)\.(?:layers_(\d+)|\1|layers)\.(.+)")
_MOST_LAYERS = 10_000


def name_tensors(arrays: dict[str, Tensor], settings: Settings, linear_first: bool) -> Inventory:
    activated, linear = ("wi_1", "wi_0") if linear_first else ("wi_0", "wi_1")
    roles = _IN_LAYER | {f"mlp.{activated}.kernel": "mlp.fc1", f"mlp.{linear}.kernel": "mlp.up"}
    scan_axis = _scan_axis(arrays, settings)
    inventory = Inventory(stored=list(arrays.values()))
    for path, tensor in arrays.items():
        key = path.removeprefix("target.")
        match = _LAYER.fullmatch(key)
        if not match or match[3] not in roles:
            inventory.parameters[_OUTSIDE_LAYERS.get(key, key)] = [tensor]
            continue
        if match[2]:
            layers = {int(match[2]): tensor}
        elif len(tensor.shape) > scan_axis and tensor.shape[scan_axis] <= _MOST_LAYERS:
            layers = dict(enumerate(tensor.unstack(scan_axis)))
        else:
            raise Refusal(f"{path} has no layers on axis {scan_axis}: it is {list(tensor.shape)}.")
        for index, piece in layers.items():
            inventory.parameters[f"{match[1]}.layers.{index}.{roles[match[3]]}"] = [piece]
    return inventory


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
