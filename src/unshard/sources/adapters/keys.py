"""An adapter's keys, told as the key of the weight that is adapted, and which factor of it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from unshard.sources.ops.attention import KEY, QUERY, VALUE
from unshard.sources.ops.mlp import GATE, UP
from unshard.sources.roles import Factor, Part

_PARTS = {"q": QUERY, "k": KEY, "v": VALUE, "gate": GATE, "up": UP}
_PART = "|".join(_PARTS)
_FACTORS: dict[str, Factor] = {
    **{"linear_in.weight": "A", "linear_out.weight": "B", "weight_magnitude": "magnitude"},
    **{"lora_A.default.weight": "A", "lora_B.default.weight": "B"},  # ms-swift
}
_FACTOR = "|".join(map(re.escape, _FACTORS))
_KEY = re.compile(rf"(.+?)\.(?:adapter\.(?:adapter_({_PART})\.)?)?({_FACTOR})(_[wv]|\.\w+)?")
_KEY_IN_NEMO_1 = re.compile(
    rf"(.+)\.adapter_layer\.lora_(?:unfused_|moe_)?(\w+)_adapter\."
    rf"(?:({_PART})_adapter\.|expert_adapters\.(\d+)\.)?({_FACTOR})"
)
_LINEAR_IN_NEMO_1 = {"kqv": "qkv", "dense_attention": "proj", "hto4h": "fc1", "4htoh": "fc2"}
_OF_ANY_SCHEME = re.compile(r"\.adapter(_layer)?\.|\.lora_[AB]\.")


class Key(NamedTuple):
    weight: str
    factor: Factor
    part: Part | None  # if it adapts only that one of a fused layer's
    is_used: bool = True


def shows_adapter(keys: Iterable[str]) -> bool:
    return any(map(_OF_ANY_SCHEME.search, keys))


def parse(key: str) -> Key | None:
    if not (match := _KEY_IN_NEMO_1.fullmatch(key)):
        match = _KEY.fullmatch(key)
        return match and Key(
            f"{match[1]}.weight{match[4] or ''}", _FACTORS[match[3]], _PARTS.get(match[2])
        )
    module, linear, part, entry, factor = match.groups()
    if linear not in _LINEAR_IN_NEMO_1:
        return None
    # Each expert holds an adapter for every expert, and calls only its own.
    is_used = entry is None or module.endswith(f".{entry}")
    weight = f"{module}.linear_{_LINEAR_IN_NEMO_1[linear]}.weight"
    return Key(weight, _FACTORS[factor], _PARTS.get(part), is_used)
