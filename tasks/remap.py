"""Step 3: writes the weights."""

from pathlib import Path
from typing import Any

from unshard.errors import Refusal
from unshard.pipeline import build
from unshard.pipeline.conversion import Conversion
from unshard.pipeline.job import Job
from unshard.pipeline.options import Options
from unshard.pipeline.workspace import Workspace
from unshard.tasks.common import progress_bar, show_table, step


@step("weight remap")
def remap_weights(conversion: Conversion, elsewhere: build.Elsewhere | None) -> None:
    with progress_bar("remap"):
        conversion.remap(elsewhere)
    columns = ("key", "shape", "source_key", "how")
    rows = [{column: row[column] for column in columns} for row in conversion.job.target_manifest()]
    show_table("key-mapping", "Key mapping", rows)


@step("write shard")
def write_shard(source: str, options: dict[str, Any], root: str, file: str, key: str) -> int:
    """Runs on a worker, which makes the same plan from the same source."""
    if not Path(root).is_dir():
        raise Refusal(
            f"A worker cannot see {root}. Workers need the file system that OUT is built on."
        )
    job = Job(source, Options(**options), near=Path(root))
    if build.resume_key(job) != key:
        raise Refusal("A worker sees another checkpoint, or runs another version of unshard.")
    shards = [shard for shard in job.target.plan.shards if shard.file == file]
    return build.write_shards(job, shards, Workspace(Path(root)), key, lambda _: None)[file]
