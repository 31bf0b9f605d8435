"""The steps that write: weights, tokenizer, then the configs and the record."""

from collections.abc import Callable

import unshard
from unshard.containers.place import open_place
from unshard.containers.storage import Storage
from unshard.pipeline import progress, record
from unshard.pipeline.job import Job
from unshard.pipeline.record import Record, write_json
from unshard.pipeline.workspace import Workspace
from unshard.weights import copies, writer
from unshard.weights.plan import Shard

# Writes the named shards somewhere else, such as on a cluster, and returns their checksums.
Elsewhere = Callable[[list[str], str], dict[str, int]]


def remap(job: Job, workspace: Workspace, elsewhere: Elsewhere | None = None) -> dict[str, int]:
    """Returns the CRC-32 of each shard."""
    plan = job.target.plan
    with progress.step("remap") as advance:
        copies.require_equal(plan.copies)
        key = resume_key(job)
        written = workspace.resume(plan.shards, key)
        writer.verify_source([shard for shard in plan.shards if shard.file in written])
        shards = [shard for shard in plan.shards if shard.file not in written]
        workspace.require_space(sum(shard.size for shard in shards))
        if elsewhere:
            return written | elsewhere([shard.file for shard in shards], key)
        return written | write_shards(job, shards, workspace, key, advance)


def write_shards(
    job: Job, shards: list[Shard], workspace: Workspace, key: str, advance: Callable[[float], None]
) -> dict[str, int]:
    written: dict[str, int] = {}

    def finished(file: str, checksum: int) -> None:
        workspace.mark_finished(key, file, checksum)
        written[file] = checksum

    total = max(1, sum(shard.size for shard in shards))
    read_again = not job.options.no_parity
    writer.write_shards(shards, workspace.model, finished, lambda n: advance(n / total), read_again)
    return written


def resume_key(job: Job) -> str:
    """Like the fingerprint, but known before the copy: a file's size and time may stand in."""

    def identify(storage: Storage) -> object:
        return storage.stored_checksum() or (storage.blob.name, storage.blob.file.stamp)

    return job.target.digest(identify)


def export_tokenizer(job: Job, workspace: Workspace) -> None:
    with progress.step("tokenizer"):
        if job.target.tokenizer and job.target.exports_tokenizer:
            job.target.tokenizer.write(workspace.model)


def write_record(job: Job, workspace: Workspace, shard_checksums: dict[str, int]) -> Record:
    folder, target = workspace.model, job.target
    write_json(folder / "config.json", target.config)
    if target.generation_config is not None:
        write_json(folder / "generation_config.json", target.generation_config)
    if len(target.plan.shards) > 1:
        index = {
            "metadata": {"total_size": sum(output.nbytes for output in target.plan.outputs)},
            "weight_map": {row["key"]: row["file"] for row in job.target_manifest()},
        }
        write_json(folder / "model.safetensors.index.json", index)
    small = [p.name for p in folder.iterdir() if p.is_file() and p.name not in shard_checksums]
    files = shard_checksums | record.checksums(open_place(folder), small)
    write_json(folder / record.ORIGINS, job.origins)
    record.write_manifest(folder / record.SOURCE_MANIFEST, job.source_manifest())
    record.write_manifest(folder / record.TARGET_MANIFEST, job.target_manifest())
    written = Record(
        **vars(job.description),
        fingerprint=job.fingerprint,
        files=dict(sorted(files.items())),
        unshard_version=unshard.__version__,
    )
    written.write(folder)
    return written
