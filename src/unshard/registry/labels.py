"""What MLflow's pages say about a run and a version."""

from typing import Any

from mlflow.entities import Metric
from mlflow.utils.time import get_current_time_millis

from unshard.parity.verdict import PROOFS, Verdict
from unshard.pipeline.record import Description, Record

# Opens the experiment with its runs and charts, not with the pages for traces.
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


def metrics(about: Description, verdict: Verdict, model_id: str | None = None) -> list[Metric]:
    now, step = get_current_time_millis(), about.step or 0
    return [
        Metric(key, value, now, step, model_id=model_id) for key, value in verdict.metrics().items()
    ]


def tags(about: Description, verdict: Verdict) -> dict[str, str]:
    tags = {
        "source_format": about.source_format,
        "training_step": about.step,
        "architecture": about.architecture,
        "parameters": about.parameters,
        "size_bytes": about.weight_bytes,
        "dtype": about.dtype,
        "verdict": verdict.outcome,
        "proof": verdict.proof,
    }
    return {key: str(value) for key, value in tags.items() if value is not None}


def description(record: Record, verdict: Verdict, run: Any) -> str:
    step = "" if record.step is None else f", step {record.step}"
    parity = "**Unproven**: converted without the parity check."
    if verdict.proof != "none":
        parity = f"**Parity passed**: it {PROOFS[verdict.proof]}."
        parity += f" Largest relative error: {verdict.largest_error:.1e}."
    report = f"#/experiments/{run.experiment_id}/runs/{run.run_id}/artifacts/conversion/report.html"
    what = f"An adapter for {record.architecture}" if record.is_adapter else record.architecture
    base = f" Base: {record.base}." if record.base else ""
    return (
        f"{what} with {record.parameters:,} parameters in {record.dtype}, from "
        f"{record.source_format}{step}.{base}\n\n{parity} [Report]({report})"
    )
