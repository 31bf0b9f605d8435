"""A client for one store. The caller's own MLflow settings stay as they were."""

import hashlib
import logging
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlflow
from filelock import FileLock
from mlflow.exceptions import MlflowException
from mlflow.tracking._tracking_service import utils as tracking

from unshard.privacy import telemetry_off, without_credentials
from unshard.registry import address
from unshard.registry.relocation import follow_move

_SETTINGS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # tasks retry too
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # it would hold the server's password
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


@contextmanager
def session(folder: Path) -> Iterator[Any]:
    """Under a lock, since two first runs would otherwise race to create the database."""
    uri = address.tracking_uri(folder)
    key = hashlib.sha256(uri.encode()).hexdigest()[:16]
    with ExitStack() as stack:
        stack.enter_context(
            FileLock(Path(tempfile.gettempdir(), f"unshard-{os.getuid()}-{key}.lock"))
        )
        stack.enter_context(telemetry_off(**_SETTINGS))
        # The client asks the global address for models. Its setter would change the environment.
        stack.enter_context(patch.object(tracking, "_tracking_uri", uri))
        for logger in map(logging.getLogger, ("mlflow", "alembic")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        follow_move(folder)
        try:
            if not address.exists(folder):
                _create_database(uri, folder / address.DATABASE)
            yield mlflow.MlflowClient(uri)
        except MlflowException as error:
            message = without_credentials(f"MLflow at {uri} failed: {error.message}")
            is_passing = error.get_http_status_code() >= 500 or error.get_http_status_code() == 429
            raise (ConnectionError if is_passing else PermissionError)(message) from None


def _create_database(uri: str, file: Path) -> None:
    """Under another name, since MLflow cannot open one whose creation was interrupted."""
    suffix = f".{uuid.uuid4().hex}"
    partial = file.with_name(file.name + suffix)
    try:
        mlflow.MlflowClient(uri + suffix).search_experiments()
        partial.rename(file)
    finally:
        partial.unlink(missing_ok=True)
