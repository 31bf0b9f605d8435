"""Step 2: chooses the class, and makes the config and the plan."""

from unshard.pipeline.conversion import Conversion
from unshard.tasks.common import show_table, step


@step("config synthesis")
def synthesize_config(conversion: Conversion) -> None:
    conversion.configure()
    rows = [{"key": key, **entry} for key, entry in conversion.job.origins.items()]
    show_table("config", "Config values and their origins", rows)
