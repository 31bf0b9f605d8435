"""`unshard.run`: the flow from Python, with `convert`'s keywords."""

import os
from contextlib import nullcontext
from typing import Unpack

from prefect.context import FlowRunContext, TaskRunContext

from unshard.flows.batch import convert_one
from unshard.flows.server import prefect_api
from unshard.pipeline import proof
from unshard.pipeline.api import Address, Keywords
from unshard.pipeline.options import Options
from unshard.pipeline.params import Model, Params
from unshard.pipeline.release import Result


def run(
    source: Address,
    out: Address | None = None,
    *,
    name: str | None = None,
    **options: Unpack[Keywords],
) -> Result:
    """Converts, proves, evaluates and registers SOURCE, as `unshard run` does.

    Called from a flow, it is a subflow. It reads params.yaml in the working folder, and raises
    what `convert` raises.
    """
    params, typed = Params(), vars(Options(**options))  # type: ignore[arg-type]
    given = params.layered(params.listed_options(name), {key: typed[key] for key in options})
    is_in_a_flow = FlowRunContext.get() or TaskRunContext.get()
    needed = proof.modules(params.options(given))
    with nullcontext() if is_in_a_flow else prefect_api(needed=needed):
        model = Model(name or "", os.fspath(source), given)
        return convert_one(model, params, os.fspath(out) if out else None)
