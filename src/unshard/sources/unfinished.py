"""How each trainer shows that a save is still being written."""

import re
from contextlib import suppress

from unshard.containers.documents import read_json
from unshard.containers.place import Place
from unshard.errors import Refusal
from unshard.sources import save_names
from unshard.sources.save_names import T5X
from unshard.sources.trainers import runs

_COMMIT = "commit_success.txt"
_ORBAX_METADATA = "_CHECKPOINT_METADATA"


def is_unfinished(save: Place) -> bool:
    step = runs.step_around(save.unnoted())
    return step.is_unfinished() if step else is_unfinished_by_a_framework(save)


def is_unfinished_by_a_framework(save: Place) -> bool:
    save = save.unnoted()
    if T5X.fullmatch(save.name) and _is_orbax(save) and not (save / _COMMIT).is_file():
        return lacks_commit(save, first_committed(save.parent))
    return is_marked_unfinished(save)


def is_marked_unfinished(save: Place) -> bool:
    """In its name, or with a file beside it."""
    if save_names.UNFINISHED.fullmatch(save.name):
        return save_names.is_save(save.name) or save_names.is_save(save.name.partition(".")[0])
    if not (save_names.is_lightning(save.name) or save.name.endswith((".ckpt", ".nemo", "-last"))):
        return False
    stem = re.sub(r"(-EMA)?(\.ckpt|\.nemo)?$", "", save.name)
    return (save_names.folder_of(save) / f"{stem}-unfinished").is_file()


def first_committed(run: Place) -> int | None:
    steps = save_names.numbered(T5X, run)
    return next((step for step, name in steps if (run / name / _COMMIT).is_file()), None)


def lacks_commit(save: Place, committed_from: int | None) -> bool:
    """On a bucket, Orbax writes into the final folder and adds a file last. A save that was made
    on a disk has no such file, wherever it was copied to."""
    match = T5X.fullmatch(save.name)
    if not match or (save / _COMMIT).is_file():
        return False
    if committed_from is not None and committed_from < int(match[1]):
        return True
    if (save / _ORBAX_METADATA).is_file():
        with suppress(Refusal):
            return not read_json(save / _ORBAX_METADATA).get("commit_timestamp_nsecs", True)
    return save.address.startswith(("gs://", "gcs://")) and _is_orbax(save)


def _is_orbax(save: Place) -> bool:
    return (save / "state").is_dir() or (save / _ORBAX_METADATA).is_file()
