"""What MLflow's pages say about a run and a version."""

import re
from typing import Any

from mlflow.entities import Metric
from mlflow.utils.time import get_current_time_millis

from unshard.parity.verdict import PROOFS, Verdict
from unshard.pipeline.record import Description
from unshard.pipeline.release import Proven
from unshard.registry import queries

LOSS = "loss"
SHOWN = "unshard.loss_is_on"  # a run's tag: the digest of the text behind its latest loss
_VERDICTS = {"passed": "parity passed", "unproven": "unproven", queries.DAMAGED: "damaged"}
_LEAD = re.compile(rf"(?i)(step \d+, )?(loss [\d.]+, )?({'|'.join(_VERDICTS.values())})\.\n\n")


def title(name: str, step: int | None) -> str:
    return name if step is None else f"{name}, step {step}"


def metrics(values: dict[str, float], step: int | None, model_id: str | None = None) -> list[Any]:
    now = get_current_time_millis()
    return [Metric(key, value, now, step or 0, model_id=model_id) for key, value in values.items()]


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


def description(proven: Proven, run: Any, lineage: list[str]) -> str:
    """The list of versions shows only its start."""
    record, verdict = proven.record, proven.verdict
    parity = "It was converted without the parity check."
    if verdict.proof != "none":
        parity = f"It {PROOFS[verdict.proof]}, within {verdict.largest_error:.1e}."
    report = run_page(run.experiment_id, run.run_id, "/artifacts/conversion/report.html")
    what = f"An adapter for {record.architecture}" if record.is_adapter else record.architecture
    base = f" Base: {record.base}." if record.base else ""
    return (
        _lead(tags(record, verdict), proven.evaluation.loss if proven.evaluation else None)
        + f"{what} with {record.parameters:,} parameters in {record.dtype}, from "
        f"{record.source_format}.{base} {parity} [Report]({report})\n"
        + "".join(f"\n- {line}" for line in lineage)
    )


def renew_lead(client: Any, version: Any, loss: float | None) -> None:
    """The rest of the description stays, since people may have added to it."""
    old = version.description or ""
    new = _lead(version.tags, loss) + old[match.end() if (match := _LEAD.match(old)) else 0 :]
    if new != old:
        client.update_model_version(version.name, version.version, new)


def _lead(tags: dict[str, str], loss: float | None) -> str:
    parts = [] if (step := queries.step_of(tags)) is None else [f"step {step}"]
    parts += [] if loss is None else [f"loss {loss:.4f}"]
    return ", ".join([*parts, _VERDICTS.get(tags["verdict"], "unproven")]).capitalize() + ".\n\n"


def run_page(experiment_id: str, run_id: str, part: str = "") -> str:
    """Without the query, MLflow opens it among its pages for traces."""
    return f"#/experiments/{experiment_id}/runs/{run_id}{part}?workflowType=machine_learning"


def as_code(text: str) -> str:
    """In Markdown, whatever it holds."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * (len(fence) > 1)
    return f"{fence}{space}{' '.join(text.splitlines())}{space}{fence}"
