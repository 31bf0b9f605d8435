"""Gathers the ranks' tensors, and gives each its role by asking the op of its block."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import groupby

from unshard.containers.tensor import Tensor
from unshard.errors import Refusal
from unshard.sources.checkpoint import Inventory
from unshard.sources.megatron.stores import MULTI_TOKEN_PREDICTION, Parallelism, RankTensors
from unshard.sources.model import Block, Model
from unshard.sources.ops.base import MegatronOp, Module, Packing
from unshard.sources.roles import Arrangement, Fusion, Owner, Parameter, Role

# A rank's tensors, with `STACK.layers.N.` before a layer's keys and `.experts.N.` in an expert's.
# Those numbers still count within the rank.
Speller = Callable[[RankTensors], Iterator[tuple[str, Tensor]]]
Outside = Mapping[str, tuple[Role, Arrangement]]  # by key: the tensors that are in no layer
Layers = Mapping[tuple[str | None, int], list[tuple[Owner, dict[str, Module]]]]
_LAYER = re.compile(r"(encoder|decoder)\.layers\.(\d+)\.(.*)")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")
_WEIGHT_OR_BIAS = re.compile(r"(.+?)(weight|bias)")


def name_tensors(
    ranks: list[RankTensors],
    spell: Speller,
    sizes: Parallelism,
    model: Model,
    outside: Outside,
    packings: Mapping[str, Packing],
    experts: int = 0,
) -> Inventory:
    inventory = Inventory()
    gathered = _gather(ranks, spell, sizes, experts, inventory)
    _require_layers(gathered, model)
    layers = modules_by_layer(model, packings)
    joined = {name: count for rank in ranks for name, count in rank.joined_ranks.items()}
    for key, pieces in gathered.items():
        found: dict[Role, Parameter] = {}
        if key in outside:
            found = {outside[key][0]: Parameter(pieces, outside[key][1])}
        elif in_layer := find_module(key, layers):
            found = _parameters(*in_layer, pieces, len(pieces) * joined.get(pieces[0].name, 1))
        if not found:
            inventory.unplaced.append(pieces)
        for role, parameter in found.items():
            kept = inventory.parameters.setdefault(role, parameter)
            if kept is not parameter:
                inventory.copies += zip(kept.pieces, pieces, strict=True)
    if MULTI_TOKEN_PREDICTION in inventory.dropped.values():
        inventory.notes.append(
            "The multi-token prediction layers were left out. The logits do not depend on them."
        )
    return inventory


def modules_by_layer(model: Model, packings: Mapping[str, Packing]) -> Layers:
    layers = defaultdict(list)
    for owner, block in model.blocks():
        assert isinstance(block.op, MegatronOp)
        layers[owner.stack, _stored_layer(block)].append(
            (owner, _modules(block.op, packings[str(owner.stack)]))
        )
    return layers


@lru_cache(maxsize=16)  # most layers are alike, and one with experts has hundreds of modules
def _modules(op: MegatronOp, packing: Packing) -> dict[str, Module]:
    return op.modules(packing)


def find_module(key: str, layers: Layers) -> tuple[Owner, Module, bool] | None:
    """With whether the key is that of a bias."""
    if not (match := _LAYER.fullmatch(key)):
        return None
    split = _WEIGHT_OR_BIAS.fullmatch(match[3])
    for (stack, layer, block, _), modules in layers.get((match[1], int(match[2])), ()):
        if module := modules.get(match[3]):
            return Owner(stack, layer, block, module.expert), module, module.is_bias
        if split and (module := modules.get(split[1])):
            return Owner(stack, layer, block, module.expert), module, split[2] == "bias"
    return None


def _parameters(
    owner: Owner, module: Module, is_bias: bool, pieces: list[Tensor], shares: int
) -> dict[Role, Parameter]:
    """`shares` is the number of ranks that each fused their own rows."""
    arrangement = module.arrangement
    is_whole = len(pieces) > 1 and pieces[0].shape[:1] == (sum(module.sizes),)
    if (is_whole and module.may_be_copied) or (is_bias and arrangement is Arrangement.COLUMNS):
        arrangement = Arrangement.COPIES
    fusions = _fusions(module.sizes, module.groups or shares, len(module.parts))
    return {
        Role(owner, part, is_bias): Parameter(pieces, arrangement, fusion)
        for part, fusion in zip(module.parts, fusions, strict=True)
    }


@lru_cache(maxsize=16)
def _fusions(sizes: tuple[int, ...], groups: int, parts: int) -> list[Fusion | None]:
    return [Fusion(sizes, groups, position) if parts > 1 else None for position in range(parts)]


def _gather(
    ranks: list[RankTensors], spell: Speller, sizes: Parallelism, experts: int, inventory: Inventory
) -> dict[str, list[Tensor]]:
    """Each key's pieces, with layers and experts numbered across the whole model."""
    found: dict[str, dict[int, Tensor]] = defaultdict(dict)
    earlier_layers: Counter[str] = Counter()
    ranks = sorted(ranks, key=lambda rank: (rank.stage, rank.expert_rank, rank.tensor_rank))
    for _, stage in groupby(ranks, key=lambda rank: rank.stage):
        layers: Counter[str] = Counter()
        for rank in stage:
            inventory.dropped |= rank.skipped
            inventory.stored += rank.tensors.values()
            first_expert = rank.expert_rank * (experts // sizes.expert)
            for key, tensor in spell(rank):
                position = rank.tensor_rank
                if match := _LAYER.fullmatch(key):
                    layers[match[1]] = max(layers[match[1]], int(match[2]) + 1)
                    if _EXPERT.search(key):
                        position = sizes.expert_piece(rank)
                    key = counted_from(key, earlier_layers[match[1]], first_expert)
                kept = found[key].setdefault(position, tensor)
                if kept is not tensor:
                    inventory.copies.append((kept, tensor))
        earlier_layers += layers

    for key, pieces in found.items():
        count = (sizes.expert_tensor if ".experts." in key else None) or sizes.tensor
        if len(pieces) != count:
            name = next(iter(pieces.values())).name
            raise Refusal(f"{name} is on {len(pieces)} of the {count} tensor-parallel ranks.")
    return {key: [pieces[i] for i in sorted(pieces)] for key, pieces in found.items()}


def counted_from(key: str, first_layer: int, first_expert: int) -> str:
    """A rank counts its layers and its experts from zero."""
    if not (match := (first_layer or first_expert) and _LAYER.fullmatch(key)):
        return key
    rest = _EXPERT.sub(lambda expert: str(first_expert + int(expert[0])), match[3])
    return f"{match[1]}.layers.{first_layer + int(match[2])}.{rest}"


def _stored_layer(block: Block) -> int:
    return block.layer if block.stored_layer is None else block.stored_layer


def _require_layers(gathered: Mapping[str, object], model: Model) -> None:
    stored = {match.group(1, 2) for key in gathered if (match := _LAYER.fullmatch(key))}
    for name, stack in model.stacks.items():
        layers = _stored_layer(stack.blocks[-1]) + 1
        if (count := sum(its_stack == name for its_stack, _ in stored)) != layers:
            setting = f"{name}.num_layers" if len(model.stacks) > 1 else "num_layers"
            raise Refusal(f"{setting} is {layers}, but the weights have {count} layers.")
