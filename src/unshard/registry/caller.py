"""The runs on whose behalf a model is converted. Importing this does not import MLflow."""

import os
import re
import sys
from dataclasses import dataclass

from unshard.errors import UsageError


@dataclass(frozen=True)
class Caller:
    mlflow_run: str | None = None
    prefect_run: str | None = None

    def __post_init__(self) -> None:
        if self.mlflow_run and not re.fullmatch(r"[\w-]{1,36}", self.mlflow_run):
            raise UsageError(f"{self.mlflow_run!r} is not the id of an MLflow run.")


def active_mlflow_run() -> str | None:
    """`mlflow run` hands its run to a command in the environment."""
    active = mlflow.active_run() if (mlflow := sys.modules.get("mlflow")) else None
    return str(active.info.run_id) if active else os.environ.get("MLFLOW_RUN_ID")
