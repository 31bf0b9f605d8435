"""The rope that a trainer makes of a Transformers config, in Megatron's settings."""

import re
from enum import Enum
from typing import Any

from unshard.sources.settings import REQUIRED, Settings, show
from unshard.sources.trainers.model_types import ModelType

SECTIONS = ("rope_parameters", "rope_scaling")  # as Transformers 5 and 4 call it
_CHOICE = "rope_as"
_LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
_WAYS = {
    "config": "as the config says",
    "linear": "as linear scaling by its factor",
    "none": "not at all",
}


class Builder(Enum):
    """The library that turns the config into a Megatron model."""

    MCORE_BRIDGE = "mcore-bridge"
    BRIDGE = "Megatron-Bridge"
    VERL = "verl"  # its own, mbridge or Megatron-Bridge: the files do not show which


def read(config: Settings, kind: ModelType, builder: Builder, context: int) -> dict[str, Any]:
    base = config.number(
        ("rope_theta", *_keys("rope_theta")), 10000 if kind.name == "llama" else REQUIRED
    )
    share_keys = ("partial_rotary_factor", *_keys("partial_rotary_factor"))
    share = config.number(share_keys, 0.5 if kind.name == "glm4_moe" else 1)
    scaling = config.peek((*_keys("rope_type"), *_keys("type")), "default")
    if share != 1 and (kind.name != "glm4_moe" or scaling == "yarn"):
        config.refuse(f"partial_rotary_factor is {show(share)}, which only some trainers apply.")
    values: dict[str, Any] = {"rotary_base": base, "rotary_percent": share}
    if kind.is_latent:
        values |= {"rope_type": "rope", "rotary_scaling_factor": 1}
        values["original_max_position_embeddings"] = context
    if kind.name == "gpt_oss" and scaling != "yarn":
        config.refuse(f"{config.file} gives GPT-OSS no YaRN, which some trainers then add.")
    if scaling == "default":
        return values
    if scaling not in (("yarn",) if kind.is_latent else ("linear", "llama3", "yarn")):
        config.refuse(
            f"The rope in {config.file} has the type {show(scaling)}. Only default, linear, llama3 "
            "and yarn convert, and with latent attention only default and yarn."
        )
        return values

    factor = config.number(_keys("factor"))
    way = _way_that_ran(config, scaling, _possible_ways(kind, builder, scaling), builder)
    if way == "none":
        return values
    if way == "linear" or scaling == "linear":
        return values | {"seq_len_interpolation_factor": factor}
    if scaling == "llama3":
        return values | _llama3(config, builder, factor)
    return values | _yarn(config, kind, builder, factor, context)


def _keys(name: str) -> tuple[str, ...]:
    return tuple(f"{section}.{name}" for section in reversed(SECTIONS))


def _possible_ways(kind: ModelType, builder: Builder, scaling: str) -> list[str]:
    if builder is Builder.MCORE_BRIDGE or kind.is_latent or kind.name == "gpt_oss":
        return ["config"]
    if builder is Builder.VERL:
        return ["config", "none"] if scaling == "linear" else list(_WAYS)
    if scaling == "llama3":
        return ["config" if kind.name == "llama" else "none"]
    return ["config", "none"]  # older releases of Megatron-Bridge drop it


def _way_that_ran(config: Settings, scaling: str, ways: list[str], builder: Builder) -> str:
    way = ways[0]
    if len(ways) > 1:
        if config.peek(_CHOICE) is None:
            choices = "; ".join(f"{name} ({_WAYS[name]})" for name in ways)
            config.refuse(
                f"{config.file} asks for {scaling} rope scaling. How {builder.value} applies that "
                "depends on its release and options, which the checkpoint does not show. Pass "
                f"--set {_CHOICE}=VALUE with the way that ran: {choices}."
            )
        way = config.choice(_CHOICE, way, {name: name for name in ways})
    if way != "config":
        config.note(
            f"Training applied the {scaling} rope scaling of {config.file} {_WAYS[way]}, and so "
            "does the converted model."
        )
    return way


def _llama3(config: Settings, builder: Builder, factor: float) -> dict[str, Any]:
    values = {"rope_scaling": True, "rope_scaling_factor": factor}
    stated = {key: config.number(_keys(key)) for key in _LLAMA3}
    if builder is Builder.MCORE_BRIDGE:
        stated["old_context_len"] = stated.pop("original_max_position_embeddings")
        return values | stated
    if stated != _LLAMA3:
        config.note(
            f"Of the llama3 rope scaling in {config.file}, Megatron takes only the factor. The "
            "converted model has Megatron's other values."
        )
    return values


def _yarn(
    config: Settings, kind: ModelType, builder: Builder, factor: float, context: int
) -> dict[str, Any]:
    for key in _keys("attention_factor"):
        config.require_off(key, why="Only some trainers apply it.")
    original = config.integer(_keys("original_max_position_embeddings"), context)
    if builder is Builder.MCORE_BRIDGE and original * factor != context:
        _require_stated_factor(config)
    values = {
        "rotary_scaling_factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": config.number(_keys("beta_fast"), 32),
        "beta_slow": config.number(_keys("beta_slow"), 1),
    }
    gains = ("mscale", "mscale_all_dim")
    if kind.is_latent or all(config.peek(_keys(key)) for key in gains):
        values |= {key: config.number(_keys(key)) for key in gains}
    if kind.is_latent:
        for key in _keys("truncate"):
            config.require_off(key, True, why="Only some trainers apply it to latent attention.")
        return values | {"rope_type": "yarn"}
    values["correction_range_round_to_int"] = config.flag(_keys("truncate"), True)
    return {"position_embedding_type": "yarn"} | {f"yarn_{k}": v for k, v in values.items()}


def _require_stated_factor(config: Settings) -> None:
    """mcore-bridge calls the YaRN of whichever Transformers is installed."""
    release = re.match(r"(\d{1,4})\.(\d{1,4})", config.text("transformers_version") or "")
    is_recent = release and (int(release[1]), int(release[2])) >= (4, 56)
    if config.peek(_CHOICE) != "config" and not is_recent:
        config.refuse(
            "YaRN's factor is not the ratio of the context to the original one, and some releases "
            "of Transformers before 4.56 run that ratio instead. If training used a later one, "
            f"pass --set {_CHOICE}=config."
        )
