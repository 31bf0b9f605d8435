"""Step 1: finds the checkpoint, and reads its metadata."""

from unshard.pipeline.conversion import Conversion
from unshard.tasks.common import show_text, step


@step("load")
def load(conversion: Conversion) -> None:
    conversion.load()
    checkpoint = conversion.job.checkpoint
    at_step = "" if checkpoint.step is None else f", step {checkpoint.step}"
    roles = len(checkpoint.inventory.parameters)
    show_text("source", "Source", f"{checkpoint.format}{at_step}: {roles:,} tensors.")
