"""What a variant is. Each file beside this one defines some, and is found without a list."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from unshard.discovery import values_of
from unshard.sources.model import Block, Cited, Model
from unshard.sources.settings import Settings

ReadPlain = Callable[[], Model]  # the model as Megatron Core's own layers would compute it


class Variant(NamedTuple):
    classes: str  # a pattern for the class of the model's config
    layer_spec: str | None
    read: Callable[[Settings, ReadPlain], Model]


def find(config_class: str, layer_spec: object) -> Variant | None:
    variants = values_of("unshard.sources.megatron.variants", Variant)
    fitting = (v for v in variants if re.fullmatch(v.classes, config_class))
    return next((v for v in fitting if v.layer_spec == layer_spec), None)


def with_norm_after(block: Block) -> Block:
    """Those layers give this norm no epsilon, so it has its default, whatever the config says."""
    epsilon = Cited(1e-5, "transformer_layer_spec")
    return replace(block, norm_after=block.norm_before and block.norm_before.but(epsilon=epsilon))
