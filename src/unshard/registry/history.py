"""What has become of a model's steps, as its versions and its runs tell it."""

from typing import Any

from unshard.evaluation.result import Evaluation
from unshard.evaluation.text import Text
from unshard.pipeline.params import Params
from unshard.registry import failures, labels, provenance, queries, retention
from unshard.registry.address import NEWEST
from unshard.registry.alias import Alias
from unshard.registry.curve import Curve
from unshard.registry.furthest import ABANDONED
from unshard.registry.outcomes import History, StepStatus


def model_names(client: Any, params: Params) -> list[str]:
    runs = queries.runs(client, params.registry.experiment, None)
    ours = (run for run in runs if "fingerprint" in run.data.tags or failures.is_open(run))
    return list(dict.fromkeys(run.data.params["model"] for run in ours))


def read(client: Any, params: Params, name: str, text: Text | None) -> History:
    model, versions = queries.model(client, name), queries.versions(client, name)
    runs = {r.info.run_id: r for r in queries.runs(client, params.registry.experiment, name)}
    holders = {alias: int(number) for alias, number in (model.aliases if model else {}).items()}
    own = {NEWEST, params.registry.alias} & holders.keys()
    pinned = {alias for alias in own if Alias(client, model, alias, versions).is_pinned}
    curve, steps = text and Curve(client, params, name, text), []
    for version in filter(queries.is_ours, versions):
        run = runs.pop(version.run_id, None) or queries.run_of(client, version)
        aliases = sorted(alias for alias, n in holders.items() if n == int(version.version))
        if curve:
            loss = found.loss if isinstance(found := curve.of(version), Evaluation) else None
        else:
            loss = run.data.metrics.get(labels.LOSS) if run else None
        outcome, cause = _of_version(version.tags)
        steps.append(
            StepStatus(
                name,
                queries.step_of(version.tags),
                provenance.source_of(run),
                outcome,
                cause,
                version=int(version.version),
                aliases=aliases,
                pinned=[alias for alias in aliases if alias in pinned],
                loss=loss,
                fingerprint=version.tags["fingerprint"],
                is_proven=queries.is_proven(version),
            )
        )
    tries = [status for run in runs.values() if (status := _without_version(name, run))]
    gone = [status for status in tries if status.fingerprint]
    # Of a step that was tried several times, the last word counts.
    others = {(status.step, status.source): status for status in tries}
    held = {(status.step, status.source) for status in steps}
    steps += (s for key, s in others.items() if not (s.fingerprint and key in held))
    return History(steps, gone, model.creation_timestamp if model else None)


def _of_version(tags: dict[str, str]) -> tuple[str, str | None]:
    if tags.get("verdict") == queries.DAMAGED:
        return "damaged", "Its files in the registry have changed."
    if tags.get("verdict") != "passed":
        return "registered", "It is unproven."
    return "registered", "Its run was rolled back past it." if ABANDONED in tags else None


def _without_version(name: str, run: Any) -> StepStatus | None:
    tags = run.data.tags
    known = name, queries.step_of(tags), provenance.source_of(run)
    if failures.is_open(run):
        return StepStatus(*known, tags[failures.OUTCOME], tags.get(failures.CAUSE))
    if run.info.status != "FINISHED" or "fingerprint" not in tags:
        return None
    is_removed = retention.REMOVED in tags
    return StepStatus(
        *known,
        "removed" if is_removed else "deleted",
        "registry.keep removed its version." if is_removed else "Its version is gone.",
        loss=run.data.metrics.get(labels.LOSS),
        fingerprint=tags["fingerprint"],
        is_proven=tags.get("verdict") == "passed",
    )
