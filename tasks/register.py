"""Step 7: the MLflow run and model version, and then OUT."""

from unshard.pipeline import release
from unshard.pipeline.params import Params
from unshard.pipeline.release import Proven, Result, Version
from unshard.registry import open_store
from unshard.registry.caller import Caller
from unshard.tasks.common import show_text, step


@step("MLflow registration")
def register(proven: Proven, name: str, params: Params, caller: Caller) -> Result:
    def add_version(proven: Proven) -> Version:
        version = open_store(params, caller).register(name, proven)
        heading = "Registered" if version.is_new else "Already registered"
        show_text("model-version", heading, " ".join([version.uri, *version.notes]))
        return version

    return release.publish(proven, add_version)
