"""Reading what Prefect and MLflow have recorded."""

import json
import shutil
import urllib.request

import mlflow

from tests.support.cases import case


def registry(folder):
    return mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")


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
