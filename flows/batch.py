"""Several models. One that fails does not stop the others."""

from typing import Any

from prefect.futures import wait

from unshard.flows import cluster
from unshard.flows.conversion import convert_and_register
from unshard.flows.discreet import flow
from unshard.pipeline.conversion import Steps
from unshard.pipeline.out import OwnFolder
from unshard.pipeline.params import Model, Params
from unshard.pipeline.release import Result
from unshard.tasks.common import step


def convert_one(model: Model, params: Params, out: str | None) -> Result:
    run = cluster.placed(convert_and_register, params)
    return run(model.source, model.name, out, model.options, str(params.folder))


def attempt(model: Model, params: Params, out: str | None = None) -> Result | Exception:
    try:
        return convert_one(model, params, out)
    except Exception as error:
        return error


def convert_ahead(models: list[Model], params: Params) -> None:
    """On a cluster, several models are built at once."""
    if params.cluster.scheduler and len(models) > 1:
        requests = [(model.source, model.name, model.options) for model in models]
        cluster.placed(convert_on_workers, params)(requests, str(params.folder))


@flow("unshard-batch")
def convert_on_workers(requests: list[tuple[str, str, dict[str, Any]]], folder: str) -> None:
    """Each model is built and proven on one worker. The main flow then finds its folder ready
    and registers it, so that workers need no access to MLflow."""
    wait([convert_model.submit(*request, folder) for request in requests])


@step("convert model")
def convert_model(source: str, name: str, options: dict[str, Any], folder: str) -> None:
    params = Params(folder)
    out = OwnFolder(params.folder / "models", name)
    Steps().run(source, out, params.options(options), params.folder, name)
