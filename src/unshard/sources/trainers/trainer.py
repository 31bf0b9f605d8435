"""What a trainer's file states about its folders, and the checks that those files share."""

import re
from collections.abc import Callable
from typing import NamedTuple

from unshard.containers.model_folder import WEIGHT_FILES
from unshard.containers.place import Place
from unshard.errors import Refusal
from unshard.sources.checkpoint import Checkpoint
from unshard.sources.settings import Supplied

CONFIG, PEFT_CONFIG = "config.json", "adapter_config.json"


class Trainer(NamedTuple):
    step_name: re.Pattern[str]  # its group is the step
    is_step: Callable[[Place], bool]  # by its contents, since copies get other names
    is_unfinished: Callable[[Place], bool]
    # Takes the step, and the part of it that was named. It may give the folder to load instead.
    load: Callable[[Place, Place, Supplied], Checkpoint | Place]


def number_in(step: Place, step_name: re.Pattern[str]) -> int | None:
    match = step_name.fullmatch(step.name)
    return int(match[1]) if match else None


def is_within(part: Place, folder: Place) -> bool:
    return f"{part.path}/".startswith(f"{folder.path}/")


def lacks_index(weights: Place) -> bool:
    """A distributed save ends with these two files. With only one of them, it is damaged."""
    return weights.is_dir() and not {".metadata", "metadata.json"} & set(weights.names())


def exported(folder: Place) -> str | None:
    """What it holds that Transformers or PEFT loads as it is."""
    names = folder.names()
    if PEFT_CONFIG in names:
        return "PEFT adapter"
    has_weights = any(name.startswith(WEIGHT_FILES) for name in names)
    return "Transformers model" if has_weights and CONFIG in names else None


def without_weights(step: Place, *exports: Place) -> Refusal:
    """For a finished step that has no Megatron weights."""
    for folder in exports:
        if what := exported(folder):
            where = "" if folder.path == step.path else f", in {folder},"
            return Refusal(
                f"{step} holds only a finished {what}{where} and no Megatron weights. There is "
                "nothing to convert."
            )
    return Refusal(f"{step} was saved without the model's weights in Megatron's distributed form.")
