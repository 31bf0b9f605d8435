"""ms-swift: `checkpoint-N/`, a Megatron folder of one step, often with an export beside it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from unshard.containers.documents import read_json
from unshard.containers.place import Place
from unshard.sources.adapters.scheme import Scheme
from unshard.sources.checkpoint import Checkpoint
from unshard.sources.megatron import megatron_lm
from unshard.sources.megatron.megatron_lm import Weights
from unshard.sources.megatron.stock_settings import refuse_other_math
from unshard.sources.megatron.stores import is_distributed
from unshard.sources.save_names import MEGATRON, SWIFT_ARGS, SWIFT_LAUNCH, TRACKER, numbered
from unshard.sources.settings import Settings, Supplied
from unshard.sources.trainers import reading, transformers_config
from unshard.sources.trainers.config_rope import SECTIONS, Builder
from unshard.sources.trainers.reading import Math
from unshard.sources.trainers.trainer import (
    CONFIG,
    PEFT_CONFIG,
    Trainer,
    exported,
    lacks_index,
    without_weights,
)

_STEP = re.compile(r"checkpoint-(\d+)")
_LAUNCH = re.compile(rf"v\d+|{SWIFT_LAUNCH.pattern}")
_TUNER = ("tuner_type", "train_type")  # in releases 4 and 3
_BUILDERS = {builder.value: builder for builder in (Builder.MCORE_BRIDGE, Builder.BRIDGE)}
# These have another meaning in args than in the model's config.
_NOT_OF_THE_MODEL = ("seq_length", "rope_scaling", "vocab_size")


def is_launch(folder: Place) -> bool:
    """ms-swift makes a folder for each, such as v0-20260101-120000."""
    return bool(_LAUNCH.fullmatch(folder.name)) and (folder / SWIFT_ARGS).is_file()


def wrote(args: Mapping[str, Any]) -> bool:
    return any(key in args for key in _TUNER)


def _saves(step: Place) -> list[Place]:
    return [step / name for _, name in numbered(MEGATRON, step)]


def _is_step(folder: Place) -> bool:
    has_args = SWIFT_ARGS in folder.names()
    if _STEP.fullmatch(folder.name):
        is_like_one = has_args or bool(_saves(folder))
    else:
        is_like_one = has_args and bool(exported(folder))
    return is_like_one and len(_saves(folder)) <= 1  # with more, it is a run


def _is_unfinished(step: Place) -> bool:
    names, saves = step.names(), _saves(step)
    is_exporting = any(name.endswith(".safetensors") for name in names)
    if is_exporting and not {CONFIG, PEFT_CONFIG} & set(names):
        return True
    if not saves:
        return not exported(step)
    if saves[-1].names() == ["common.pt"]:  # all that a run saves which only exports
        return not any(map(exported, _exports(step)))
    # With async_save, the tracker is written before the weights.
    is_untracked = TRACKER not in names and (step.parent / SWIFT_ARGS).is_file()
    return is_untracked or lacks_index(saves[-1])


def _exports(step: Place) -> tuple[Place, Place]:
    return step, step.parent / f"{step.name}-merged"


def _weights(step: Place, named: Place, supplied: Supplied) -> Place:
    saves = _saves(step)
    if not (saves and is_distributed(saves[0])):
        raise without_weights(step, *_exports(step))
    return saves[0]  # its args tell who wrote it


def load(weights: Weights, state: Mapping[str, Any], supplied: Supplied) -> Checkpoint:
    args, step = megatron_lm.read_args(weights, state, supplied), weights.folder.parent
    why = "That is a reward model, a classifier or an embedder. Only language models convert."
    args.require_off("task_type", "causal_lm", why=why)
    typed = args.beside(_typed(step), SWIFT_ARGS)
    started_from = args.text("model") or typed.text("model")
    has_more_tokens = any(settings.peek("new_special_tokens") for settings in (args, typed))

    config = None
    if args.values.get("num_layers") or "num_layers" in supplied.stated:  # release 3, or by hand
        math = Math(*megatron_lm.read_math(weights, args))
    elif config := transformers_config.find(args, step):
        math = _of_a_config(args, config)
    else:
        raise transformers_config.missing(args, "ms-swift 4", started_from)
    if has_more_tokens and not (step / CONFIG).is_file():
        math = replace(math, padding=replace(math.padding, outright=None))

    lora = _lora(args, started_from)
    checkpoint = reading.finish("ms-swift", weights, state, args, math, lora)
    if config:
        reading.require_vocabulary(checkpoint, config)
    if has_more_tokens and not reading.tokenizer_in(step):
        obstacle = "the run added new_special_tokens to it, and did not save the result"
        return replace(checkpoint, tokenizer=replace(checkpoint.tokenizer, obstacle=obstacle))
    folder = reading.tokenizer_folder(args, step)
    if folder or not checkpoint.tokenizer.kind:
        return reading.with_tokenizer(checkpoint, folder, started_from)
    return checkpoint


def _typed(step: Place) -> dict[str, Any]:
    """The command line, which has the tokenizer's settings. Only those bear on the output."""
    if not (step / SWIFT_ARGS).is_file():
        return {}
    values = read_json(step.unnoted() / SWIFT_ARGS)
    return read_json(step / SWIFT_ARGS) if values.get("new_special_tokens") else values


def _of_a_config(args: Settings, config: Settings) -> Math:
    """Release 4 takes the config's settings, and lays those that args has over them."""
    builder = args.choice("bridge_backend", Builder.MCORE_BRIDGE.value, _BUILDERS)
    with config.replaced(**_own_rope(args, config, builder)):
        restated = transformers_config.restate(config, builder)
    own = {k: v for k, v in args.values.items() if v is not None and k not in _NOT_OF_THE_MODEL}
    settings = reading.restated_in(config, restated.values | own)
    math = reading.read_math(settings, restated.kind, restated.unknown)
    refuse_other_math(args, "megatron_lm", math.model)
    return math


def _own_rope(args: Settings, config: Settings, builder: Builder) -> dict[str, Any]:
    """--rope_scaling replaces the config's scaling, and keeps its base."""
    if not (scaling := args.peek("rope_scaling")):
        return {}
    if builder is not Builder.MCORE_BRIDGE or not isinstance(scaling, dict):
        args.require_off("rope_scaling", why="Only a dict that mcore-bridge applied converts.")
        return {}
    sections = [found for name in SECTIONS if isinstance(found := config.values.get(name), dict)]
    kept = ("rope_theta", "partial_rotary_factor")
    plain = {key: section[key] for section in sections for key in kept if key in section}
    return {"rope_parameters": None, "rope_scaling": plain | scaling}


def _lora(args: Settings, started_from: str | None) -> Scheme | None:
    tuners = {"full": False, "lora": True, "lora_llm": True}
    if not args.choice(args.first_held(*_TUNER), "full", tuners):
        return None
    return Scheme(args.number("lora_alpha"), started_from or "", args.flag("use_rslora"))


SWIFT = Trainer(_STEP, _is_step, _is_unfinished, _weights)
