"""What a watched folder holds at one moment."""

from dataclasses import dataclass, replace

from unshard.containers.place import Place, open_place
from unshard.errors import some
from unshard.pipeline.params import Model
from unshard.sources import steps
from unshard.sources.standing import Run, meant_save, named_run
from unshard.sources.steps import Position, Step
from unshard.sources.unfinished import is_unfinished


@dataclass(frozen=True)
class Watched:
    model: Model
    run: Run
    finished: list[Step]
    unfinished: list[Step]
    is_run: bool  # or one checkpoint, or a folder of archives

    @staticmethod
    def read(model: Model) -> Watched:
        """It may raise `Refusal` or `OSError`, as for a tracker file in mid-write."""
        place = open_place(model.source)
        if finished := steps.finished_steps(place):
            unfinished = steps.unfinished_saves(place, finished)
            return Watched(model, named_run(finished), finished, unfinished, is_run=True)
        if steps.is_run_folder(place):
            archives = (place / name for name in place.names() if name.endswith(".nemo"))
            finished = [_alone(archive) for archive in archives if not is_unfinished(archive)]
            unfinished = steps.unfinished_saves(place, [])
        else:
            saves = [_alone(place)] if place.exists() else []
            finished, unfinished = ([], saves) if is_unfinished(place) else (saves, [])
        return Watched(model, Run(str(place), {}), finished, unfinished, is_run=False)

    def chosen(self, which: str) -> list[Step]:
        """By `watch.steps`."""
        if not self.is_run or which == "all":
            return self.finished
        if which == "latest":
            return self.finished[-1:]
        return [step for step in self.finished if (step.number or 0) % int(which) == 0]

    def request(self, step: Step) -> Model:
        return replace(self.model, source=step.place.address)

    def emptiness(self) -> str | None:
        """Says so, if nothing in it is recognised."""
        place = open_place(self.model.source)
        if self.finished or self.unfinished:
            return None
        if not place.exists():
            return f"{place} does not exist."
        holds = f"It holds {some(names)}" if (names := place.names()) else "It is empty"
        return f"No checkpoint is recognised in {place}. {holds}."


def _alone(save: Place) -> Step:
    return Step(meant_save(save)[1], save, Position())
