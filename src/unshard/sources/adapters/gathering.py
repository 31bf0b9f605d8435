"""Finds an adapter's tensors on all ranks, and the linear layer that each one belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from unshard.containers.tensor import Tensor
from unshard.errors import Refusal, some
from unshard.sources.adapters import keys
from unshard.sources.checkpoint import Inventory
from unshard.sources.megatron import naming, tensor_keys
from unshard.sources.megatron.stores import Parallelism, RankTensors
from unshard.sources.model import Model
from unshard.sources.ops.base import Module, Packing
from unshard.sources.roles import HEAD, Arrangement, Factor, Owner, Part

_FOR_ALL_EXPERTS = re.compile(r"(.*\.experts\.)(linear_fc[12]\.weight(?:_[wv])?)")


@dataclass
class Stored:
    """One factor of one linear layer's adapter."""

    owner: Owner
    module: Module
    factor: Factor
    part: Part | None  # if it adapts only that one of the module's
    by_rank: dict[int, Tensor] = field(default_factory=dict)

    @property
    def pieces(self) -> list[Tensor]:
        return [self.by_rank[rank] for rank in sorted(self.by_rank)]


def gather(
    ranks: list[RankTensors], sizes: Parallelism, model: Model, packing: Packing, into: Inventory
) -> list[Stored]:
    experts = tensor_keys.count_experts(model)
    layers = naming.modules_by_layer(model, {"decoder": packing})
    # Layers without an adapter leave no key, so a stage's first layer cannot be counted from keys.
    in_a_stage = model.stacks["decoder"].layers // len({rank.stage for rank in ranks})
    found: dict[tuple[str, Factor, Part | None], Stored] = {}
    for rank in ranks:
        into.dropped |= rank.skipped
        for (factor, part), tensors in _by_factor(rank, experts // sizes.expert, into).items():
            for own, tensor in tensor_keys.spell(tensors, sizes, model):
                first = rank.stage * in_a_stage, rank.expert_rank * (experts // sizes.expert)
                key = naming.counted_from(own, *first)
                if (key, factor, part) not in found:
                    owner, module = _linear_layer(key, tensor, layers)
                    found[key, factor, part] = Stored(owner, module, factor, part)
                kept = found[key, factor, part].by_rank.setdefault(rank.tensor_rank, tensor)
                if kept is not tensor:
                    into.copies.append((kept, tensor))
    for stored in found.values():
        if len(stored.by_rank) != sizes.tensor:
            raise Refusal(
                f"{stored.pieces[0].name} is on {len(stored.by_rank)} of the {sizes.tensor} "
                "tensor-parallel ranks."
            )
    return list(found.values())


def _by_factor(
    rank: RankTensors, experts: int, into: Inventory
) -> dict[tuple[Factor, Part | None], dict[str, Tensor]]:
    """Each factor's tensors under the keys of the base, so that they can be read as its are."""
    found: dict[tuple[Factor, Part | None], dict[str, Tensor]] = defaultdict(dict)
    parsed = {name: keys.parse(name) for name in rank.tensors}
    if others := [name for name, key in parsed.items() if not key]:
        raise Refusal(
            f"Beside its LoRA or DoRA tensors, the adapter holds others: {some(others)}. Save the "
            "adapter alone, or merge it with its framework."
        )
    for name, key in parsed.items():
        if key and key.is_used:
            into.stored.append(tensor := rank.tensors[name])
            found[key.factor, key.part] |= dict.fromkeys(_adapted(key.weight, experts), tensor)
        else:
            into.dropped[name] = "an adapter that its expert never calls"
    return found


def _adapted(weight: str, experts: int) -> Iterator[str]:
    """Older releases store the one adapter of a layer's experts without an axis for them."""
    if (match := _FOR_ALL_EXPERTS.fullmatch(weight)) and ".experts.experts." not in weight:
        yield from (f"{match[1]}{number}.{match[2]}" for number in range(experts))
    else:
        yield weight


def _linear_layer(key: str, tensor: Tensor, layers: naming.Layers) -> tuple[Owner, Module]:
    if key == "output_layer.weight":
        return HEAD.owner, Module((HEAD.part,), Arrangement.ROWS)
    if not (found := naming.find_module(key, layers)):
        raise Refusal(f"{tensor.name} adapts no linear layer that the settings give the model.")
    return found[:2]
