"""Gives an adapter's tensors their roles, and each adapted weight its low-rank math."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from unshard.containers.tensor import concatenate
from unshard.errors import Refusal
from unshard.sources.adapters import gathering, rank_order
from unshard.sources.adapters.adapter import Adapter, LowRank
from unshard.sources.adapters.gathering import Stored
from unshard.sources.adapters.scheme import INTERLEAVES, Scheme
from unshard.sources.checkpoint import Inventory
from unshard.sources.megatron.stores import Parallelism, RankTensors
from unshard.sources.model import Model
from unshard.sources.ops.attention import KEY, QUERY, VALUE, Attention
from unshard.sources.ops.base import Packing
from unshard.sources.ops.mlp import GATE, UP
from unshard.sources.roles import OUTPUT, Arrangement, Factor, Fusion, Owner, Parameter, Role

_CORE = Packing()


@dataclass(frozen=True)
class Run:
    scheme: Scheme
    trained: Parallelism
    stored: Parallelism  # the same for rank files. A distributed save holds whole tensors.

    def ranks_of(self, owner: Owner) -> int:
        is_routed = isinstance(owner.expert, int)
        return (is_routed and self.trained.expert_tensor) or self.trained.tensor


def name_tensors(
    ranks: list[RankTensors], run: Run, model: Model, packing: Packing = _CORE
) -> Inventory:
    if model.kind != "decoder":
        raise Refusal("This adapter is an encoder-decoder's. Merge it with its framework first.")
    inventory = Inventory()
    found = gathering.gather(ranks, run.stored, model, packing, inventory)
    for stored in found:
        _require_usable(stored, run)
    joined, found = _with_qkv_as_it_ran(found, run)
    for stored in found:
        inventory.parameters |= _parameters(stored, run)
    low_ranks = _low_ranks(inventory.parameters, run.scheme, joined)
    if not low_ranks:
        raise Refusal("The settings are those of an adapter, but the save holds no tensor of one.")
    kind = "DoRA" if any(own.has_magnitude for own in low_ranks.values()) else "LoRA"
    ranks_in_use = Counter(own.rank for role, own in low_ranks.items() if role not in joined)
    rank = max(ranks_in_use or Counter(joined.values()))
    inventory.adapter = Adapter(f"{kind} of rank {rank}", low_ranks, run.scheme.trained_on)
    return inventory


def _require_usable(stored: Stored, run: Run) -> None:
    first, module = stored.pieces[0], stored.module
    if len(first.shape) != (1 if stored.factor == "magnitude" else 2) or not all(first.shape):
        raise Refusal(f"{first.name} has the shape {list(first.shape)}, which no adapter has.")
    if stored.part and module.parts not in ((QUERY, KEY, VALUE), (GATE, UP)):
        raise Refusal(f"{first.name} adapts one part of a layer that has other parts than usual.")
    is_split_by_inputs = module.arrangement is Arrangement.COLUMNS
    if stored.factor == "magnitude" and is_split_by_inputs and run.ranks_of(stored.owner) > 1:
        raise Refusal(
            f"{first.name} is DoRA's, on a layer whose inputs were split over "
            f"{run.ranks_of(stored.owner)} tensor-parallel ranks. Each rank then took the norms of "
            "its own columns, and no weight matrix computes that. Train without tensor "
            "parallelism, or with DoRA on linear_qkv and linear_fc1 alone."
        )


def _with_qkv_as_it_ran(found: list[Stored], run: Run) -> tuple[dict[Role, int], list[Stored]]:
    """NeMo 2 adds a rank's q, k and v results, one after the other, to rows that alternate by
    group. That is one adapter of three times the rank. Returns the rank that its scale goes by."""
    apart: dict[tuple[Owner, Factor], dict[str, Stored]] = defaultdict(dict)
    kept, joined = [], dict[Role, int]()
    for stored in found:
        is_qkv = stored.part in (QUERY, KEY, VALUE)
        if is_qkv and not run.scheme.interleaves and stored.module.groups != run.trained.tensor:
            apart[stored.owner, stored.factor][str(stored.part)] = stored
        else:
            kept.append(stored)
    if apart and run.scheme.interleaves is None:
        raise Refusal(
            "Megatron-Bridge changed what CanonicalLoRA computes in 0.3, and this save does not "
            f"show its release. Pass --set {INTERLEAVES}=true from 0.3 on, or false before that."
        )
    for (owner, factor), own in apart.items():
        first = next(iter(own.values()))
        if len(own) < 3:
            raise Refusal(f"{first.pieces[0].name} lacks the adapters of the rest of q, k and v.")
        tensors = [own[part].pieces[0] for part in (QUERY, KEY, VALUE)]
        if factor == "A":
            joined |= {Role(owner, part): tensors[0].shape[0] for part in (QUERY, KEY, VALUE)}
        else:
            tensors = rank_order.side_by_side(tensors, run.trained.tensor)
        whole = concatenate(tensors, 0)
        whole.name = first.pieces[0].name
        kept.append(replace(first, part=None, by_rank={0: whole}))
    return joined, kept


def _parameters(stored: Stored, run: Run) -> dict[Role, Parameter]:
    module, pieces = stored.module, stored.pieces
    parts = (stored.part,) if stored.part else module.parts
    roles = [Role(stored.owner, part, factor=stored.factor) for part in parts]
    if stored.factor == "A":
        is_by_inputs = module.arrangement is Arrangement.COLUMNS
        arrangement = Arrangement.COLUMNS if is_by_inputs else Arrangement.ROWS
        return dict.fromkeys(roles, Parameter(pieces, arrangement))
    goes_by_rank = UP in module.parts or (len(parts) > 1 and module.groups is None)
    if goes_by_rank and run.stored.tensor == 1:
        pieces = rank_order.by_rank(pieces[0], run.ranks_of(stored.owner))
    groups = module.groups or len(pieces)
    return {
        role: Parameter(
            pieces, Arrangement.ROWS, Fusion(module.sizes, groups, at) if len(roles) > 1 else None
        )
        for at, role in enumerate(roles)
    }


def _low_ranks(
    parameters: dict[Role, Parameter], scheme: Scheme, ranks_for_scale: dict[Role, int]
) -> dict[Role, LowRank]:
    found = {}
    for role, parameter in parameters.items():
        weight = role._replace(factor=None)
        if missing := [f for f in ("A", "B") if weight.of(f) not in parameters]:
            raise Refusal(f"{parameter.pieces[0].name} lacks its other factor, {missing[0]}.")
        if role.factor == "B":
            rank, has_magnitude = parameter.pieces[0].shape[1], weight.of("magnitude") in parameters
            # Only the fused q, k and v layer adds its bias itself. The others hand theirs on.
            adds_bias = role.owner.block == Attention.kind and role.part != OUTPUT
            scale = scheme.scale(ranks_for_scale.get(weight, rank))
            found[weight] = LowRank(rank, scale, has_magnitude, has_magnitude and adds_bias)
    return found
