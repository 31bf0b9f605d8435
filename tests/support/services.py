"""Reading what Prefect and MLflow have recorded."""

import json
import shutil
import sqlite3
import sys
import urllib.request
from contextlib import closing
from functools import partial

import mlflow

from tests.support.cases import case
from tests.support.commands import run
from unshard.pipeline import release
from unshard.pipeline.conversion import Steps
from unshard.pipeline.options import Options
from unshard.pipeline.out import OwnFolder
from unshard.pipeline.params import Params
from unshard.registry import open_store

PREDICT = """
import gc, os, sys
gc.disable()
import mlflow
folder, uri, text = sys.argv[1:]
mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
print(mlflow.pyfunc.load_model(uri).predict([text])[0], flush=True)
os._exit(0)
"""


def registry(folder):
    return mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")


def register(folder, name, source, out, **options):
    """What `unshard run` does, without Prefect."""
    params = Params(folder)
    steps = Steps(
        publish=partial(release.publish, register=partial(open_store(params).register, name))
    )
    out = out if isinstance(out, OwnFolder) else str(out)
    return steps.run(str(source), out, Options(**options), folder, name, params.text(name))


def versions(folder, name):
    found = registry(folder).search_model_versions() if (folder / "mlflow.db").exists() else []
    return sorted((v for v in found if v.name == name), key=lambda version: int(version.version))


def aliases(folder, name):
    found = registry(folder).get_registered_model(name).aliases
    return {alias: int(number) for alias, number in found.items()}


def inputs(folder, run_id):
    """Each one's address, by its name."""
    datasets = (given.dataset for given in registry(folder).get_run(run_id).inputs.dataset_inputs)
    return {dataset.name: str(*json.loads(dataset.source).values()) for dataset in datasets}


def recorded(home, query):
    """From Prefect's database."""
    with closing(sqlite3.connect(f"{home['PREFECT_HOME']}/prefect.db")) as database:
        return database.execute(query).fetchall()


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


def look(folder, env, code=0):
    """One look of the watcher. Gives each line of its log, without the time."""
    log = run("unshard", "serve", "--once", cwd=folder, env=env, code=code).stderr
    return [line.split(" ", 2)[2] for line in log.splitlines()]


def prediction(folder, uri, text="13 ="):
    return run(sys.executable, "-c", PREDICT, folder, uri, text).stdout.strip()
