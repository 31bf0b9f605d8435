"""Step 1: finds the checkpoint, and reads its metadata."""

from unshard.containers.place import Place
from unshard.pipeline import planning
from unshard.pipeline.options import Options
from unshard.pipeline.planning import Loaded
from unshard.tasks.common import show_text, step


@step("load")
def load(source: Place, options: Options) -> Loaded:
    loaded = planning.load(source, options)
    checkpoint = loaded.checkpoint
    at_step = "" if checkpoint.step is None else f", step {checkpoint.step}"
    roles = len(checkpoint.inventory.parameters)
    show_text("source", "Source", f"{checkpoint.format}{at_step}: {roles:,} tensors.")
    return loaded
