"""Runs, model versions and the alias."""

import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock
from mlflow.entities import Param
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri

from unshard.errors import UsageError
from unshard.parity.verdict import PROOFS, Proof, Verdict
from unshard.pipeline import progress
from unshard.pipeline.params import Params
from unshard.pipeline.record import Description, Record
from unshard.pipeline.workspace import copy_sharing_weights
from unshard.privacy import without_credentials
from unshard.registry import labels, package, provenance
from unshard.registry.address import require_name, tracking_uri


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    is_new: bool
    alias: str | None  # if this version holds it

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"


class Store:
    def __init__(self, params: Params) -> None:
        self._settings = params.registry
        self._artifacts = params.folder / "mlruns"
        self._uri = tracking_uri(params.folder)
        if not re.fullmatch(r"(?!(?i:latest|v\d+)$)[\w-]+", self._settings.alias, re.ASCII):
            raise UsageError(f"MLflow does not take {self._settings.alias!r} as an alias.")
        key = hashlib.sha256(self._uri.encode()).hexdigest()[:16]
        self._lock = FileLock(Path(tempfile.gettempdir(), f"unshard-{os.getuid()}-{key}.lock"))
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # the task retries too
        for name in ("mlflow", "alembic"):
            logging.getLogger(name).setLevel(logging.WARNING)

    def has(self, name: str, fingerprint: str) -> bool:
        with self._session() as client:
            return bool(_matching(client, name, fingerprint, "none"))

    def register(
        self, name: str, source: str, record: Record, verdict: Verdict, folder: Callable[[], Path]
    ) -> Version:
        """The same fingerprint gives the same version, unless its proof is weaker than this one."""
        require_name(name)
        with progress.step("register"), self._session() as client:
            created = None
            if not (versions := _matching(client, name, record.fingerprint, verdict.proof)):
                created = self._create(client, name, source, record, verdict, folder())
                # The lock holds on one machine. Between machines, the lower number wins.
                versions = _matching(client, name, record.fingerprint, verdict.proof) or [created]
                if int(versions[0].version) != int(created.version):
                    client.delete_model_version(name, created.version)
                    created = None
            version = versions[0]
            alias = self._settings.alias if self._move_alias(client, version) else None
            return Version(name, int(version.version), created is not None, alias)

    def log_failure(
        self, name: str, about: Description, verdict: Verdict, report: str | None
    ) -> None:
        with self._session() as client:
            run = self._start_run(client, name, about, verdict, labels.tags(about, verdict))
            client.log_batch(run.run_id, metrics=labels.metrics(about, verdict))
            if report:
                client.log_text(
                    run.run_id, Path(report).read_text("utf-8"), "conversion/report.html"
                )
            client.set_terminated(run.run_id, "FAILED")

    @contextmanager
    def _session(self) -> Iterator[Any]:
        """Under a lock, since two first runs would otherwise race to create the database."""
        try:
            with self._lock:
                mlflow.set_tracking_uri(self._uri)  # the client asks the global one for models
                yield mlflow.MlflowClient(self._uri)
        except MlflowException as error:
            message = without_credentials(f"MLflow at {self._uri} failed: {error.message}")
            is_passing = error.get_http_status_code() >= 500 or error.get_http_status_code() == 429
            raise (ConnectionError if is_passing else PermissionError)(message) from None

    def _start_run(
        self, client: Any, name: str, about: Description, verdict: Verdict, tags: dict[str, str]
    ) -> Any:
        experiment = client.get_experiment_by_name(self._settings.experiment)
        if experiment is None:
            local = self._artifacts.as_uri() if self._uri.startswith("sqlite:") else None
            experiment = client.get_experiment(
                client.create_experiment(self._settings.experiment, local, labels.EXPERIMENT_TAGS)
            )
        title = name if about.step is None else f"{name}, step {about.step}"
        run = client.create_run(experiment.experiment_id, run_name=title, tags=tags).info
        settings = tags | {"model": name, "tolerance": verdict.tolerance, "device": verdict.device}
        client.log_batch(
            run.run_id, params=[Param(k, str(v)) for k, v in settings.items() if v is not None]
        )
        return run

    def _create(
        self, client: Any, name: str, source: str, record: Record, verdict: Verdict, folder: Path
    ) -> Any:
        tags = (
            labels.tags(record, verdict)
            | {"fingerprint": record.fingerprint}
            | provenance.describe(source)
        )
        run = self._start_run(client, name, record, verdict, tags)
        status = "FAILED"
        try:
            client.log_artifacts(run.run_id, str(folder / "conversion"), "conversion")
            model = client.create_logged_model(
                run.experiment_id, re.sub(r"[^\w-]", "_", name), run.run_id
            )
            client.log_batch(run.run_id, metrics=labels.metrics(record, verdict, model.model_id))
            _log_model(client, model, folder, record)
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

    def _move_alias(self, client: Any, version: Any) -> bool:
        if version.tags.get("verdict") != "passed":
            return False
        holder = client.get_registered_model(version.name).aliases.get(self._settings.alias)
        rival = holder and client.get_model_version(version.name, holder)
        if rival and _seniority(rival) > _seniority(version):
            return False
        client.set_registered_model_alias(version.name, self._settings.alias, version.version)
        return True


def _seniority(version: Any) -> tuple[int, int]:
    step = version.tags.get("training_step", "")
    return int(step) if step.isdecimal() else -1, int(version.version)


def _matching(client: Any, name: str, fingerprint: str, proof: Proof) -> list[Any]:
    """Oldest first. The name is compared here, so that it never becomes part of a query."""
    enough = list(PROOFS)[list(PROOFS).index(proof) :]
    query = f"tags.fingerprint = '{re.sub('[^0-9a-f]', '', fingerprint)}'"
    versions = [v for v in client.search_model_versions(query) if v.name == name]
    return sorted(
        (v for v in versions if v.tags.get("proof") in enough), key=lambda v: int(v.version)
    )


def _log_model(client: Any, model: Any, folder: Path, record: Record) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        stage = Path(scratch)
        package.write(stage, folder, record, model.source_run_id, model.model_id)
        client.log_model_artifacts(model.model_id, str(stage))
    if is_local_uri(model.artifact_location, is_tracking_or_registry_uri=False):
        stored = Path(local_file_uri_to_path(model.artifact_location))
        copy_sharing_weights(folder, stored / package.WEIGHTS)
    else:
        repository = get_artifact_repository(model.artifact_location)
        repository.log_artifacts(str(folder), package.WEIGHTS)
