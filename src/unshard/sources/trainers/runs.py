"""Finds the trainers' steps: the one that a path lies in, and those of a run folder."""

import re
from contextlib import suppress
from typing import NamedTuple

from unshard.containers.place import Place
from unshard.errors import Refusal
from unshard.sources.trainers import miles, nemo_rl, swift, verl
from unshard.sources.trainers.trainer import Trainer, number_in

_WITH_OWN_FOLDERS = (verl.VERL, swift.SWIFT, nemo_rl.NEMO_RL)
# Any other folder in a step is the user's, and may hold another model.
_PART = re.compile(
    r"actor|critic|policy|value|model|extra|optimizer|dist_ckpt|huggingface|weights|tokenizer"
    r"|adapter(_checkpoint)?|consolidated|iter_\d+"
)
_SAVES_OF_THEIR_OWN = (".nemo", ".ckpt", ".tar", ".gz", ".tgz")


class TrainerStep(NamedTuple):
    trainer: Trainer
    place: Place

    @property
    def number(self) -> int | None:
        return number_in(self.place, self.trainer.step_name)

    def is_unfinished(self) -> bool:
        return self.trainer.is_unfinished(self.place.unnoted())


def step_around(source: Place) -> TrainerStep | None:
    if source.name.endswith(_SAVES_OF_THEIR_OWN) and source.is_file():
        return None
    folder, found = source.parent if source.is_file() else source, None
    with suppress(Refusal, OSError):  # a folder above the source need not be ours to list
        while True:
            trainers = (*_WITH_OWN_FOLDERS, miles.MILES)
            steps = (TrainerStep(t, folder) for t in trainers if t.is_step(folder.unnoted()))
            found = next(steps, found)
            if not _PART.fullmatch(folder.name):
                break
            folder = folder.parent
    return found


def steps_in(run: Place) -> dict[int, TrainerStep]:
    """By number, lowest first, finished or not."""
    names = run.names()
    found = {
        number: TrainerStep(trainer, folder)
        for trainer in _WITH_OWN_FOLDERS
        for folder in (run / name for name in names)
        if (number := number_in(folder, trainer.step_name)) is not None and trainer.is_step(folder)
    }
    return dict(sorted(found.items()))
