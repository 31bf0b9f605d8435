"""The keys of Megatron's GPT, with and without Megatron Core layers, and their roles."""

import math
import re
from collections.abc import Iterator

from unshard.containers.tensor import Tensor, concatenate, row_major
from unshard.errors import Refusal
from unshard.sources.checkpoint import Inventory
from unshard.sources.megatron import naming
from unshard.sources.megatron.stores import Parallelism, Share
from unshard.sources.spec import DecoderSpec

ROPE_TABLE = "rope frequencies"
_WRAPPERS = re.compile(r"^(model\.|module\.|language_model\.)+")
_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": "embedding",
    "word_embeddings.weight": "embedding",  # a tied head, on the last pipeline stage
    "embedding.position_embeddings.weight": "positions",
    "output_layer.weight": "head",
    "rotary_pos_emb.inv_freq": ROPE_TABLE,
    **{
        f"{stack}.final_layernorm.{kind}": f"final_norm.{kind}"
        for stack in ("decoder", "encoder")
        for kind in ("weight", "bias")
    },
}
_IN_LAYER = {
    "input_layernorm.": "attention_norm.",
    "self_attention.linear_qkv.layer_norm_": "attention_norm.",
    "self_attention.linear_qkv.": "qkv.",
    "self_attention.query_key_value.": "qkv.",
    "self_attention.q_layernorm.": "q_norm.",
    "self_attention.k_layernorm.": "k_norm.",
    "self_attention.linear_proj.": "out.",
    "self_attention.dense.": "out.",
    "pre_mlp_layernorm.": "mlp_norm.",
    "post_attention_layernorm.": "mlp_norm.",
    "mlp.linear_fc1.layer_norm_": "mlp_norm.",
    "mlp.linear_fc1.": "fc1.",
    "mlp.dense_h_to_4h.": "fc1.",
    "mlp.dense_h_to_4h_2.": "up.",
    "mlp.linear_fc2.": "fc2.",
    "mlp.dense_4h_to_h.": "fc2.",
    "mlp.router.": "router.",
}
_LAYER = re.compile(r"(?:decoder|encoder)\.layers\.(?:(\d+)\.)?(.+)")
_PARAMETER = re.compile(r"(.+)(weight|bias)")
_EXPERT = re.compile(
    r"mlp\.experts\.(?:(?:local_)?experts\.)?(?:(\d+)\.)?linear_(fc[12])\.(weight|bias)(\d*)"
)


def name_tensors(shares: list[Share], sizes: Parallelism, spec: DecoderSpec) -> Inventory:
    def name(share: Share) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in _with_halves_joined(share.tensors):
            key = _WRAPPERS.sub("", key)
            if not (match := _LAYER.fullmatch(key)):
                role = _OUTSIDE_LAYERS.get(key, key)
                yield "embedding" if role == "head" and spec.tied else role, tensor
                continue
            layers = [(int(match[1]), tensor)] if match[1] else _unstack(tensor, spec.layers)
            for index, piece in layers:
                for role, part in _in_layer(match[2], piece, spec.experts // sizes.expert, spec):
                    yield f"layers.{index}.{role}", part

    inventory = naming.gather(shares, name, sizes, spec.experts)
    naming.require_layers(inventory, "layers.", "num_layers", spec.layers)
    stored = {
        role.split(".")[3] for role in inventory.parameters if role.startswith("layers.0.experts.")
    }
    if len(stored) != spec.experts:
        raise Refusal(
            f"The settings give {spec.experts} experts, but the weights have {len(stored)}."
        )
    return inventory


def _in_layer(
    key: str, tensor: Tensor, local_experts: int, spec: DecoderSpec
) -> Iterator[tuple[str, Tensor]]:
    if match := _EXPERT.fullmatch(key):
        number = match[1] or match[4]
        for index, piece in [(int(number), tensor)] if number else _unstack(tensor, spec.experts):
            yield f"experts.{index}.{match[2]}.{match[3]}", piece
    elif key in ("mlp.experts.weight1", "mlp.experts.weight2") and local_experts:
        # The old grouped layout is (experts, in, out) in memory, whatever shape it is saved with.
        width = math.prod(tensor.shape) // (local_experts * spec.hidden)
        shape = (local_experts, *((spec.hidden, width) if key[-1] == "1" else (width, spec.hidden)))
        chunk = tensor.chunks[0]
        if chunk.shape != tensor.shape or chunk.strides != row_major(tensor.shape):
            raise Refusal(f"{tensor.name} is not stored in one row-major piece.")
        stacked = Tensor.over(tensor.name, tensor.dtype, shape, chunk.storage, chunk.offset)
        for index, piece in enumerate(stacked.unstack(0)):
            yield f"experts.{index}.fc{key[-1]}.weight", piece.transpose()
    elif (match := _PARAMETER.fullmatch(key)) and match[1] in _IN_LAYER:
        yield _IN_LAYER[match[1]] + match[2], tensor
    else:
        yield key, tensor


def _unstack(tensor: Tensor, count: int) -> list[tuple[int, Tensor]]:
    if tensor.shape[:1] != (count,):
        raise Refusal(
            f"{tensor.name} has the shape {list(tensor.shape)}, but the settings imply a stack "
            f"of {count} (num_layers, or the number of experts)."
        )
    return list(enumerate(tensor.unstack(0)))


def _with_halves_joined(tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """`singleton_local_shards` saves the gate rows as `..._w` and the up rows as `..._v`."""
    for key, tensor in tensors.items():
        stem, half = key[:-2], key[-2:]
        gate, up = tensors.get(f"{stem}_w"), tensors.get(f"{stem}_v")
        if half not in ("_w", "_v") or not gate or not up:
            yield key, tensor
        elif (gate.shape, gate.dtype) != (up.shape, up.dtype):
            raise Refusal(f"{gate.name} and {up.name} differ in shape or dtype.")
        elif half == "_w":
            rows = len(gate.shape) - (2 if stem.endswith("weight") else 1)
            yield stem, concatenate([gate, up], rows)
