"""Step 3: writes the weights."""

from pathlib import Path
from typing import Any

from unshard.errors import Refusal
from unshard.pipeline import build, identity, planning
from unshard.pipeline.build import Remapped, ShardWriter
from unshard.pipeline.options import Options
from unshard.pipeline.out import Out
from unshard.pipeline.planning import Planned
from unshard.pipeline.workspace import Workspace
from unshard.tasks.common import progress_bar, show_table, step


@step("weight remap")
def remap_weights(planned: Planned, out: Out, write: ShardWriter) -> Remapped:
    with progress_bar("remap"):
        remapped = build.remap(planned, out, write)
    columns = ("key", "shape", "source_key", "how")
    rows = ({column: row[column] for column in columns} for row in planned.target_manifest())
    show_table("key-mapping", "Key mapping", rows)
    return remapped


@step("write shard")
def write_shard(source: str, options: dict[str, Any], root: str, file: str) -> tuple[str, int]:
    """Runs on a worker, which makes a plan of its own. Returns the recipe and the checksum."""
    if not Path(root).is_dir():
        raise Refusal(
            f"A worker cannot see {root}. Workers need the file system that OUT is built on."
        )
    planned = planning.plan(
        planning.load(planning.open_source(source, Path(root)), Options(**options))
    )
    shards = [shard for shard in planned.target.plan.shards if shard.file == file]
    written = build.write_shards(planned, shards, Workspace(Path(root)))
    return identity.recipe(shards), written.get(file, 0)
