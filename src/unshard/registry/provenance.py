"""Where a version comes from: its inputs, and their DVC hash and git commit."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path

from mlflow.entities import Dataset, DatasetInput, InputTag

from unshard.containers.documents import read_yaml
from unshard.containers.place import is_remote, local_path, open_place
from unshard.errors import Refusal
from unshard.pipeline.release import Proven
from unshard.privacy import without_credentials


def inputs(proven: Proven) -> list[DatasetInput]:
    address, fingerprint = proven.planned.options.base, proven.record.base_fingerprint
    return [_input("base", address, fingerprint)] if address and fingerprint else []


def _input(role: str, address: str, fingerprint: str) -> DatasetInput:
    address = without_credentials(str(open_place(address)))
    kind, key = ("http", "url") if is_remote(address) else ("local", "uri")
    dataset = Dataset(role, fingerprint[:32], kind, json.dumps({key: address}))
    return DatasetInput(dataset, [InputTag("mlflow.data.context", role)])


def describe(source: str) -> dict[str, str]:
    if is_remote(source):
        return {}
    path = local_path(source)
    pointers = (Path(f"{part}.dvc") for part in (path, *path.parents) if part.name)
    pointer = next(filter(Path.is_file, pointers), None)
    tags: dict[str, str] = {}
    if pointer:
        with suppress(Refusal, LookupError, TypeError):
            tags["dvc_hash"] = str(read_yaml(open_place(pointer))["outs"][0]["md5"])

    tracked = pointer or path
    # A commit describes the source only if the file that git tracks has not changed since.
    is_committed = _git(tracked, "ls-files") and _git(tracked, "status", "--porcelain") == ""
    if is_committed and (commit := _git(tracked, "log", "-1", "--format=%H")):
        tags["git_commit"] = commit
    return tags


def _git(path: Path, *arguments: str) -> str | None:
    # Only the user's own repository is asked: a stranger's config could name programs to run.
    command = ["git", "--literal-pathspecs", *arguments, "--", str(path)]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
