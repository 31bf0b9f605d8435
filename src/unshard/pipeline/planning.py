"""The steps that only read: `load` finds the checkpoint, and `plan` decides what it becomes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from isal import isal_zlib

from unshard.containers import distant
from unshard.containers.inputs import Inputs
from unshard.containers.place import Place, open_place
from unshard.errors import Causes, Refusal
from unshard.pipeline import fine_tune, given_config, identity, progress
from unshard.pipeline.options import Options
from unshard.pipeline.record import Description
from unshard.pipeline.target import Target, synthesize
from unshard.sources import locate
from unshard.sources.checkpoint import Checkpoint
from unshard.sources.settings import Supplied
from unshard.weights import manifests


@dataclass(frozen=True)
class Loaded:
    source: Place
    options: Options
    checkpoint: Checkpoint  # of an adapter, with its base's tensors
    base: Checkpoint | None


@dataclass(frozen=True)
class Planned(Loaded):
    target: Target

    @cached_property
    def fingerprint(self) -> str:
        """Free once the weights have been copied, or where the container stores checksums."""
        return identity.fingerprint(self.checkpoint, self.source.inputs, self.options, self.target)

    @cached_property
    def base_fingerprint(self) -> str | None:
        return identity.of_weights(self.base) if self.base else None

    @cached_property
    def weights_recipe(self) -> str:
        return identity.recipe(self.target.plan.shards)

    @cached_property
    def small_files(self) -> dict[str, bytes]:
        return self.target.small_files()

    @property
    def small_checksums(self) -> dict[str, int]:
        return {name: isal_zlib.crc32(data) for name, data in self.small_files.items()}

    @property
    def origins(self) -> dict[str, dict[str, Any]]:
        target = self.target
        return {k: {"value": v, "origin": target.origins[k]} for k, v in target.config.items()}

    @property
    def description(self) -> Description:
        target = self.target
        return Description(
            source_format=self.checkpoint.format,
            step=self.checkpoint.step,
            architecture=target.architecture,
            kind=target.kind,
            parameters=target.plan.parameters,
            dtype=target.plan.dtype,
            weight_bytes=target.plan.nbytes,
            has_tokenizer=target.exports_tokenizer,
            unknown_settings=self.checkpoint.unknown_settings,
            notes=target.notes,
            base=_with_step(self.base) if self.base else None,
            is_adapter=bool(target.peft),
        )

    def download(self, spare_bytes: int = 0) -> None:
        """Brings what the plan reads of a distant source onto the disk, if there is room."""
        inventory, unused = self.checkpoint.inventory, self.target.unread_roles
        if not any(
            place.is_distant for place in (self.source, self.base and self.base.place) if place
        ):
            return
        names = {
            t.name
            for role, p in inventory.parameters.items()
            if role not in unused
            for t in p.pieces
        }
        left_out = {t.name for role in unused for t in inventory.parameters[role].pieces} - names
        blobs = (blob for t in inventory.stored if t.name not in left_out for blob in t.extents())
        with progress.step("download"):
            tell = partial(progress.advance, "download")
            distant.download(blobs, self.source.inputs.scratch, spare_bytes, tell)

    @cached_property
    def key_mapping(self) -> list[manifests.Row]:
        return manifests.key_mapping(self.checkpoint.inventory, self.target.plan)

    def source_manifest(self) -> Iterator[manifests.Row]:
        return manifests.source_manifest(self.checkpoint.inventory, self.target.plan)

    def target_manifest(self) -> Iterator[manifests.Row]:
        return manifests.target_manifest(self.checkpoint.inventory, self.target.plan)


def _with_step(checkpoint: Checkpoint) -> str:
    return checkpoint.format + ("" if checkpoint.step is None else f", step {checkpoint.step}")


def open_source(address: str, near: Path | None = None) -> Place:
    """Decompressed data goes on the disk of `near`, since /tmp is often small or in memory."""
    folder = near and next(path for path in (near, *near.parents) if path.is_dir())
    return open_place(address, Inputs(folder))


def load(source: Place, options: Options) -> Loaded:
    with progress.step("load"):
        fallback = given_config.as_training_settings(given_config.read(options, source.inputs))
        base = open_place(options.base, source.inputs) if options.base else None
        supplied = Supplied(options.set, fallback, options.ignore_settings, base)
        checkpoint, under = locate.load(source, supplied), None
        if checkpoint.inventory.adapter.low_ranks:
            under = fine_tune.load_base(checkpoint, supplied)
            checkpoint = fine_tune.over(under, checkpoint, is_merged=not options.adapter)
        elif options.adapter:
            raise Refusal(f"{source} is a whole model, and --adapter needs a LoRA or DoRA save.")
        elif base and not source.inputs.has_looked_in(base.store, base.path):
            checkpoint.notes.append(
                "--base was not used: this is a whole model, with its settings."
            )
        Causes(supplied.unused()).refuse_if_any()
        return Loaded(source, options, checkpoint, under)


def load_base_of(adapter: Planned, base: Place, options: Options) -> Loaded:
    """By itself, so that nothing of one step of the adapter is part of its identity."""
    assert adapter.base is not None
    supplied = Supplied(options.set, {}, options.ignore_settings, base)
    trained = replace(adapter.checkpoint, model=adapter.base.model)
    return Loaded(base, options, fine_tune.load_base(trained, supplied), None)


def plan(loaded: Loaded, needs_tokenizer: bool = True) -> Planned:
    with progress.step("config"):
        target = synthesize(
            loaded.checkpoint, loaded.options, loaded.source.inputs, needs_tokenizer
        )
        return Planned(loaded.source, loaded.options, loaded.checkpoint, loaded.base, target)
