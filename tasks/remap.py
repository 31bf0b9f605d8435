"""Step 3: writes the weights."""

from unshard.pipeline import build
from unshard.pipeline.build import Remapped, ShardWriter
from unshard.pipeline.out import Out
from unshard.pipeline.planning import Planned
from unshard.tasks.common import progress_bar, show_table, step


@step("weight remap")
def remap_weights(planned: Planned, out: Out, write: ShardWriter) -> Remapped:
    with progress_bar("remap"):
        remapped = build.remap(planned, out, write)
    show_table("key-mapping", "Key mapping", planned.key_mapping)
    return remapped
