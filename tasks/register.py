"""Step 6: the MLflow run and model version."""

from typing import TYPE_CHECKING

from unshard.pipeline.conversion import Conversion
from unshard.pipeline.params import Params
from unshard.tasks.common import show_text, step

if TYPE_CHECKING:
    from unshard.registry.store import Version


@step("MLflow registration")
def register(conversion: Conversion, name: str, params: Params) -> "Version":
    from unshard.registry.store import Store  # a refusal should not wait for MLflow's import

    source, record, verdict = str(conversion.job.source), conversion.record, conversion.verdict
    version = Store(params).register(name, source, record, verdict, conversion.finished_folder)
    show_text(
        "model-version", "Registered" if version.is_new else "Already registered", version.uri
    )
    return version
