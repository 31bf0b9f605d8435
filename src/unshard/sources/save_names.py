"""What trainers put into the names of their saves and folders."""

import re

from unshard.containers.documents import read_text
from unshard.containers.place import Place
from unshard.errors import damage

TRACKER = "latest_checkpointed_iteration.txt"
SWIFT_ARGS = "args.json"
STEP_FILES = (".distcp", ".metadata", "metadata.json", "common.pt", ".yaml")
RANK_FOLDER = re.compile(r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?|tp_rank_(\d+)_pp_rank_(\d+)")
MEGATRON = re.compile(r"iter_(\d+)")
T5X = re.compile(r"checkpoint_(\d+)")
# NeMo makes a folder for each launch of a run, unless it is told to resume.
LAUNCH = re.compile(r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d|version_\d+")
SWIFT_LAUNCH = re.compile(r"v\d+-\d{8}-\d{6}")
UNFINISHED = re.compile(r".*(\.tmp(-\d+)?|\.orbax-checkpoint-tmp.*|-unfinished)")
# Lightning's names are `key=value` pairs. A metric may be called `train_loss_step`.
_LIGHTNING = re.compile(r"(step|epoch|consumed_samples)=\d|--\w+=.*\.ckpt$")
_STEPS = (r"(?<!\w)step=(\d+)", r"(?<!\w)global_step=(\d+)", r"_step=(\d+)(?!\d|\.\d)")
_PROGRESS = (r"consumed_samples=(\d[\d.]*(?:e\+\d+)?)", r"(?<!\w)epoch=(\d+)")
_TWIN_MARKS = re.compile(r"(-last|-v\d+)*(\.nemo|\.ckpt)?$")
_NOT_A_NAME = re.compile(
    r"(iter|checkpoint)_\d+|release|checkpoints?|state|weights|context|model_weights(\.ckpt)?"
    rf"|model_optim_rng\.pt|model_config\.yaml|config\.gin|{TRACKER}|{RANK_FOLDER.pattern}"
    rf"|{LAUNCH.pattern}|{SWIFT_LAUNCH.pattern}"
)


def folder_of(save: Place) -> Place:
    """The folder that it lies in, above any rank's own."""
    return save.parent.parent if RANK_FOLDER.fullmatch(save.parent.name) else save.parent


def whole_of(part: Place) -> Place | None:
    """The step or the run, for one of the things that are saved beside Megatron's weights."""
    if part.parent.name == "tokenizer":
        part = part.parent
    if part.name in ("tokenizer", "train_state.pt") or part.name.endswith(STEP_FILES):
        return part.parent if MEGATRON.fullmatch(part.parent.name) else None
    is_of_slime = part.name == "rollout" and (part.parent / TRACKER).is_file()
    return part.parent if is_of_slime or part.name in (TRACKER, SWIFT_ARGS) else None


def numbered(pattern: re.Pattern[str], run: Place) -> list[tuple[int, str]]:
    """The step and the name of each save that is named so, lowest first."""
    return sorted(
        (int(match[1]), match[0]) for match in map(pattern.fullmatch, run.names()) if match
    )


def read_tracker(run: Place) -> tuple[int, str]:
    """The step that it names, and Megatron's folder for that step."""
    text = read_text(run / TRACKER).strip()
    if text != "release" and not (text.isdecimal() and len(text) < 20):
        raise damage(run / TRACKER, "it holds neither a number nor the word release")
    return (0, text) if text == "release" else (int(text), f"iter_{int(text):07d}")


def is_lightning(name: str) -> bool:
    return bool(_LIGHTNING.search(name))


def is_save(name: str) -> bool:
    return bool(MEGATRON.fullmatch(name) or T5X.fullmatch(name)) or is_lightning(name)


def step_number(name: str) -> int | None:
    matches = [MEGATRON.fullmatch(name), T5X.fullmatch(name), *(re.search(p, name) for p in _STEPS)]
    return next((int(match[1]) for match in matches if match), None)


def progress(name: str) -> int | None:
    """Samples, or else epochs: they order the saves that have no step."""
    match = next(filter(None, (re.search(pattern, name) for pattern in _PROGRESS)), None)
    number = match and re.match(r"\d{1,18}(\.\d+)?(e\+\d\d?(?!\d))?", match[1])
    return int(float(number[0])) if number else None


def without_twin_marks(name: str) -> str:
    """The same for a save, its `-last` twin, and the `-v1` that a taken name gets."""
    return _TWIN_MARKS.sub("", name, count=1)


def repeat_number(name: str) -> int:
    match = re.search(r"-v(\d+)(-last)?(\.nemo|\.ckpt)?$", name)
    return int(match[1]) if match else 0


def run_name(source: Place) -> str:
    """The same for every step of a run, so that they become versions of one model."""
    while source.name:
        name = re.sub(r"(\.nemo|\.ckpt|\.tar(\.gz)?|\.tgz)$", "", source.name)
        if is_lightning(source.name) or re.search(r"--\w+=", name):
            # All before the first pair. NeMo 2's recipes start with the pair `model_name=0`.
            name = re.sub(r"^(\w+)_step=\d+$|(^|-+)\w+=.*", r"\1", name, count=1)
        if name and not _NOT_A_NAME.fullmatch(source.name):
            return name
        source = source.parent
    return "model"
