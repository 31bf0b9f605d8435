"""`unshard run`: the flow on a real Prefect server, into a real MLflow store."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from tests.support import services, web
from tests.support.cases import FIXTURES, case
from tests.support.commands import run
from tests.support.services import recorded
from tests.support.sources import EXAMPLE, tree_of
from unshard.privacy import TELEMETRY_OFF

pytestmark = pytest.mark.services
TASKS = [
    "load",
    "config synthesis",
    "weight remap",
    "tokenizer export",
    "parity",
    "MLflow registration",
]
WITH_K_AND_V_EXCHANGED = """
from unshard.cli.main import main
from unshard.weights import layouts
right = layouts.unfuse
def exchanged(fused, fusion):
    is_qkv = len(fusion.sizes) == 3
    return right(fused, fusion._replace(position=[0, 2, 1][fusion.position]) if is_qkv else fusion)
layouts.unfuse = exchanged
main()
"""
WITH_A_FLAKY_DISK = """
import os
from unshard.cli.main import main
real, faults = os.pwrite, [OSError(5, "Input/output error")]
def pwrite(*arguments):
    if faults:
        raise faults.pop()
    return real(*arguments)
os.pwrite = pwrite
main()
"""
TWO_PROJECTS = """
import logging, os, sys
import mlflow
state = lambda: (dict(os.environ), mlflow.get_tracking_uri(), logging.getLogger("mlflow").level)
before = state()
from unshard.flows.conversion import convert_and_register
from unshard.flows.server import prefect_api
with prefect_api():
    for folder in "ab":
        os.mkdir(folder)
        convert_and_register(sys.argv[1], "m", options={"no_parity": True}, folder=folder)
assert state() == before, set(state()[0].items()) ^ set(before[0].items())
"""


def tasks_of_the_last_run(home):
    last = "select id from flow_run order by created desc limit 1"
    query = f"select name, state_type, run_count from task_run where flow_run_id = ({last})"
    return recorded(home, f"{query} order by start_time")


def feeding(home):
    """The edges of the last run's graph."""
    last = "select id from flow_run order by created desc limit 1"
    query = f"select id, name, task_inputs from task_run where flow_run_id = ({last})"
    rows = recorded(home, f"{query} order by start_time")
    names = {key: name for key, name, _ in rows}
    return [
        (names[earlier["id"]], name)
        for _, name, inputs in rows
        for argument in json.loads(inputs).values()
        for earlier in argument
    ]


@pytest.mark.long
def test_two_simultaneous_first_runs_give_one_version(tmp_path):
    home = {"PREFECT_HOME": str(tmp_path / "prefect")}
    moved = shutil.copy(EXAMPLE.source, tmp_path / "moved.nemo")
    with ThreadPoolExecutor(2) as pool:
        runs = list(
            pool.map(
                lambda s: run("unshard", "run", s, "--name", "numbers", cwd=tmp_path, env=home),
                [EXAMPLE.source, moved],
            )
        )
    assert all("models:/numbers/1" in done.stdout for done in runs)
    assert len(services.versions(tmp_path, "numbers")) == len(list(tmp_path.glob("models/*"))) == 1
    assert tasks_of_the_last_run(home) == [(name, "COMPLETED", 1) for name in TASKS]
    assert recorded(home, "select count(*) from task_run where state_type = 'COMPLETED'") == [(12,)]
    assert feeding(home) == list(pairwise(TASKS))
    artifacts = set(recorded(home, "select key, type from artifact"))
    assert artifacts >= {
        ("remap-progress", "progress"),
        ("key-mapping", "table"),
        ("parity-verdict", "markdown"),
    }
    assert services.prediction(tmp_path, "models:/numbers@champion") == "thirteen"


def test_a_planted_fault_leaves_no_folder_and_no_version(tmp_path, prefect_home):
    command = [sys.executable, "-c", WITH_K_AND_V_EXCHANGED, "run", EXAMPLE.source, "--out", "out"]
    done = run(*command, cwd=tmp_path, env=prefect_home, code=4)
    assert "layer 0 attention" in done.stderr and done.stdout == ""
    assert not (tmp_path / "out").exists() and (tmp_path / "out.report.html").exists()
    assert services.versions(tmp_path, "model") == []
    assert tasks_of_the_last_run(prefect_home)[-1] == ("parity", "FAILED", 1)
    client = services.registry(tmp_path)
    (failed,) = client.search_runs([client.get_experiment_by_name("unshard").experiment_id])
    assert failed.info.status == "FAILED" and "layer 0 attention" in failed.data.tags["cause"]
    assert [a.path for a in client.list_artifacts(failed.info.run_id, "conversion")] == [
        "conversion/report.html"
    ]


def test_a_passing_fault_is_retried_and_a_refusal_stops_no_other_model(tmp_path, prefect_home):
    (tmp_path / "params.yaml").write_text(
        f"models:\n  bad: {{source: '{case('nemo-t5-refuse-head-bias').source}'}}\n"
        f"  good: {{source: '{EXAMPLE.source}', dtype: float16}}\n"
    )
    done = run(
        sys.executable,
        "-c",
        WITH_A_FLAKY_DISK,
        "run",
        "--no-parity",
        cwd=tmp_path,
        env=prefect_home,
        code=3,
    )
    assert re.search(r"Refused \(bad\): .*tokens_head.bias is not zero", done.stderr)
    (version,) = services.versions(tmp_path, "good")
    assert (version.tags["dtype"], version.tags["verdict"]) == ("float16", "unproven")
    assert ("weight remap", "COMPLETED", 2) in tasks_of_the_last_run(prefect_home)
    assert recorded(prefect_home, "select max(run_count) from task_run where name = 'load'") == [
        (1,)
    ]


def test_no_password_reaches_prefect_the_registry_or_the_terminal(tmp_path):
    home = {"PREFECT_HOME": str(tmp_path / "prefect")}
    with web.serving(FIXTURES, password="hunter2") as address:
        secret = f"{address.replace('://', '://me:hunter2@')}/%s?signature=hunter2"
        models = {
            "good": {"source": secret % "gpt-mistral-trained-numbers/model.nemo"},
            "no tokenizer": {"source": str(EXAMPLE.source), "tokenizer": secret % "nothing"},
            "wrong password": {"source": secret.replace("me:", "me:not-") % "model.nemo"},
        }
        (tmp_path / "params.yaml").write_text(
            json.dumps({"models": models, "watch": {"settle": 0}})
        )
        done = run("unshard", "run", "--no-parity", cwd=tmp_path, env=home, code=3)
        log = "".join(services.look(tmp_path, home, code=3))
        assert "model.nemo: refused" in log
        log += run("unshard", "status", "--json", cwd=tmp_path).stdout
    assert "models:/good/1" in done.stdout and "401" in done.stderr
    stored = tree_of(tmp_path) | {"params.yaml": (done.stdout + done.stderr + log).encode()}
    assert [name for name, data in stored.items() if b"hunter2" in data] == []


def test_from_python_two_projects_have_two_registries(tmp_path, prefect_home):
    clean = [f"--unset={name}" for name in TELEMETRY_OFF]
    run(
        "env",
        *clean,
        sys.executable,
        "-c",
        TWO_PROJECTS,
        EXAMPLE.source,
        cwd=tmp_path,
        env=prefect_home,
    )
    assert [len(services.versions(tmp_path / name, "m")) for name in "ab"] == [1, 1]
