"""Where the registry is, and which names it takes. Importing this does not import MLflow."""

import os
import re
from pathlib import Path

from unshard.errors import UsageError

DATABASE, ARTIFACTS = "mlflow.db", "mlruns"  # in the working folder
NEWEST = "newest"
# MLflow would register some of these, but a `models:/` address with one does not load.
_NOT_IN_NAMES = re.compile(r"[/:@#?\x00-\x1f]")


def tracking_uri(folder: Path) -> str:
    database = str(folder / DATABASE).replace("%", "%25").replace("?", "%3F")
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{database}"


def exists(folder: Path) -> bool:
    return bool(os.environ.get("MLFLOW_TRACKING_URI")) or (folder / DATABASE).exists()


def modules() -> list[str]:
    """Those of the registry that are slow to import."""
    is_served = os.environ.get("MLFLOW_TRACKING_URI", "").startswith("http")
    database = [] if is_served else ["mlflow.store.tracking.sqlalchemy_store"]
    return ["unshard.registry.store", *database]


def require_name(name: str) -> None:
    if not name.strip(" .") or len(name) > 200 or _NOT_IN_NAMES.search(name):
        raise UsageError(
            f"{name!r} cannot name a model: use 1 to 200 characters, without / : @ # or ?."
        )


def require_alias(alias: str) -> None:
    if not re.fullmatch(r"(?!(?i:latest|v\d+)$)[\w-]+", alias, re.ASCII):
        raise UsageError(f"MLflow does not take {alias!r} as an alias.")


def as_name(text: str) -> str:
    return _NOT_IN_NAMES.sub("-", text)[:200]
