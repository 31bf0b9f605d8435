"""`unshard step`: one DVC stage of one model."""

import os
import sys
from contextlib import nullcontext
from dataclasses import replace

from unshard.cli import display
from unshard.pipeline import slow_imports
from unshard.pipeline.params import Params
from unshard.pipeline.release import Proven, Version
from unshard.pipeline.stages import Stages
from unshard.registry import address, logging_failure, open_store
from unshard.registry.caller import Caller, active_mlflow_run


def run(stage: str, name: str) -> None:
    params, caller = Params(), Caller(active_mlflow_run())
    address.require_name(name)
    address.require_alias(params.registry.alias)
    stages = Stages(params, name)
    # It may run in a copy of the folder, whose registry goes with it, and most are thrown away.
    experiment = os.environ.get("DVC_EXP_NAME")
    source = stages.model.source
    with nullcontext() if experiment else logging_failure(params, name, source, caller):
        if stage == "register":
            _register(stages, params, caller, experiment)
            return
        with display.showing_progress():
            found = getattr(stages, stage)()
    if stage == "parity":
        display.show_verdict(found)
    elif stage == "evaluate" and found:
        display.show_evaluation(found)


def _register(stages: Stages, params: Params, caller: Caller, experiment: str | None) -> None:
    name = stages.model.name

    def register(proven: Proven) -> Version:
        return open_store(params, caller).register(name, proven)

    needed = [] if experiment else address.modules()
    with display.showing_progress(), slow_imports.meanwhile(*needed):
        result = stages.publish(None if experiment else register)
    if experiment:
        note = (
            "A DVC experiment registers nothing. To register this one, run "
            f"`dvc exp apply {experiment}` and `dvc repro`."
        )
        result = replace(result, notes=[*result.notes, note])
    display.show_result(result, stages.model.source)
    if not stages.has_built(result.record):
        print(
            "The build stage was out of date, so this stage converted again. To have DVC "
            "notice that itself, delete dvc.yaml and run `unshard init`.",
            file=sys.stderr,
        )
