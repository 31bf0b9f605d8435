"""Finding versions. A model's name is compared here, so that it never becomes part of a query."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mlflow.exceptions import MlflowException

DAMAGED = "damaged"  # the verdict of a version whose files have changed


def versions(client: Any, name: str, **tags: str) -> list[Any]:
    """Oldest first, and without the damaged ones."""
    plain = {key: re.sub(r"\W", "", value) for key, value in tags.items()}
    query = " and ".join(f"tags.{key} = '{value}'" for key, value in plain.items())
    page = client.search_model_versions(query)
    found = list(page)
    while page.token:
        page = client.search_model_versions(query, page_token=page.token)
        found += page
    whole = (v for v in found if v.name == name and v.tags.get("verdict") != DAMAGED)
    return sorted(whole, key=lambda version: int(version.version))


def run_tags(client: Any, version: Any) -> dict[str, str]:
    """Empty if the version's run has been deleted for good."""
    with unless_missing():
        return dict(client.get_run(version.run_id).data.tags) if version.run_id else {}
    return {}


@contextmanager
def unless_missing() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
