"""One checkpoint with its options: read on first use, and shared by all the steps."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from unshard.containers.blob import Scratch
from unshard.containers.place import open_place
from unshard.pipeline import given_config, progress
from unshard.pipeline.options import Options
from unshard.pipeline.record import Description
from unshard.pipeline.target import Target, synthesize
from unshard.sources import locate
from unshard.sources.checkpoint import Checkpoint
from unshard.sources.settings import Supplied
from unshard.weights import manifests


class Job:
    def __init__(
        self, source: str, options: Options, near: Path | None = None, needs_tokenizer: bool = True
    ) -> None:
        """Decompressed data goes on the disk of `near`, since /tmp is often small or in memory."""
        folder = near and next(path for path in (near, *near.parents) if path.is_dir())
        self.source = open_place(source, Scratch(folder))
        self.options = options
        self._needs_tokenizer = needs_tokenizer

    @cached_property
    def checkpoint(self) -> Checkpoint:
        with progress.step("load"):
            fallback = given_config.as_training_settings(given_config.read(self.options))
            return locate.load(self.source, Supplied(self.options.set, fallback))

    @cached_property
    def target(self) -> Target:
        checkpoint = self.checkpoint
        with progress.step("config"):
            return synthesize(checkpoint, self.options, self._needs_tokenizer)

    def source_manifest(self) -> Iterator[manifests.Row]:
        return manifests.source_manifest(self.checkpoint.inventory, self.target.plan)

    def target_manifest(self) -> Iterator[manifests.Row]:
        return manifests.target_manifest(self.target.plan)

    @cached_property
    def fingerprint(self) -> str:
        """Free once the weights have been copied, or where the container stores checksums."""
        return self.target.digest(lambda storage: storage.checksum())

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
            parameters=target.plan.parameters,
            dtype=target.plan.dtype,
            weight_bytes=target.plan.nbytes,
            has_tokenizer=target.exports_tokenizer,
            unknown_settings=self.checkpoint.unknown_settings,
            notes=target.notes,
        )
