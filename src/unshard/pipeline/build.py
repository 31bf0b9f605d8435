"""The steps that write: `remap` the weights, then `finish` the folder around them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import unshard
from unshard.pipeline import progress, proof, record, slow_imports
from unshard.pipeline.contents import Contents
from unshard.pipeline.destination import Destination
from unshard.pipeline.out import Out
from unshard.pipeline.planning import Planned
from unshard.pipeline.record import Record, write_json
from unshard.pipeline.workspace import Workspace
from unshard.weights import copies, schema_check, writer
from unshard.weights.plan import Shard

# Puts these shards into the workspace, and returns the CRC-32 of each.
ShardWriter = Callable[[Planned, list[Shard], Workspace], dict[str, int]]


@dataclass(frozen=True)
class Remapped:
    planned: Planned
    out: Out
    weights: dict[str, int]  # the CRC-32 of each shard that was written
    reused: tuple[Destination, Contents] | None  # instead, if OUT already holds this conversion


@dataclass(frozen=True)
class Built(Remapped):
    record: Record

    def local_folder(self) -> Path:
        """Holds the record's files, whether or not they are published yet."""
        if self.reused:
            return self.reused[0].local_copy(self.out.workspace, self.record.own_files)
        return self.out.workspace.model


def write_shards(
    planned: Planned, shards: list[Shard], workspace: Workspace, keep_cached: bool = False
) -> dict[str, int]:
    by_file, written = {shard.file: shard for shard in shards}, {}

    def finished(file: str, checksum: int) -> None:
        workspace.mark_finished(file, by_file[file].recipe, checksum)
        written[file] = checksum

    def advance(done: int) -> None:
        progress.advance("remap", done / total)

    total = max(1, sum(shard.size for shard in shards))
    will_prove = not planned.options.no_parity
    with slow_imports.meanwhile(*proof.modules(planned.options)):
        planned.download(spare_bytes=total)
        writer.write_shards(
            shards, workspace.model, finished, advance, keep_cached or will_prove, will_prove
        )
    return written


def remap(planned: Planned, out: Out, write: ShardWriter = write_shards) -> Remapped:
    proof.require_usable(planned.options)
    if reused := out.reusable():
        return Remapped(planned, out, {}, reused)
    plan, workspace = planned.target.plan, out.workspace
    with (
        progress.step("remap"),
        schema_check.meanwhile(planned.source_manifest(), planned.target_manifest()),
    ):
        copies.require_equal(plan.copies)
        kept = workspace.resume(plan.shards)
        writer.verify_source([shard for shard in plan.shards if shard.file in kept])
        missing = [shard for shard in plan.shards if shard.file not in kept]
        workspace.require_space(sum(shard.size for shard in missing))
        weights = kept | write(planned, missing, workspace)
    return Remapped(planned, out, weights, None)


def finish(remapped: Remapped) -> Built:
    """Writes the tokenizer, the configs and the record."""
    if remapped.reused and (earlier := remapped.reused[1].record):
        return Built(**vars(remapped), record=earlier)
    planned, folder = remapped.planned, remapped.out.workspace.model
    with progress.step("tokenizer"):
        for name, data in planned.small_files.items():
            (folder / name).write_bytes(data)
        write_json(folder / record.ORIGINS, planned.origins)
        record.write_manifest(folder / record.SOURCE_MANIFEST, planned.source_manifest())
        record.write_manifest(folder / record.TARGET_MANIFEST, planned.target_manifest())
        written = Record(
            **vars(planned.description),
            fingerprint=planned.fingerprint,
            base_fingerprint=planned.base_fingerprint,
            weights_recipe=planned.weights_recipe,
            files=dict(sorted((remapped.weights | planned.small_checksums).items())),
            unshard_version=unshard.__version__,
        )
        written.write(folder)
    return Built(**vars(remapped), record=written)
