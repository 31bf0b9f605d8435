"""Reading what Prefect and MLflow have recorded."""

import json
import shutil
import sys
import urllib.request
from functools import partial
from pathlib import Path

import mlflow

from tests.support.cases import case
from tests.support.commands import run
from unshard.pipeline import release
from unshard.pipeline.conversion import Steps
from unshard.pipeline.options import Options
from unshard.pipeline.out import OwnFolder
from unshard.pipeline.params import Params
from unshard.registry import open_store

LOOK = """
import json
from unshard.flows.server import prefect_api
with prefect_api():
    from unshard.flows.watch import watch_runs
    print(json.dumps(watch_runs()))
"""
PREDICT = """
import sys, mlflow
folder, uri, text = sys.argv[1:]
mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
print(mlflow.pyfunc.load_model(uri).predict([text])[0])
"""


def registry(folder):
    return mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")


def register(folder, name, source, out, **options):
    """What `unshard run` does, without Prefect."""
    add_version = partial(open_store(Params(folder)).register, name)
    steps = Steps(publish=partial(release.publish, register=add_version))
    out = out if isinstance(out, OwnFolder) else str(out)
    return steps.run(str(source), out, Options(**options), folder)


def versions(folder, name):
    found = registry(folder).search_model_versions() if (folder / "mlflow.db").exists() else []
    return sorted((v for v in found if v.name == name), key=lambda version: int(version.version))


def post(url, body):
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=60) as response:
        return json.loads(response.read() or "null")


def t5x_run(folder):
    """A run folder that has saved nothing yet."""
    original = case("t5x-scalable-relu-steps").source
    return shutil.copytree(original, folder, ignore=shutil.ignore_patterns("checkpoint_*"))


def save_step(run, name, weights):
    """`weights` picks one of three steps of the fixture, which all differ."""
    original = sorted(case("t5x-scalable-relu-steps").source.glob("checkpoint_*"))[weights]
    return shutil.copytree(original, run.parent / "saving").rename(run / name)


def look(folder, env):
    """One look of the watcher, in a process of its own. Gives each step's name and outcome."""
    env = env | {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL"}
    rows = json.loads(run(sys.executable, "-c", LOOK, cwd=folder, env=env).stdout)
    return [(Path(row["step"]).name, row["outcome"]) for row in rows]


def prediction(folder, uri, text="13 ="):
    return run(sys.executable, "-c", PREDICT, folder, uri, text).stdout.strip()
