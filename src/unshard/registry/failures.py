"""The MLflow run that a failed step leaves."""

from pathlib import Path
from typing import Any

from unshard.containers.place import open_place
from unshard.errors import ParityFailure, cause_of, outcome_of
from unshard.pipeline.params import Params
from unshard.registry import labels, provenance, queries, runs
from unshard.registry.caller import Caller
from unshard.sources.standing import meant_save

OUTCOME, CAUSE = "outcome", "cause"  # its tags
SETTLED = "unshard.settled"  # a tag, once the step has been registered after all


def log(
    client: Any, params: Params, name: str, source: str, error: Exception, caller: Caller
) -> None:
    save, step = meant_save(open_place(source))
    cause = cause_of(error)
    tags = {} if step is None else {"training_step": str(step)}
    if gate := error if isinstance(error, ParityFailure) else None:
        tags |= labels.tags(gate.about, gate.verdict)
    note = f"{outcome_of(error).capitalize()}: {labels.as_code(cause)}"
    tags |= {OUTCOME: outcome_of(error), CAUSE: cause, "mlflow.note.content": note}
    run_id = runs.start(client, params, name, labels.title(name, step), tags).run_id
    try:
        client.log_inputs(run_id, provenance.Provenance(client, save, caller, None).inputs)
        if gate:
            client.log_batch(run_id, metrics=labels.metrics(gate.verdict.metrics(), step))
        if gate and gate.report:
            client.log_text(run_id, Path(gate.report).read_text("utf-8"), "conversion/report.html")
    finally:
        client.set_terminated(run_id, "FAILED")


def is_open(run: Any) -> bool:
    tags = run.data.tags
    return OUTCOME in tags and SETTLED not in tags and not queries.is_deleted(run)


def settle(client: Any, params: Params, name: str, saves: set[str]) -> None:
    """By their names, since the folder above them may have moved."""
    failed = queries.runs(client, params.registry.experiment, name, "status = 'FAILED'")
    for run in filter(is_open, failed):
        if Path(provenance.source_of(run) or "").name in saves:
            client.set_tag(run.info.run_id, SETTLED, "true")
