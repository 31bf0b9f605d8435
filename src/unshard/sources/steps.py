"""The finished steps of a run folder, and what to call the run."""

import re
from typing import NamedTuple

from unshard.containers.documents import read_text
from unshard.containers.place import Place
from unshard.errors import damage

TRACKER = "latest_checkpointed_iteration.txt"
RANK_FOLDER = re.compile(r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?|tp_rank_(\d+)_pp_rank_(\d+)")
_MEGATRON = re.compile(r"iter_(\d+)")
_T5X = re.compile(r"checkpoint_(\d+)")
_NEMO = re.compile(r".*?step=(\d+).*")
_UNFINISHED = re.compile(r".*(\.tmp(-\d+)?|\.orbax-checkpoint-tmp.*|-unfinished)")
_NOT_A_NAME = re.compile(
    r"(iter|checkpoint)_\d+|release|checkpoints?|state|weights|context|model_weights(\.ckpt)?"
    rf"|model_optim_rng\.pt|model_config\.yaml|config\.gin|{TRACKER}|{RANK_FOLDER.pattern}"
)


class Step(NamedTuple):
    number: int
    place: Place


def step_number(name: str) -> int | None:
    for pattern in (_MEGATRON, _T5X, _NEMO):
        if match := pattern.fullmatch(name):
            return int(match[1])
    return None


def is_unfinished(step: Place) -> bool:
    """Trainers mark a save in progress in its name, or with a file beside it."""
    folder = step.parent.parent if RANK_FOLDER.fullmatch(step.parent.name) else step.parent
    marker = re.sub(r"(-EMA)?(\.ckpt|\.nemo)?$", "", step.name) + "-unfinished"
    in_name = step_number(step.name.partition(".")[0]) is not None or "step=" in step.name
    return bool(in_name and _UNFINISHED.fullmatch(step.name)) or (folder / marker).exists()


def tracked_step(run: Place) -> Place:
    """The step that Megatron's tracker file names."""
    text = read_text(run / TRACKER).strip()
    if text != "release" and not (text.isdecimal() and len(text) < 20):
        raise damage(run / TRACKER, "it holds neither a number nor the word release")
    return run / (text if text == "release" else f"iter_{int(text):07d}")


def finished_steps(run: Place) -> list[Step]:
    """Oldest first."""
    names = run.names()
    if TRACKER in names:
        # Megatron moves the tracker on only once a step is whole.
        latest = tracked_step(run)
        last = step_number(latest.name) or 0
        numbered = [(int(m[1]), run / m[0]) for m in map(_MEGATRON.fullmatch, names) if m]
        earlier = sorted(Step(number, place) for number, place in numbered if number < last)
        return [*earlier, Step(last, latest)]

    first_rank = next(filter(RANK_FOLDER.fullmatch, names), None)
    places = [run / name for name in names]
    places += [run / first_rank / name for name in (run / first_rank).names()] if first_rank else []
    steps: dict[int, Place] = {}
    # Of two saves of one step, a .nemo is better: it holds the tokenizer.
    for place in sorted(places, key=lambda place: place.name.endswith(".nemo")):
        number = step_number(place.name)
        if number is None or _MEGATRON.fullmatch(place.name) or "-EMA" in place.name:
            continue
        is_save = "step=" not in place.name or place.name.endswith((".nemo", ".ckpt"))
        if (is_save or place.is_dir()) and not is_unfinished(place):
            steps[number] = place
    if not steps and "checkpoints" in names:
        return finished_steps(run / "checkpoints")
    return [Step(number, steps[number]) for number in sorted(steps)]


def run_name(source: Place) -> str:
    """The same for every step of a run, so that they become versions of one model."""
    while _NOT_A_NAME.fullmatch(source.name) or re.match(r"(epoch|step)=", source.name):
        source = source.parent
    name = re.sub(r"(--.*=.*|-*step=.*|\.nemo|\.ckpt|\.tar(\.gz)?|\.tgz)$", "", source.name)
    return name or "model"
