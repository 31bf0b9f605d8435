"""The main flow: from a checkpoint to a registered model."""

import logging
import re
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from prefect.runtime import flow_run

from unshard.containers.place import open_place
from unshard.errors import outcome_of
from unshard.flows import cluster, events
from unshard.flows.discreet import flow
from unshard.flows.log import say
from unshard.pipeline.build import write_shards
from unshard.pipeline.conversion import Steps
from unshard.pipeline.out import OwnFolder
from unshard.pipeline.params import Params
from unshard.pipeline.release import Result
from unshard.privacy import without_credentials
from unshard.registry import logging_failure, open_store
from unshard.registry.address import as_name, require_name
from unshard.registry.caller import Caller, active_mlflow_run
from unshard.sources.steps import model_name
from unshard.tasks.common import chained
from unshard.tasks.config import synthesize_config
from unshard.tasks.evaluate import evaluate
from unshard.tasks.load import load
from unshard.tasks.parity import check_parity
from unshard.tasks.register import register
from unshard.tasks.remap import remap_weights
from unshard.tasks.tokenizer import export_tokenizer


def _title() -> str:
    """The end of the source's path, in the characters that Prefect takes for a run's name."""
    parts = PurePosixPath(without_credentials(flow_run.parameters["source"])).parts[-2:]
    return re.sub(r"[/%&<>]", "-", " ".join(parts))


@flow("unshard-convert", flow_run_name=_title)
def convert_and_register(
    source: str,
    name: str | None = None,
    out: str | None = None,
    options: dict[str, Any] | None = None,
    folder: str = ".",
    training_run: str | None = None,
) -> Result:
    """Converts a checkpoint, proves the result and registers it.

    Without `options`, a `name` that params.yaml in `folder` lists gets the options given there.
    `training_run` is the id of an MLflow run, by default the caller's active one.
    """
    params = Params(folder)
    source = params.resolve(source)
    name = name or as_name(model_name(open_place(source)))
    subject = f"{name}, {open_place(source).name}"
    try:
        require_name(name)
        caller = Caller(training_run or active_mlflow_run(), flow_run.id)
        with logging_failure(params, name, source, caller):
            result = _through_tasks(source, name, out, options, params, caller)
    except Exception as error:
        say(f"{subject}: {outcome_of(error)}: {error}", logging.ERROR)
        events.failed(name, source, error)
        raise
    say(f"{subject}: {_summary(result)}")
    events.registered(source, result)
    return result


def _through_tasks(
    source: str,
    name: str,
    out: str | None,
    given: dict[str, Any] | None,
    params: Params,
    caller: Caller,
) -> Result:
    options = params.options(params.listed_options(name) if given is None else given)
    text = params.text(name)
    open_store(params).require_usable()
    destination = params.resolve(out) if out else OwnFolder(params.folder / "models", name)
    workers = cluster.Workers.of_this_flow()
    tasks = Steps(
        load=chained(load),
        plan=chained(synthesize_config),
        remap=partial(
            chained(remap_weights), write=workers.write_shards if workers else write_shards
        ),
        finish=chained(export_tokenizer),
        prove=partial(chained(check_parity), spread=workers.check_layers if workers else None),
        evaluate=partial(chained(evaluate), name=name, params=params),
        publish=partial(chained(register), name=name, params=params, caller=caller),
    )
    return tasks.run(source, destination, options, params.folder, name, text)


def _summary(result: Result) -> str:
    version = result.version
    assert version is not None
    facts = ["unproven"] if result.verdict.proof == "none" else []
    facts += [f"loss {result.evaluation.loss:.4f}"] if result.evaluation else []
    line = f"{'' if version.is_new else 'already '}registered as {version.uri}"
    return " ".join([", ".join([line, *facts, *version.aliases]) + ".", *result.notes])
