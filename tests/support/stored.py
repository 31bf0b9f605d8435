"""Working folders as 0.1.0 left them, without their checkpoints, which are fixtures.

`watched` ran `unshard run` and one look of the watcher. `staged` ran `init` and `dvc repro`.
"""

import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

from tests.support.cases import case
from tests.support.sources import EXAMPLE

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format-1"
WATCHED = case("gpt-qwen3moe-mlm-current")


def project(name, folder, moved=False):
    """Unless `moved`, it looks as if it had been made in `folder`."""
    with tarfile.open(FORMAT_1 / f"{name}-project.tar.xz") as archive:
        archive.extractall(folder, filter="tar")
    shutil.copyfile(EXAMPLE.source, folder / "model.nemo")
    if name == "watched":
        shutil.copytree(WATCHED.source, folder / "run")
    if not moved:
        _replace_root(folder, f"/srv/{name}")
    return folder


def _replace_root(folder, root):
    for memory in folder.glob(".unshard/watched.json"):
        memory.write_text(memory.read_text().replace(root, str(folder)))
    with closing(sqlite3.connect(folder / "mlflow.db")) as database:
        script = "\n".join(database.iterdump()).replace(root, str(folder))
    (folder / "mlflow.db").unlink()
    with closing(sqlite3.connect(folder / "mlflow.db")) as database:
        database.executescript(script)
