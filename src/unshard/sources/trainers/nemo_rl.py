"""NeMo-RL: `step_N/policy/`, whose `weights/` is a Megatron-Bridge folder that always says 0."""

import re
from dataclasses import replace

from unshard.containers.documents import read_json
from unshard.containers.place import Place
from unshard.errors import Refusal
from unshard.sources import other_models
from unshard.sources.checkpoint import Checkpoint
from unshard.sources.megatron import megatron_lm
from unshard.sources.megatron.stores import Distributed
from unshard.sources.save_names import MEGATRON, numbered
from unshard.sources.settings import Supplied
from unshard.sources.trainers import reading
from unshard.sources.trainers.trainer import (
    Trainer,
    exported,
    is_within,
    number_in,
    without_weights,
)

_STEP = re.compile(r"step_(\d+)")
_IN_PROGRESS = re.compile(r"tmp_step_\d+")
_SAVE, _PROGRESS = "iter_0000000", "training_info.json"


def _is_step(folder: Place) -> bool:
    names = folder.names()
    if _IN_PROGRESS.fullmatch(folder.name):
        return bool({"policy", "config.yaml", _PROGRESS} & set(names))
    if "policy" in names:
        return bool(_STEP.fullmatch(folder.name)) or _PROGRESS in names
    is_like_a_policy = {"weights", "tokenizer"} <= set(names)
    return is_like_a_policy and numbered(MEGATRON, folder / "weights") == [(0, _SAVE)]


def _is_unfinished(step: Place) -> bool:
    return bool(_IN_PROGRESS.fullmatch(step.name))


def _load(step: Place, named: Place, supplied: Supplied) -> Checkpoint:
    if is_within(named, step / "value"):
        raise other_models.value_head(str(step / "value"))
    policy = step / "policy" if (step / "policy").is_dir() else step
    weights = policy / "weights"
    if not (weights / _SAVE).is_dir():
        exports = (weights / "model" / "consolidated", weights / "model", weights)
        if weights.names() and not any(map(exported, exports)):
            raise Refusal(
                f"{weights} has no {_SAVE}, so it is from NeMo-RL's DTensor backend. Only its "
                "Megatron backend converts."
            )
        raise without_weights(step, *exports)
    checkpoint = megatron_lm.load_distributed(Distributed(weights / _SAVE), supplied)
    if folder := reading.tokenizer_in(policy / "tokenizer"):
        checkpoint = reading.with_tokenizer(checkpoint, folder, None)
    return replace(checkpoint, step=_number(step))


def _number(step: Place) -> int | None:
    number = number_in(step, _STEP)
    if number is None and (step / _PROGRESS).is_file():
        progress = read_json(step / _PROGRESS)
        # Where there are both, `step` counts within an epoch.
        number = progress.get("total_steps", progress.get("step"))
    return number if type(number) is int else None


NEMO_RL = Trainer(_STEP, _is_step, _is_unfinished, _load)
