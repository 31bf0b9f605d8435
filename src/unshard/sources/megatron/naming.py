"""Gathers the ranks' tensors by role, with layers and experts numbered across the whole model."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby

from unshard.containers.tensor import Tensor
from unshard.errors import Refusal
from unshard.sources.checkpoint import Inventory
from unshard.sources.megatron.stores import Parallelism, Share

# A share's tensors by role. Layers and experts still have their numbers within that share.
Namer = Callable[[Share], Iterator[tuple[str, Tensor]]]
_LAYER = re.compile(r"((?:\w+\.)?layers\.)(\d+)(\..*)")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")


def gather(shares: list[Share], name: Namer, sizes: Parallelism, experts: int = 0) -> Inventory:
    inventory = Inventory()
    found: dict[str, dict[int, Tensor]] = defaultdict(dict)
    earlier_layers: Counter[str] = Counter()
    shares = sorted(shares, key=lambda share: (share.stage, share.expert_rank, share.tensor_rank))
    for _, stage in groupby(shares, key=lambda share: share.stage):
        layers: Counter[str] = Counter()
        for share in stage:
            inventory.dropped |= share.skipped
            inventory.stored += share.tensors.values()
            first_expert = share.expert_rank * (experts // sizes.expert)
            for role, tensor in name(share):
                rank = share.tensor_rank
                if match := _LAYER.fullmatch(role):
                    stack, index, rest = match[1], int(match[2]), match[3]
                    layers[stack] = max(layers[stack], index + 1)
                    if expert := _EXPERT.search(rest):
                        rest = _EXPERT.sub(str(first_expert + int(expert[0])), rest)
                        rank %= sizes.expert_tensor or sizes.tensor
                    role = f"{stack}{earlier_layers[stack] + index}{rest}"
                kept = found[role].setdefault(rank, tensor)
                if kept is not tensor:
                    inventory.copies.append((kept, tensor))
        earlier_layers += layers

    for role, by_rank in found.items():
        ranks = (sizes.expert_tensor if ".experts." in role else None) or sizes.tensor
        if len(by_rank) != ranks:
            key = next(iter(by_rank.values())).name
            raise Refusal(f"{key} is on {len(by_rank)} of the {ranks} tensor-parallel ranks.")
        inventory.parameters[role] = [by_rank[rank] for rank in sorted(by_rank)]
    return inventory


def require_layers(inventory: Inventory, prefix: str, setting: str, layers: int) -> None:
    matches = (_LAYER.fullmatch(role) for role in inventory.parameters)
    stored = len({match[2] for match in matches if match and match[1] == prefix})
    if stored != layers:
        raise Refusal(f"{setting} is {layers}, but the weights have {stored} layers.")
