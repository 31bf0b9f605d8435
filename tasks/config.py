"""Step 2: chooses the class, and makes the config and the plan."""

from unshard.pipeline import planning
from unshard.pipeline.planning import Loaded, Planned
from unshard.tasks.common import show_table, step


@step("config synthesis")
def synthesize_config(loaded: Loaded) -> Planned:
    planned = planning.plan(loaded)
    rows = ({"key": key, **entry} for key, entry in planned.origins.items())
    show_table("config", "Config values and their origins", rows)
    return planned
