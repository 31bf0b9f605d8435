"""An adapter as PEFT stores it: the rules for its tensors, and adapter_config.json."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from unshard.errors import Refusal
from unshard.families.peft_factors import Factors, Module
from unshard.families.scope import Weight
from unshard.families.tensors import Tensors
from unshard.sources.checkpoint import Inventory
from unshard.sources.ops.experts import ROUTER
from unshard.sources.roles import OUTPUT
from unshard.weights.merge import Unrounded
from unshard.weights.rules import Rule

_PREFIX = "base_model.model."
_MERGE = "Leave out --adapter to merge it."


@dataclass(frozen=True)
class _Adapted:
    name: str  # of a module or of a parameter, as it is once the model has been loaded
    key: str  # before `lora_A` in the file
    factors: Module
    is_parameter: bool


def lay_out(tensors: Tensors, inventory: Inventory) -> tuple[list[Rule], dict[str, Any]]:
    low_ranks, factors = inventory.adapter.low_ranks.values(), Factors(tensors, inventory)
    is_dora = any(low_rank.has_magnitude for low_rank in low_ranks)
    adapted, rules = list(_adapted(tensors, factors)), []
    for name, key, module, is_parameter in (vars(own).values() for own in adapted):
        if is_dora and (is_parameter or not module.magnitude):
            raise Refusal(f"PEFT cannot run DoRA on {name}. {_MERGE}")
        if name.endswith(tensors.names.in_peft.refused):
            raise Refusal(f"PEFT does not take an adapter on {name} in this class. {_MERGE}")
        rules.append(Rule(f"{_PREFIX}{key}.lora_A.weight", module.a))
        rules.append(Rule(f"{_PREFIX}{key}.lora_B.weight", module.b, shape=module.shape_of_b))
        if module.magnitude:
            rules.append(Rule(f"{_PREFIX}{key}.lora_magnitude_vector", module.magnitude))
    biases = list(_rescaled_biases(tensors, inventory))
    rank = Counter(own.factors.rank for own in adapted).most_common(1)[0][0]
    other_ranks = {re.escape(a.name): a.factors.rank for a in adapted if a.factors.rank != rank}

    def alpha(rank: int) -> float:
        exact = rank * factors.scale
        return round(exact) if abs(exact - round(exact)) < 1e-12 * exact else exact

    return rules + biases, {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": None,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha(rank),
        "lora_dropout": 0.0,
        "use_dora": is_dora,
        "bias": "lora_only" if biases else "none",
        "fan_in_fan_out": tensors.names.transposed,
        "rank_pattern": other_ranks,
        "alpha_pattern": {name: alpha(own) for name, own in other_ranks.items()},
        "target_modules": [own.name for own in adapted if not own.is_parameter],
        "target_parameters": [own.name for own in adapted if own.is_parameter] or None,
    }


def _adapted(tensors: Tensors, factors: Factors) -> Iterator[_Adapted]:
    in_peft = tensors.names.in_peft
    stacks: dict[str, dict[bool, list[Weight]]] = defaultdict(lambda: defaultdict(list))
    for target, weights in tensors.by_target():
        name, role = in_peft.once_loaded(target), weights[0].role
        if role.is_bias:
            continue
        if isinstance(role.owner.expert, int):
            stacks[f"{name.partition('.experts.')[0]}.experts"][role.part == OUTPUT] += weights
        elif module := factors.of_a_matrix(weights):
            path, is_router = name.removesuffix(".weight"), role.part == ROUTER
            yield _Adapted(name if is_router else path, path, module, is_router)
    for path, weights_by_end in stacks.items():
        first, last = (factors.of_experts(weights_by_end[is_last]) for is_last in (False, True))
        if first:
            is_gated = len({weight.role.part for weight in weights_by_end[False]}) > 1
            name = f"{path}.{'gate_up_proj' if is_gated else 'up_proj'}"
            # PEFT wraps the experts once for each parameter, the first one innermost.
            yield _Adapted(name, f"{path}.base_layer" if last else path, first, True)
        if last:
            yield _Adapted(f"{path}.down_proj", path, last, True)


def _rescaled_biases(tensors: Tensors, inventory: Inventory) -> Iterator[Rule]:
    """PEFT leaves a bias out of DoRA's rescaling, so it gets one that has been rescaled."""
    for rule in tensors.rules():
        role = next(iter(rule.expression.roles), None)
        if role and role.is_bias and inventory.adapter.of_bias(role):
            path = tensors.names.in_peft.once_loaded(rule.target).removesuffix(".bias")
            yield Rule(f"{_PREFIX}{path}.base_layer.bias", Unrounded(rule.expression))
