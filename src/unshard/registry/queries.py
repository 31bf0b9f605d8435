"""Finding models, versions and runs."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from mlflow.entities import ViewType
from mlflow.entities.model_registry import ModelVersionSearch
from mlflow.exceptions import MlflowException

DAMAGED = "damaged"  # the verdict of a version whose files have changed


def model(client: Any, name: str) -> Any:
    with unless_missing():
        return client.get_registered_model(name)
    return None


def versions(client: Any, name: str) -> list[Any]:
    """Oldest first. Unity Catalog takes no filter but the name, and lists no tags."""
    if not (registered := model(client, name)):
        return []
    found = _pages(partial(client.search_model_versions, _matching("name", registered.name)))
    whole = (
        client.get_model_version(name, v.version) if isinstance(v, ModelVersionSearch) else v
        for v in found
        if v.name == registered.name
    )
    return sorted(whole, key=lambda version: int(version.version))


def versions_of_all_models(client: Any) -> list[Any]:
    """Empty for Unity Catalog, which cannot list them, and gives each copy its own files."""
    if client._registry_uri.startswith(("databricks-uc", "uc:")):
        return []
    return list(_pages(client.search_model_versions))


def has_own_files(version: Any) -> bool:
    """Its source is a logged model, and not another version or a path."""
    return bool(re.fullmatch(r"models:/m-\w+", version.source))


def is_ours(version: Any) -> bool:
    """A copy that someone made has our tags too."""
    return "fingerprint" in version.tags and has_own_files(version)


def is_proven(version: Any) -> bool:
    return is_ours(version) and version.tags.get("verdict") == "passed"


def step_of(tags: dict[str, str]) -> int | None:
    return int(step) if (step := tags.get("training_step", "")).isdecimal() else None


def runs(client: Any, experiment: str, model_name: str | None, condition: str = "") -> list[Any]:
    """Oldest first, and with the deleted ones."""
    if not (found := client.get_experiment_by_name(experiment)):
        return []
    conditions = filter(None, [model_name and _matching("params.model", model_name), condition])
    search = partial(
        client.search_runs, [found.experiment_id], " and ".join(conditions), ViewType.ALL
    )
    named = (run for run in _pages(search) if "model" in run.data.params)
    own = (run for run in named if model_name in (None, run.data.params["model"]))
    return sorted(own, key=lambda run: run.info.start_time)


def run_of(client: Any, version: Any) -> Any:
    """None if it has been deleted for good."""
    with unless_missing():
        return client.get_run(version.run_id) if version.run_id else None
    return None


def is_deleted(run: Any) -> bool:
    return run is None or run.info.lifecycle_stage == "deleted"


def _matching(field: str, name: str) -> str:
    """A filter has no escapes. Odd characters become wildcards, and the caller compares again."""
    plain = re.sub(r"[^\w. -]", "_", name)
    return f"{field} {'=' if plain == name else 'LIKE'} '{plain}'"


def _pages(search: Callable[..., Any]) -> Iterator[Any]:
    yield from (page := search())
    while page.token:
        yield from (page := search(page_token=page.token))


@contextmanager
def unless_missing() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
