"""The main flow: six tasks from a checkpoint to a registered model."""

import re
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from prefect.runtime import flow_run

from unshard.containers.place import open_place
from unshard.flows import cluster
from unshard.flows.discreet import flow
from unshard.pipeline.conversion import Steps
from unshard.pipeline.out import OwnFolder
from unshard.pipeline.params import Params
from unshard.pipeline.release import Result
from unshard.privacy import without_credentials
from unshard.registry.address import as_name, require_name
from unshard.sources.steps import model_name
from unshard.tasks.common import chained
from unshard.tasks.config import synthesize_config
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
) -> Result:
    """Converts a checkpoint, proves the result and registers it.

    Without `options`, a `name` that params.yaml in `folder` lists gets the options given there.
    """
    params = Params(folder)
    source = params.resolve(source)
    name = name or as_name(model_name(open_place(source)))
    require_name(name)
    options = params.listed_options(name) if options is None else options
    destination = params.resolve(out) if out else OwnFolder(params.folder / "models", name)
    tasks = Steps(
        load=chained(load),
        plan=chained(synthesize_config),
        remap=partial(chained(remap_weights), write=cluster.shard_writer()),
        finish=chained(export_tokenizer),
        prove=partial(chained(check_parity), name=name, params=params),
        publish=partial(chained(register), name=name, params=params),
    )
    return tasks.run(source, destination, params.options(options), params.folder)
