"""The finished saves of a run folder, in the order of training."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from unshard.containers import torch_zip
from unshard.containers.place import Place
from unshard.errors import Refusal, some
from unshard.sources import save_names, unfinished
from unshard.sources.save_names import LAUNCH, MEGATRON, RANK_FOLDER, TRACKER
from unshard.sources.trainers import miles, runs, swift


class Position(NamedTuple):
    """Orders the saves of a run. One without a step follows the last step saved before it."""

    step: int = -1
    progress: int = 0
    is_final: bool = False

    @property
    def is_numbered(self) -> bool:
        return self.step >= 0 and not (self.progress or self.is_final)


@dataclass(frozen=True)
class Step:
    number: int | None
    place: Place
    position: Position


def finished_steps(run: Place) -> list[Step]:
    """Oldest first. Saves that the run has disowned are left out."""
    names = run.names()
    if runs.step_around(run):  # it may have a tracker of its own, and is still one step
        return []
    if saves := runs.steps_in(run):
        return _of_a_trainer(run, saves)
    if saves_of_megatron := _tracked(run):
        return saves_of_megatron
    steps = _in_order(_saves_in(run))
    if final := _final_archive(run, steps):
        before = _position_before(final, steps)
        steps.append(Step(None, final, before._replace(is_final=before != Position())))
    if steps:
        return sorted(steps, key=lambda step: step.position)
    folders = [name for name in names if LAUNCH.fullmatch(name) or swift.is_launch(run / name)]
    folders.sort(key=lambda name: (len(name), name))
    launches = list(filter(None, (finished_steps(run / name) for name in folders)))
    if "checkpoints" in names and (resumed := finished_steps(run / "checkpoints")):
        launches.append(resumed)
        if len(launches) > 1:  # its name does not tell when it ran
            launches.sort(key=lambda launch: _time(launch[-1].place))
    for launch in launches:  # each disowns what lay past its start
        steps = [step for step in steps if step.position < launch[0].position] + launch
    return steps


def unfinished_saves(run: Place, finished: list[Step]) -> list[Step]:
    """Those that are still being written, or that lie past a rollback."""
    folders = {str(f): f for f in (run, run / "checkpoints", *(s.place.parent for s in finished))}
    last = max((step.number for step in finished if step.number is not None), default=-1)
    known, found = {step.place.name for step in finished}, []
    for place in (folder / name for folder in folders.values() for name in folder.names()):
        if place.name in known or place.name.endswith("-unfinished") or "-EMA" in place.name:
            continue
        of_a_trainer = runs.step_around(place) if place.is_dir() else None
        if of_a_trainer:
            digits = re.search(r"\d+$", place.name)
            number = int(digits[0]) if digits else None
        else:
            number = save_names.step_number(place.name.partition(".")[0])
            number = save_names.step_number(place.name) if number is None else number
        is_ahead = number is not None and number > last and not save_names.is_lightning(place.name)
        if is_ahead or unfinished.is_unfinished(place):
            found.append(Step(number, place, Position(-1 if number is None else number)))
    return found


def latest_step(run: Place) -> tuple[Step, list[str]] | None:
    """With notes on the choice. Refuses where two saves could each be the latest."""
    steps = finished_steps(run)
    if not steps:
        return None
    *earlier, latest = steps
    rivals = [step.place for step in earlier if step.position == latest.position]
    # Either a rollback or a copy made without the files' times.
    lasts = (step.place for step in earlier if "-last" in step.place.name)
    rivals += [
        last for last in lasts if latest.number is not None and _time(last) > _time(latest.place)
    ]
    if save_names.is_lightning(latest.place.name):
        strangers = _plain_archives(save_names.folder_of(latest.place))
        known = [step.place for step in steps]
        rivals += [p for p in strangers if p not in known and _time(p) > _time(latest.place)]
    if rivals:
        names = some([place.name for place in (latest.place, *rivals)])
        raise Refusal(f"{run} holds several saves that could be its latest: {names}. Name one.")
    return latest, _passed_over(earlier, latest)


def _passed_over(earlier: list[Step], latest: Step) -> list[str]:
    """Notes on the saves that a user may have meant."""
    names = [step.place.name for step in earlier if step.number is None]
    finals = [name for name in names if not save_names.is_save(name)]
    notes = [f"{name} was passed over, since a numbered save is newer." for name in finals]
    folder = latest.place.parent
    if adapters := [name for _, name in miles.adapter_steps(folder)]:
        notes.append(f"The adapters in {some(adapters)} were passed over for a later, whole model.")
    later = [s.place.name for n, s in runs.steps_in(folder).items() if n > (latest.number or 0)]
    return notes + [f"{name} was passed over, since it is not a finished step." for name in later]


def is_run_folder(place: Place) -> bool:
    """Any folder but one whole save, so also a run that has saved nothing yet."""
    is_one_save = save_names.is_save(place.name) or {"context", "model_config.yaml"} & set(
        place.names()
    )
    return place.is_dir() and not is_one_save and not runs.step_around(place)


def model_name(source: Place) -> str:
    """The same for every step of a run, and for every part of a step."""
    with suppress(Refusal, OSError):  # converting it will tell what is wrong, or try again
        source = _named_folder(source)
    return save_names.run_name(source)


def _named_folder(source: Place) -> Place:
    if step := runs.step_around(source):
        if step.number is None and not step.is_unfinished():
            return step.place  # a copy, which someone has named
        source = step.place.parent
    elif whole := save_names.whole_of(source):
        return _named_folder(whole)
    elif not runs.steps_in(source):
        return source
    while source.name == "results" or swift.is_launch(source):
        source = source.parent
    return source


def lightning_step(state: object, name: str) -> int | None:
    """NeMo 2 puts one less than the step into the name, and by default none at all."""
    stored = state.get("global_step") if isinstance(state, dict) else None
    return stored if type(stored) is int else save_names.step_number(name)


def _tracked(run: Place) -> list[Step]:
    """Megatron moves its tracker on only once a step is whole, and back after a rollback."""
    saves = miles.adapter_steps(run)
    if (run / TRACKER).exists():
        last = save_names.read_tracker(run)
        whole = [*(save for save in save_names.numbered(MEGATRON, run) if save[0] < last[0]), last]
        saves = sorted((dict(whole) | dict(saves)).items())
    return [Step(number, run / name, Position(number)) for number, name in saves]


def _of_a_trainer(run: Place, saves: dict[int, runs.TrainerStep]) -> list[Step]:
    places = {number: save.place for number, save in saves.items() if not save.is_unfinished()}
    if (run / TRACKER).exists():  # verl's
        last, _ = save_names.read_tracker(run)
        places = {number: place for number, place in places.items() if number <= last}
        if last not in saves:  # listed, so that no older step takes its place
            places[last] = run / f"global_step_{last}"
    return [Step(number, place, Position(number)) for number, place in places.items()]


def _saves_in(run: Place) -> list[Place]:
    first_rank = next(filter(RANK_FOLDER.fullmatch, run.names()), None)
    folders = [run, run / first_rank] if first_rank else [run]
    committed_from = unfinished.first_committed(run)
    return [
        place
        for place in (folder / name for folder in folders for name in folder.names())
        if save_names.is_save(place.name)
        and not (MEGATRON.fullmatch(place.name) or "-EMA" in place.name or place.name[0] == ".")
        and (place.name.endswith((".nemo", ".ckpt")) or "=" not in place.name or place.is_dir())
        and not unfinished.is_marked_unfinished(place)
        and not unfinished.lacks_commit(place, committed_from)
    ]


def _in_order(saves: list[Place]) -> list[Step]:
    numbers = [(step_of(save), save) for save in saves]
    numbered = [Step(n, save, Position(n)) for n, save in numbers if n is not None]
    # NeMo resumes from its `-last`. Higher steps that were saved before it are abandoned.
    if lasts := [step for step in numbered if "-last" in step.place.name]:
        head = max(lasts, key=lambda step: step.position)
        numbered = [
            s
            for s in numbered
            if s.position <= head.position or _time(s.place) >= _time(head.place)
        ]
    by_position: dict[Position, list[Step]] = defaultdict(list)
    for step in numbered:
        by_position[step.position].append(step)
    for save in (save for number, save in numbers if number is None):
        position = _position_before(save, numbered)
        position = position._replace(progress=1 + (save_names.progress(save.name) or 0))
        by_position[position].append(Step(None, save, position))
    return [step for position in sorted(by_position) for step in _newest(by_position[position])]


def _newest(repeats: list[Step]) -> list[Step]:
    """Of the saves of one step. Several only if nothing tells them apart."""
    if len(repeats) == 1:
        return repeats

    def age(step: Step) -> tuple[float, int, int]:
        name = step.place.name
        return _time(step.place), save_names.repeat_number(name), save_names.progress(name) or 0

    def worth(step: Step) -> tuple[object, ...]:
        # A .nemo holds the tokenizer, and NeMo deletes a `-last` at its next save.
        return step.place.name.endswith(".nemo"), "-last" not in step.place.name, age(step)

    twins: dict[str, list[Step]] = defaultdict(list)
    for step in repeats:
        twins[save_names.without_twin_marks(step.place.name)].append(step)
    newest = max(map(age, repeats))
    return [max(group, key=worth) for group in twins.values() if newest in map(age, group)]


def _final_archive(folder: Place, steps: list[Step]) -> Place | None:
    """NeMo writes NAME.nemo when training ends."""
    archives = _plain_archives(folder)
    if steps:
        names = {save_names.run_name(place) for place in (folder, *(s.place for s in steps))}
        archives = [archive for archive in archives if archive.name.removesuffix(".nemo") in names]
    elif any(
        n.endswith(".ckpt") or n == "checkpoints" or LAUNCH.fullmatch(n) for n in folder.names()
    ):
        return None  # it may be what the run started from
    return archives[0] if len(archives) == 1 else None


def _plain_archives(folder: Place) -> list[Place]:
    names = (name for name in folder.names() if name.endswith(".nemo") and name[0] != ".")
    archives = (folder / name for name in names if not save_names.is_save(name))
    return [archive for archive in archives if not unfinished.is_marked_unfinished(archive)]


def _position_before(save: Place, steps: list[Step]) -> Position:
    time = _time(save)
    backwards = sorted(steps, key=lambda step: step.position, reverse=True)
    return next((step.position for step in backwards if _time(step.place) <= time), Position())


def step_of(save: Place) -> int | None:
    if not save_names.is_lightning(save.name) or save.name.endswith(".nemo"):
        return save_names.step_number(save.name)
    state = None
    files = (save, save / "weights" / "common.pt", save / "common.pt")
    if file := next(filter(Place.is_file, files), None):
        with suppress(Refusal):  # converting it will tell what is wrong
            state = torch_zip.load(file.blob())
    return lightning_step(state, save.name)


def _time(save: Place) -> float:
    return max(
        (found.modified for _, found in save.walk(depth=2, with_arrays=not save.is_distant)),
        default=0,
    )
