"""Runs and model versions."""

import re
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mlflow.entities import Param
from mlflow.exceptions import MlflowException

from unshard.errors import UsageError
from unshard.parity.verdict import PROOFS, Verdict
from unshard.pipeline import progress, recognition
from unshard.pipeline.conversion import convert_base
from unshard.pipeline.out import OwnFolder
from unshard.pipeline.params import Params
from unshard.pipeline.record import Description, Record
from unshard.pipeline.release import Proven, Version
from unshard.registry import alias, labels, package, provenance, queries
from unshard.registry.address import ARTIFACTS, require_name, tracking_uri
from unshard.registry.session import session
from unshard.registry.stored import StoredModel
from unshard.sources.standing import Run, Standing, standing

BASE_SUFFIX = "-adapter-base"


class Store:
    def __init__(self, params: Params) -> None:
        self._settings = params.registry
        self._folder = params.folder
        if not re.fullmatch(r"(?!(?i:latest|v\d+)$)[\w-]+", self._settings.alias, re.ASCII):
            raise UsageError(f"MLflow does not take {self._settings.alias!r} as an alias.")

    def has(self, name: str, fingerprint: str) -> bool:
        with session(self._folder) as client:
            return bool(queries.versions(client, name, fingerprint=fingerprint))

    def find(self, name: str, fingerprint: str) -> tuple[Record, dict[str, bytes]] | None:
        """A version's record, and the files by which it is recognised."""
        with session(self._folder) as client:
            for version in queries.versions(client, name, fingerprint=fingerprint):
                stored = self._stored(client, version)
                if record := stored.record():
                    return record, stored.read(recognition.TELLING_FILES)
        return None

    def register(self, name: str, proven: Proven) -> Version:
        """The same files give the same version, unless its proof is weaker than this one."""
        require_name(name)
        base = self._register_base(name, proven) if proven.record.is_adapter else None
        with progress.step("register"), session(self._folder) as client:
            created = None
            if not (version := self._twin(client, name, proven, base)):
                created = self._create(client, name, proven, base)
                # The lock holds on one machine. Between machines, the lower number wins.
                version = (
                    self._twin(client, name, proven, base, below=int(created.version)) or created
                )
                if version is not created:
                    client.delete_model_version(name, created.version)
            held = self._alias(client, name)
            held.offer(version, self._standing(proven))
            number, fingerprint = int(version.version), version.tags["fingerprint"]
            holds = self._settings.alias if held.holder() == number else None
            return Version(name, number, fingerprint, version is created, holds)

    def follow(self, name: str, run: Run) -> int | None:
        """After a rollback, moves the alias back, and returns the version that it went to."""
        with session(self._folder) as client, queries.unless_missing():
            before = (held := self._alias(client, name)).holder()
            held.follow(self._from_here(run))
            return None if held.holder() == before else held.holder()
        return None

    def log_failure(
        self, name: str, about: Description, verdict: Verdict, report: str | None
    ) -> None:
        with session(self._folder) as client:
            run = self._start_run(client, name, about, verdict, labels.tags(about, verdict))
            client.log_batch(run.run_id, metrics=labels.metrics(about, verdict))
            if report:
                client.log_text(
                    run.run_id, Path(report).read_text("utf-8"), "conversion/report.html"
                )
            client.set_terminated(run.run_id, "FAILED")

    def _register_base(self, name: str, adapter: Proven) -> str:
        """All steps of a run find the same version again. Returns its address."""
        out = OwnFolder(self._folder / "models", f"{name}{BASE_SUFFIX}")
        result = convert_base(adapter.planned, out, self._folder, partial(self.register, out.name))
        assert result.version is not None
        return result.version.uri

    def _twin(
        self, client: Any, name: str, proven: Proven, base: str | None, below: int | None = None
    ) -> Any:
        """The oldest version that holds this model. One that no longer does is marked."""
        record, tags = proven.record, labels.tags(proven.record, proven.verdict)
        enough = list(PROOFS)[list(PROOFS).index(proven.verdict.proof) :]
        for version in queries.versions(client, name, size_bytes=tags["size_bytes"]):
            has_fingerprint = version.tags.get("fingerprint") == record.fingerprint
            is_near = has_fingerprint or version.tags.get("training_step") == tags.get(
                "training_step"
            )
            is_older = below is None or int(version.version) < below
            is_proven = version.tags.get("proof") in enough
            if not (is_near and is_older and is_proven and version.tags.get("base") == base):
                continue
            stored = self._stored(client, version)
            listed = stored.record()
            if listed and not recognition.behaves_alike(listed, record):
                continue
            if listed and stored.is_intact(listed):
                return version
            client.set_model_version_tag(name, version.version, "verdict", queries.DAMAGED)
        return None

    def _alias(self, client: Any, name: str) -> alias.Alias:
        return alias.Alias(
            client,
            name,
            self._settings.alias,
            lambda version: self._stored(client, version).record(),
        )

    def _stored(self, client: Any, version: Any) -> StoredModel:
        location = client.get_model_version_download_uri(version.name, version.version)
        return StoredModel(location, self._folder / ".unshard")

    def _standing(self, proven: Proven) -> Standing:
        """As it is now: the run may have gone on during the conversion."""
        planned = proven.planned
        found = standing(planned.source, planned.checkpoint)
        return replace(found, run=self._from_here(found.run))

    def _from_here(self, run: Run) -> Run:
        """A run inside the working folder stays the same run when that folder moves."""
        path, here = Path(run.address), self._folder.resolve()
        return (
            replace(run, address=str(path.relative_to(here))) if path.is_relative_to(here) else run
        )

    def _start_run(
        self,
        client: Any,
        name: str,
        about: Description,
        verdict: Verdict,
        tags: dict[str, str],
        **hidden: str,
    ) -> Any:
        experiment = client.get_experiment_by_name(self._settings.experiment)
        if experiment is None:
            is_local = tracking_uri(self._folder).startswith("sqlite:")
            local = (self._folder / ARTIFACTS).as_uri() if is_local else None
            experiment = client.get_experiment(
                client.create_experiment(self._settings.experiment, local, labels.EXPERIMENT_TAGS)
            )
        title = name if about.step is None else f"{name}, step {about.step}"
        run = client.create_run(experiment.experiment_id, run_name=title, tags=tags | hidden).info
        settings = tags | {"model": name, "tolerance": verdict.tolerance, "device": verdict.device}
        client.log_batch(
            run.run_id, params=[Param(k, str(v)) for k, v in settings.items() if v is not None]
        )
        return run

    def _create(self, client: Any, name: str, proven: Proven, base: str | None) -> Any:
        record, verdict, folder = proven.record, proven.verdict, proven.local_folder()
        tags = (
            labels.tags(record, verdict)
            | {"fingerprint": record.fingerprint}
            | ({"base": base} if base else {})
            | provenance.describe(str(proven.planned.source))
        )
        run = self._start_run(
            client, name, record, verdict, tags, **alias.run_tags(self._standing(proven))
        )
        status = "FAILED"
        try:
            for report in (name for name in record.reports if name.startswith("conversion/")):
                client.log_artifact(run.run_id, str(folder / report), "conversion")
            client.log_inputs(run.run_id, provenance.inputs(proven))
            model = client.create_logged_model(
                run.experiment_id, re.sub(r"[^\w-]", "_", name), run.run_id
            )
            client.log_batch(run.run_id, metrics=labels.metrics(record, verdict, model.model_id))
            with tempfile.TemporaryDirectory() as stage:
                package.write(Path(stage), folder, record, run.run_id, model.model_id, base)
                client.log_model_artifacts(model.model_id, stage)
            StoredModel(model.artifact_location, self._folder).write(folder, record.own_files)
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
                description=labels.description(record, verdict, run),
                model_id=model.model_id,
            )
            status = "FINISHED"
            return version
        finally:
            client.set_terminated(run.run_id, status)
