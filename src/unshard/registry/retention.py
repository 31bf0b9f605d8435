"""`registry.keep`: removes a model's old versions, and the folders that unshard named for them."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from mlflow.exceptions import MlflowException

from unshard.pipeline import out
from unshard.pipeline.params import Params
from unshard.registry import queries
from unshard.registry.stored import StoredModel

REMOVED = "unshard.removed"  # a tag of the version's run


def remove_old(client: Any, params: Params, name: str, needed: Collection[int]) -> list[int]:
    """Returns their numbers."""
    if not (keep := params.registry.keep) or not (model := queries.model(client, name)):
        return []
    ours = list(filter(queries.is_ours, queries.versions(client, name)))
    staying = {*needed, *map(int, model.aliases.values())}
    old = [version for version in ours[:-keep] if int(version.version) not in staying]
    everything = queries.versions_of_all_models(client) if old else []
    old = [version for version in old if not _is_in_use(client, version, everything)]
    kept = [version for version in ours if version not in old]
    for version in old:
        stored = StoredModel.of(client, version, params.folder)
        record = stored.record()
        # The version goes first, so that a crash leaves none without its files.
        client.delete_model_version(name, version.version)
        with suppress(MlflowException):  # its run may have been deleted
            client.set_tag(version.run_id, REMOVED, "true")
        with queries.unless_missing():
            logged = client.get_logged_model(version.source.removeprefix("models:/"))
            StoredModel(logged.artifact_location, params.folder).delete()
            client.delete_logged_model(logged.model_id)
        if record and all(v.tags["fingerprint"] != record.fingerprint for v in kept):
            out.OwnFolder(params.folder / "models", name).remove(record)
    return [int(version.version) for version in old]


def _is_in_use(client: Any, version: Any, everything: list[Any]) -> bool:
    """In a stage, or by another version of any name that shares its files."""

    def location(one: Any) -> str:
        return str(client.get_model_version_download_uri(one.name, one.version))

    own = location(version)
    others = (v for v in everything if (v.name, v.version) != (version.name, version.version))
    return version.current_stage not in (None, "None", "Archived") or any(
        v.source == version.source if queries.has_own_files(v) else location(v).startswith(own)
        for v in others
    )
