"""The DVC hash and the git commit that hold a save, as it is on the disk now."""

import subprocess
from contextlib import suppress
from pathlib import Path

from unshard.containers.documents import read_yaml
from unshard.containers.place import is_remote, local_path, open_place
from unshard.errors import Refusal
from unshard.privacy import telemetry_off


def tags(save: str) -> dict[str, str]:
    if is_remote(save) or not (path := local_path(save)).exists():
        return {}
    pointers = (Path(f"{part}.dvc") for part in (path, *path.parents) if part.name)
    found = {}
    if (pointer := next(filter(Path.is_file, pointers), None)) and _dvc_holds(path):
        with suppress(Refusal, LookupError, TypeError):
            found["dvc_hash"] = str(read_yaml(open_place(pointer))["outs"][0]["md5"])
            path = pointer
    is_committed = _git(path, "ls-files") and _git(path, "status", "--porcelain", "--ignored") == ""
    if is_committed and (commit := _git(path, "log", "-1", "--format=%H")):
        found["git_commit"] = commit
    return found


def _dvc_holds(save: Path) -> bool:
    """A run that was added goes on saving. DVC remembers the hashes of unchanged files."""
    with telemetry_off():
        from dvc.exceptions import DvcException
        from dvc.repo import Repo
        from dvc_data.hashfile.hash import hash_file

    with suppress(DvcException, OSError, LookupError), Repo(str(save.parent)) as repo:
        for name, _ in open_place(save).walk():
            recorded = repo.dvcfs.info(repo.dvcfs.from_os_path(name))["dvc_info"]["entry"].hash_info
            if hash_file(name, repo.fs, recorded.name, repo.state)[1].value != recorded.value:
                return False
        return True
    return False


def _git(path: Path, *arguments: str) -> str | None:
    # Only the user's own repository is asked: a stranger's config could name programs to run.
    command = ["git", "--literal-pathspecs", *arguments, "--", str(path)]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except OSError, subprocess.CalledProcessError:
        return None
