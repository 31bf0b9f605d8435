"""Where a save stands in its run, and how far that run has got. The alias follows from these."""

from contextlib import suppress
from dataclasses import dataclass

from unshard.containers.inputs import Inputs
from unshard.containers.place import Place
from unshard.errors import Refusal
from unshard.sources import save_names, steps
from unshard.sources.checkpoint import Checkpoint
from unshard.sources.steps import Position, Step
from unshard.sources.trainers import runs, swift

_DEEPEST_PART = 3  # as in iter_N/mp_rank_00/model_optim_rng.pt


@dataclass(frozen=True)
class Run:
    address: str  # without credentials
    positions: dict[str, Position]  # of its finished saves, by name
    is_named: bool = False  # the user gave the run, and not just one of its saves


@dataclass(frozen=True)
class Standing:
    """Where a save stands among those of its run."""

    run: Run
    place: Place  # of the whole save
    position: Position

    @property
    def save(self) -> str:
        return self.place.name


def standing(source: Place, checkpoint: Checkpoint) -> Standing:
    loaded_from, step = checkpoint.place or source, checkpoint.step
    save = _save_around(Place(loaded_from.store.without_cache(), loaded_from.path, Inputs()))
    folder, finished = _run_folder(save), []
    with suppress(Refusal, OSError):  # the alias can do without a run that cannot be read
        finished = steps.finished_steps(folder)
    listed = next((step for step in finished if step.place == save), None)
    position = listed.position if listed else Position() if step is None else Position(step)
    of_a_trainer = runs.step_around(save)
    is_numbered = of_a_trainer is not None and of_a_trainer.number is not None
    if not (listed or is_numbered or save_names.is_save(save.name)):
        # What lies beside it is not its run.
        return Standing(Run(str(save), {}), save, position)
    run = Run(str(folder), _positions(finished), not source.path.startswith(save.path))
    return Standing(run, save, position)


def meant_save(source: Place) -> tuple[Place, int | None]:
    """The save that a source leads to and its step, as far as they show without loading it."""
    with suppress(Refusal, OSError):
        if source.is_dir() and (latest := steps.latest_step(source)):
            return latest[0].place, latest[0].number
        save = _save_around(source)
        of_a_trainer = runs.step_around(save)
        return save, of_a_trainer.number if of_a_trainer else steps.step_of(save)
    return source, save_names.step_number(source.name)


def named_run(finished: list[Step]) -> Run:
    return Run(str(_run_folder(finished[-1].place)), _positions(finished), is_named=True)


def _positions(finished: list[Step]) -> dict[str, Position]:
    return {step.place.name: step.position for step in finished}


def _save_around(place: Place) -> Place:
    if place.name.endswith((".nemo", ".ckpt")):
        return place
    if step := runs.step_around(place):
        return step.place
    outer = place
    for _ in range(_DEEPEST_PART):
        if save_names.is_save(outer.name):
            return outer
        outer = outer.parent
    return place


def _run_folder(save: Place) -> Place:
    folder = save_names.folder_of(save)
    if swift.is_launch(folder) and not save_names.is_save(save.name):
        return folder.parent
    is_in_launch = folder.name == "checkpoints" and save_names.LAUNCH.fullmatch(folder.parent.name)
    return folder.parent.parent if is_in_launch else folder
