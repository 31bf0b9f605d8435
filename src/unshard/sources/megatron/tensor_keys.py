"""The keys of Megatron's GPT and of Megatron Core's T5, however they stack layers and experts."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import product

from unshard.containers.tensor import Tensor, concatenate, row_major
from unshard.errors import Refusal
from unshard.sources.adapters import keys
from unshard.sources.checkpoint import Inventory
from unshard.sources.megatron import naming
from unshard.sources.megatron.stores import Parallelism, RankTensors
from unshard.sources.model import Model
from unshard.sources.ops.attention import POSITION_BIAS, Attention
from unshard.sources.ops.base import Packing
from unshard.sources.ops.experts import Experts
from unshard.sources.roles import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    HEAD_BIAS,
    POSITIONS,
    Arrangement,
    Owner,
    Role,
)

_WRAPPERS = re.compile(r"^(model\.|module\.|language_model\.|enc_dec_model\.)+")
_LAYER = re.compile(r"(decoder|encoder)\.layers\.(?:(\d+)\.)?(.+)")
_EXPERT = re.compile(
    r"mlp\.experts\.(?:(?:local_)?experts\.)?(?:(\d+)\.)?(linear_fc[12]\.(?:weight|bias))(\d*)"
)
_ATTENTION_OF_A_KIND = re.compile(r"self_attention_(sliding|global)")
_CORE = Packing()


def name_tensors(
    ranks: list[RankTensors], sizes: Parallelism, model: Model, packing: Packing = _CORE
) -> Inventory:
    if keys.shows_adapter(key for rank in ranks for key in rank.tensors):
        raise Refusal(
            "The save holds an adapter's tensors, but its settings give no adapter, and so no "
            "alpha. Convert the adapter's own save with --base, or merge it with its framework."
        )
    experts = count_experts(model)
    outside, packings = _outside_layers(model), dict.fromkeys(model.stacks, packing)
    inventory = naming.name_tensors(
        ranks,
        lambda rank: spell(rank.tensors, sizes, model),
        sizes,
        model,
        outside,
        packings,
        experts,
    )
    stored = {role.owner.expert for role in inventory.parameters}
    if (count := sum(isinstance(expert, int) for expert in stored)) != experts:
        raise Refusal(f"The settings give {experts} experts, but the weights have {count}.")
    return inventory


def count_experts(model: Model) -> int:
    return max((op.count for op in model.ops(Experts)), default=0)


def spell(
    tensors: dict[str, Tensor], sizes: Parallelism, model: Model
) -> Iterator[tuple[str, Tensor]]:
    """One rank's tensors, as a `naming.Speller` gives them."""
    experts = count_experts(model)
    for key, tensor in _with_halves_joined(tensors):
        key = _WRAPPERS.sub("", key)
        if not (match := _LAYER.fullmatch(key)):
            yield key, tensor
            continue
        stack = _stack_named(match[1], model)
        rest, layers = _stacked_layers(match[3], stack, model)
        for index, piece in [(int(match[2]), tensor)] if match[2] else _unstack(tensor, layers):
            for name, part in _by_expert(rest, piece, experts, sizes.expert, model.hidden):
                yield f"{stack}.layers.{index}.{name}", part


def _stack_named(name: str, model: Model) -> str:
    """Without Megatron Core, a GPT calls its layers the encoder."""
    return name if name in model.stacks else "decoder"


def _outside_layers(model: Model) -> naming.Outside:
    rows, copies = Arrangement.ROWS, Arrangement.COPIES
    outside = {
        "embedding.word_embeddings.weight": (EMBEDDING, rows),
        "word_embeddings.weight": (EMBEDDING, rows),  # a tied head, on the last pipeline stage
        "embedding.position_embeddings.weight": (POSITIONS, copies),
        "position_embeddings.weight": (POSITIONS, copies),  # T5 saves it and its head twice
    }
    for head in ("output_layer", "lm_head.output_layer"):
        outside[f"{head}.weight"] = (EMBEDDING if model.head and model.head.tied else HEAD, rows)
        outside[f"{head}.bias"] = (HEAD_BIAS, rows)
    for name in ("encoder", "decoder"):
        owner = Owner(_stack_named(name, model))
        table = Role(Owner(name, 0, Attention.kind), POSITION_BIAS)
        outside[f"{name}_relative_pos_emb.relative_attention_bias.weight"] = (table, copies)
        for norm, end in product(("final_layernorm", "final_norm"), ("weight", "bias")):
            outside[f"{name}.{norm}.{end}"] = (Role(owner, FINAL_NORM, end == "bias"), copies)
    return outside


def _stacked_layers(key: str, stack: str, model: Model) -> tuple[str, Sequence[int]]:
    """Its usual key, and the layers that have it. Gemma 4 stacks each kind of attention apart."""
    if not (match := _ATTENTION_OF_A_KIND.match(key)):
        return key, range(model.stacks[stack].layers)
    has_window = [bool(op.window) for op in model.ops(Attention)]
    layers = [layer for layer, has in enumerate(has_window) if has == (match[1] == "sliding")]
    return f"self_attention{key[match.end() :]}", layers


def _by_expert(
    key: str, tensor: Tensor, experts: int, expert_ranks: int, hidden: int
) -> Iterator[tuple[str, Tensor]]:
    local = experts // expert_ranks
    if match := _EXPERT.fullmatch(key):
        number = match[1] or match[3]
        for index, piece in [(int(number), tensor)] if number else _unstack(tensor, range(experts)):
            yield f"mlp.experts.{index}.{match[2]}", piece
    elif key in ("mlp.experts.weight1", "mlp.experts.weight2") and local:
        # The old grouped layout is (experts, in, out) in memory, whatever shape it is saved with.
        width = math.prod(tensor.shape) // (local * hidden)
        shape = (local, *((hidden, width) if key[-1] == "1" else (width, hidden)))
        chunk = tensor.chunks[0]
        if chunk.shape != tensor.shape or chunk.strides != row_major(tensor.shape):
            raise Refusal(f"{tensor.name} is not stored in one row-major piece.")
        stacked = Tensor.over(tensor.name, tensor.dtype, shape, chunk.storage, chunk.offset)
        for index, piece in enumerate(stacked.unstack(0)):
            yield f"mlp.experts.{index}.linear_fc{key[-1]}.weight", piece.transpose()
    else:
        yield key, tensor


def _unstack(tensor: Tensor, numbers: Sequence[int]) -> list[tuple[int, Tensor]]:
    if tensor.shape[:1] != (count := len(numbers),):
        raise Refusal(
            f"{tensor.name} has the shape {list(tensor.shape)}, but the settings imply a stack "
            f"of {count} (num_layers, or the number of experts)."
        )
    return list(zip(numbers, tensor.unstack(0), strict=True))


def _with_halves_joined(tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """FSDP and `singleton_local_shards` save gate rows as `..._w` and up rows as `..._v`."""
    for key, tensor in tensors.items():
        stem, half = key[:-2], key[-2:]
        gate, up = tensors.get(f"{stem}_w"), tensors.get(f"{stem}_v")
        if half not in ("_w", "_v") or not gate or not up:
            yield key, tensor
        elif (gate.shape, gate.dtype) != (up.shape, up.dtype):
            raise Refusal(f"{gate.name} and {up.name} differ in shape or dtype.")
        elif half == "_w":
            rows = len(gate.shape) - (2 if re.search(r"weight\d*$", stem) else 1)
            yield stem, concatenate([gate, up], rows)
