"""The main flow: six tasks from a checkpoint to a registered model."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from prefect import flow, get_run_logger
from prefect.runtime import flow_run

from unshard.containers.place import open_place
from unshard.errors import ParityFailure, Refusal
from unshard.flows import cluster
from unshard.pipeline.conversion import Conversion, OwnFolder, Result
from unshard.pipeline.params import Params
from unshard.privacy import without_credentials
from unshard.registry.address import as_name, require_name
from unshard.sources.steps import run_name
from unshard.tasks.config import synthesize_config
from unshard.tasks.load import load
from unshard.tasks.parity import check_parity
from unshard.tasks.register import register
from unshard.tasks.remap import remap_weights
from unshard.tasks.tokenizer import export_tokenizer

if TYPE_CHECKING:
    from unshard.registry.store import Version


@dataclass(frozen=True)
class Outcome:
    result: Result
    version: "Version"


def _title() -> str:
    """The end of the source's path, in the characters that Prefect takes for a run's name."""
    parts = PurePosixPath(without_credentials(flow_run.parameters["source"])).parts[-2:]
    return re.sub(r"[/%&<>]", "-", " ".join(parts))


@flow(name="unshard-convert", flow_run_name=_title, persist_result=False)
def convert_and_register(
    source: str,
    name: str | None = None,
    out: str | None = None,
    options: dict[str, Any] | None = None,
    folder: str = ".",
) -> Outcome:
    """Converts a checkpoint, proves the result and registers it.

    Without `options`, a `name` that params.yaml in `folder` lists gets the options given there.
    """
    params = Params(folder)
    source = params.resolve(source)
    name = name or as_name(run_name(open_place(source)))
    require_name(name)
    options = params.listed_options(name) if options is None else options
    destination = params.resolve(out) if out else OwnFolder(params.folder / "models", name)
    existed = open_place(source).exists()
    try:
        with Conversion(source, destination, params.options(options), params.folder) as conversion:
            return _run_tasks(conversion, name, params)
    except (Refusal, OSError):
        if existed and not open_place(source).exists():
            raise Refusal(f"{source} was deleted while it was being converted.") from None
        raise


def _run_tasks(conversion: Conversion, name: str, params: Params) -> Outcome:
    load(conversion)
    synthesize_config(conversion)
    remap_weights(conversion, cluster.shard_spreader(conversion))
    export_tokenizer(conversion)
    try:
        check_parity(conversion)
    except ParityFailure as failure:
        from unshard.registry.store import Store

        try:
            Store(params).log_failure(name, conversion.record, conversion.verdict, failure.report)
        except OSError as error:  # the verdict must not be lost behind this
            get_run_logger().warning("The failed run could not be logged: %s", error)
        raise
    # Registering can fail and a rename hardly can, so OUT appears last.
    version = register(conversion, name, params)
    return Outcome(conversion.publish(), version)
