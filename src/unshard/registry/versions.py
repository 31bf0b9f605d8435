"""Finds the version that holds a model, or creates it."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlflow.entities import LoggedModelOutput
from mlflow.exceptions import MlflowException

from unshard.parity.verdict import PROOFS
from unshard.pipeline import recognition
from unshard.pipeline.params import Params
from unshard.pipeline.record import Record
from unshard.pipeline.release import Proven
from unshard.registry import furthest, labels, package, queries, runs, versioning
from unshard.registry.caller import Caller
from unshard.registry.provenance import Provenance
from unshard.registry.stored import StoredModel
from unshard.sources.standing import Standing


def is_whole(version: Any) -> bool:
    return queries.is_ours(version) and version.tags.get("verdict") != queries.DAMAGED


def mark_damaged(client: Any, version: Any) -> None:
    client.set_model_version_tag(version.name, version.version, "verdict", queries.DAMAGED)
    labels.renew_lead(client, client.get_model_version(version.name, version.version), None)


def alike(
    client: Any, params: Params, name: str, record: Record
) -> Iterator[tuple[Any, StoredModel, Record | None]]:
    """The versions whose record lists this model's files, or cannot be read. Oldest first."""
    for version in filter(is_whole, queries.versions(client, name)):
        tags = version.tags
        is_near = tags["fingerprint"] == record.fingerprint or queries.step_of(tags) == record.step
        if is_near and tags.get("size_bytes") == str(record.weight_bytes):
            stored = StoredModel.of(client, version, params.folder)
            if not (listed := stored.record()) or recognition.behaves_alike(listed, record):
                yield version, stored, listed


def find_or_create(
    client: Any,
    params: Params,
    name: str,
    proven: Proven,
    standing: Standing,
    base: str | None,
    caller: Caller,
) -> tuple[Any, bool]:
    """With whether it is new. `base` is the address of an adapter's."""
    enough = list(PROOFS)[list(PROOFS).index(proven.verdict.proof) :]

    def twin(below: float = float("inf")) -> Any:
        for version, stored, listed in alike(client, params, name, proven.record):
            tags = version.tags
            if (
                int(version.version) < below
                and tags["proof"] in enough
                and tags.get("base") == base
            ):
                if listed and stored.is_intact(listed):
                    return version
                mark_damaged(client, version)
        return None

    if found := twin():
        return found, False
    created = _create(client, params, name, proven, standing, base, caller)
    # The lock holds on one machine. Between machines, the lower number wins.
    if found := twin(below=int(created.version)):
        client.delete_model_version(name, created.version)
        client.set_terminated(created.run_id, "KILLED")
    return found or created, not found


def _create(
    client: Any,
    params: Params,
    name: str,
    proven: Proven,
    standing: Standing,
    base: str | None,
    caller: Caller,
) -> Any:
    record, verdict, folder = proven.record, proven.verdict, proven.local_folder()
    origin = Provenance(client, standing.place, caller, proven)
    tags = (
        labels.tags(record, verdict)
        | {"fingerprint": record.fingerprint}
        | ({"base": base} if base else {})
        | versioning.tags(str(standing.place))
    )
    settings = tags | {"tolerance": verdict.tolerance, "device": verdict.device}
    title, run_tags = labels.title(name, record.step), tags | furthest.run_tags(standing)
    run, status = runs.start(client, params, name, title, run_tags, **settings), "FAILED"
    try:
        for report in (name for name in record.reports if name.startswith("conversion/")):
            client.log_artifact(run.run_id, str(folder / report), "conversion")
        client.log_inputs(run.run_id, origin.inputs)
        model = client.create_logged_model(
            run.experiment_id, re.sub(r"[^\w-]", "_", name), run.run_id
        )
        client.log_outputs(run.run_id, [LoggedModelOutput(model.model_id, record.step or 0)])
        values = verdict.metrics() | origin.figures
        client.log_batch(run.run_id, metrics=labels.metrics(values, record.step, model.model_id))
        with tempfile.TemporaryDirectory() as stage:
            package.write(Path(stage), folder, name, record, run.run_id, model.model_id, base)
            client.log_model_artifacts(model.model_id, stage)
        StoredModel(model.artifact_location, params.folder).write(folder, record.own_files)
        client.finalize_logged_model(model.model_id, "READY")
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        # The version comes last and in one call, so a crash leaves none or a whole one.
        version = client.create_model_version(
            name,
            model.model_uri,
            run.run_id,
            tags=tags,
            description=labels.description(proven, run, origin.lines),
            model_id=model.model_id,
        )
        status = "FINISHED"
        return version
    finally:
        client.set_terminated(run.run_id, status)
