"""Recognises a checkpoint from its contents, whichever part of it the user points at."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from unshard.containers import flax_msgpack, tar, torch_zip
from unshard.containers.model_folder import WEIGHT_FILES
from unshard.containers.place import Place
from unshard.errors import Refusal, some
from unshard.sources import steps
from unshard.sources.checkpoint import Checkpoint
from unshard.sources.megatron import megatron_lm, nemo1, nemo2, stores
from unshard.sources.save_names import LAUNCH, RANK_FOLDER, STEP_FILES, folder_of, whole_of
from unshard.sources.settings import Supplied
from unshard.sources.trainers import runs, slime, swift
from unshard.sources.unfinished import is_unfinished, is_unfinished_by_a_framework
lazy from unshard.sources.t5x import checkpoint as t5x

_PARTS_OF_A_FOLDER = (*STEP_FILES, ".gin", "_METADATA")


def load(source: Place, supplied: Supplied) -> Checkpoint:
    """Reads metadata only: the settings, and each tensor's name, shape and place."""
    if not source.exists():
        raise Refusal(f"{source} does not exist.")
    return _load(source, supplied)


def _load(source: Place, supplied: Supplied) -> Checkpoint:
    if source.exists() and (step := runs.step_around(source)):
        if step.is_unfinished():
            raise _unfinished(step.place)
        found = step.trainer.load(step.place, source, supplied)
        checkpoint = _load_folder(found, supplied) if isinstance(found, Place) else found
        return _placed(checkpoint, step.place)
    for place in (source, source.parent):
        if is_unfinished_by_a_framework(place):
            raise _unfinished(place)
    if not source.exists():
        raise Refusal(f"{source}, the latest step, is missing. Name another step yourself.")
    if whole := whole_of(source):
        return _load(whole, supplied)
    return _placed((_load_folder if source.is_dir() else _load_file)(source, supplied), source)


def _unfinished(save: Place) -> Refusal:
    return Refusal(f"{save} is a save that has not finished. Use a finished step.")


def _placed(checkpoint: Checkpoint, save: Place) -> Checkpoint:
    is_placed = checkpoint.place or save.store.is_archive
    return checkpoint if is_placed else replace(checkpoint, place=save)


def _load_by_a_trainer(
    weights: megatron_lm.Weights, state: Mapping[str, Any], supplied: Supplied
) -> Checkpoint | None:
    """Some trainers save args as Megatron-LM does, and build another model from them."""
    args = getattr(state.get("args"), "state", None)
    for wrote, load_it in ((swift.wrote, swift.load), (slime.wrote, slime.load)):
        if isinstance(args, dict) and wrote(args):
            return load_it(weights, state, supplied)
    return None


def _load_file(source: Place, supplied: Supplied) -> Checkpoint:
    head = source.blob().head(512)
    if tar.is_archive(head) and not source.store.is_archive:
        return _load(tar.open_archive(source), supplied)
    if source.name.endswith(_PARTS_OF_A_FOLDER):
        return _load(source.parent, supplied)
    if head.startswith((torch_zip.MAGIC, torch_zip.OLD_MAGIC)):
        return _load_torch_file(source, supplied)
    if flax_msgpack.is_tree(head):
        return t5x.load(source, supplied)
    raise Refusal(
        f"{source} is damaged, or is not a NeMo, Megatron or T5X checkpoint: it starts as "
        "neither a tar, a torch file nor a msgpack tree."
    )


def _load_torch_file(file: Place, supplied: Supplied) -> Checkpoint:
    folder = folder_of(file)
    if file.name == nemo1.WEIGHTS_FILE and (folder / nemo1.CONFIG).is_file():
        return nemo1.load_folder(folder, supplied)
    files = stores.RankFiles(folder, file.name)
    if "args" in files.first:
        by_a_trainer = _load_by_a_trainer(files, files.first, supplied)
        return by_a_trainer or megatron_lm.load_rank_files(files, supplied)
    if "hyper_parameters" in files.first:
        return nemo1.load_lightning_files(files, supplied)
    raise Refusal(
        f"{file} is a torch file without training settings. Point at the .nemo, the Lightning "
        ".ckpt or the Megatron step that it came from."
    )


def _load_folder(folder: Place, supplied: Supplied) -> Checkpoint:
    names = folder.names()
    if nemo1.CONFIG in names:
        return nemo1.load_folder(folder, supplied)
    if "context" in names:
        return nemo2.load(folder, supplied)
    if folder.name in ("weights", "context", "model_weights") and (
        {"context", nemo1.CONFIG} & set(folder.parent.names())
    ):
        return _load(folder.parent, supplied)
    if t5x.is_step(folder):
        return t5x.load(folder, supplied)
    if stores.is_distributed(folder):
        saved = stores.Distributed(folder)
        if "hyper_parameters" in saved.common:
            return nemo1.load_lightning_folder(saved, supplied)
        by_a_trainer = _load_by_a_trainer(saved, saved.common, supplied)
        return by_a_trainer or megatron_lm.load_distributed(saved, supplied)
    if chosen := steps.latest_step(folder.unnoted()):
        latest, notes = chosen
        checkpoint = _load(folder.at(latest.place.path), supplied)
        return replace(checkpoint, notes=notes + checkpoint.notes)
    return _load(_only_checkpoint(folder), supplied)


def _only_checkpoint(folder: Place) -> Place:
    names = [name for name in folder.names() if not name.startswith(".")]
    if "adapter_config.json" in names:
        raise Refusal(f"{folder} already is a PEFT adapter. There is nothing to convert.")
    if "config.json" in names and any(name.startswith(WEIGHT_FILES) for name in names):
        raise Refusal(f"{folder} already is a Transformers model. There is nothing to convert.")
    if rank := next(filter(RANK_FOLDER.fullmatch, names), None):
        return _only_checkpoint(folder / rank)
    saves = [name for name in names if name.endswith((".nemo", ".ckpt", "model_optim_rng.pt"))]
    saves = saves or [name for name in names if name.startswith(("iter_", "checkpoints"))]
    saves = saves or [n for n in names if LAUNCH.fullmatch(n) or swift.is_launch(folder / n)]
    is_archive_of_one = folder.store.is_archive and not folder.name and len(names) == 1
    if not saves and is_archive_of_one:
        saves = names
    if len(saves) == 1:
        return folder / saves[0]
    if saves:
        raise Refusal(f"{folder} holds several checkpoints: {some(saves)}. Name one of them.")
    if not names:
        raise Refusal(f"{folder} is an empty folder.")
    if any(is_unfinished(folder / name) for name in names):
        raise Refusal(f"{folder} holds only saves that have not finished.")
    if any(name.startswith(("model_weights", "weights")) for name in names):
        raise Refusal(f"{folder} has weights, but {nemo1.CONFIG} or context/ is missing.")
    raise Refusal(f"{folder} holds no NeMo, Megatron or T5X checkpoint, only: {some(names)}.")
