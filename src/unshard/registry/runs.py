"""Starts MLflow runs, in the experiment that params.yaml names."""

from typing import Any

from mlflow.entities import Param

from unshard.errors import UsageError
from unshard.pipeline.params import FILE, Params
from unshard.registry.address import ARTIFACTS, tracking_uri

# Opens the experiment with its runs and charts, not with the pages for traces.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


def require_experiment(client: Any, params: Params) -> Any:
    """None if there is none yet."""
    found = client.get_experiment_by_name(params.registry.experiment)
    if found and found.lifecycle_stage == "deleted":
        restore = f"mlflow experiments restore --experiment-id {found.experiment_id}"
        raise UsageError(
            f"The MLflow experiment {found.name!r} was deleted. Set another registry.experiment "
            f"in {FILE}, or run `{restore}` with MLFLOW_TRACKING_URI={tracking_uri(params.folder)}"
        )
    return found


def start(
    client: Any, params: Params, name: str, title: str, tags: dict[str, str], **settings: object
) -> Any:
    """The model's name is a parameter, by which its runs are found again."""
    if found := require_experiment(client, params):
        experiment = found.experiment_id
    else:
        is_local = tracking_uri(params.folder).startswith("sqlite:")
        local = (params.folder / ARTIFACTS).as_uri() if is_local else None
        experiment = client.create_experiment(params.registry.experiment, local, _EXPERIMENT_TAGS)
    run = client.create_run(experiment, run_name=title, tags=tags).info
    given = {key: str(value) for key, value in settings.items() if value is not None}
    client.log_batch(
        run.run_id, params=[Param(*pair) for pair in (given | {"model": name}).items()]
    )
    return run
