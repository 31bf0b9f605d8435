"""`serve --once`, `status`, lineage and events: the pipeline says what it did, and why."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import services, sources
from tests.support.cases import case
from tests.support.commands import run
from tests.support.sources import RUN
from unshard.registry import versioning
from unshard.sources import trainer_figures
from unshard.sources.standing import standing

pytestmark = pytest.mark.services
ROOT = Path(__file__).parents[1]
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
FROM_A_FLOW = """
import json, sys
from pathlib import Path
import mlflow, prefect
from prefect.client.orchestration import get_client
import unshard
from unshard.flows.server import prefect_api

@prefect.flow
def train():
    with mlflow.start_run(run_name="training") as training:
        result = unshard.run(Path(sys.argv[1]), name="mine", dtype="float32")
        assert mlflow.active_run().info.run_id == training.info.run_id
    try:
        unshard.run(sys.argv[2], name="mine")
    except unshard.Refusal:
        return training.info.run_id, result.version.uri, result.record.dtype

mlflow.set_tracking_uri("sqlite:///mlflow.db")
with prefect_api():
    print(json.dumps(train()))
"""


def statuses(folder):
    rows = json.loads(run("unshard", "status", "--json", cwd=folder).stdout)
    return [(row["step"], row["outcome"], row["version"], row["aliases"]) for row in rows]


def test_the_demo_and_what_people_do_next(tmp_path, prefect_server):
    shutil.copytree(RUN, tmp_path / "examples" / RUN.name)
    params = Path(shutil.copy(ROOT / "params.yaml", tmp_path))
    sources.edit_yaml(params, {"models": None})
    saves = tmp_path / "examples" / RUN.name / "checkpoints"
    assert statuses(tmp_path) == [(step, "waiting", None, []) for step in (200, 400, 600, 640)]
    assert not (tmp_path / "mlflow.db").exists()

    done = run("unshard", "serve", "--once", cwd=tmp_path, env=prefect_server)
    assert len(done.stderr.splitlines()) == 4
    assert done.stdout.splitlines()[3].split() == [
        "numbers-run",
        "600",
        "3",
        "0.8956",
        "champion",
        "registered",
    ]
    generated = run(sys.executable, ROOT / "examples" / "generate.py", cwd=tmp_path).stdout
    assert generated.endswith("champion, step 600: 2027 = two thousand twenty seven\n")

    client = services.registry(tmp_path)
    client.delete_model_version("numbers-run", 4)
    client.set_registered_model_alias("numbers-run", "champion", 1)
    sources.edit_yaml(params, {"keep": 1}, "registry")
    shutil.copytree(saves / "iter_0000200", saves / "iter_0000800")
    log = services.look(tmp_path, prefect_server)
    assert log == [
        "numbers-run, iter_0000800: unfinished, so it waits",
        "numbers-run: newest went to version 3 (step 600, loss 0.8956).",
        "numbers-run: registry.keep removed version 2.",
    ]
    (tmp_path / ".unshard" / "watched.json").unlink()
    assert "".join(services.look(tmp_path, prefect_server)).count("already registered") == 2
    assert statuses(tmp_path) == [
        (200, "registered", 1, ["champion"]),
        (400, "removed", None, []),
        (600, "registered", 3, ["newest"]),
        (640, "deleted", None, []),
        (800, "unfinished", None, []),
    ]
    assert "champion (pinned)" in run("unshard", "status", cwd=tmp_path).stdout

    (tmp_path / "new.txt").write_text("13 = thirteen\n")
    sources.edit_yaml(params, {"text": "new.txt"}, "evaluate")
    client.delete_registered_model_alias("numbers-run", "champion")
    _, moved, *_ = services.look(tmp_path, prefect_server)
    assert moved.startswith("numbers-run: champion went to") and "loss 0.8956" not in moved


@pytest.mark.long
def test_keep_in_a_folder_that_has_moved(tmp_path, prefect_server):
    shutil.copytree(RUN / "checkpoints", tmp_path / "old" / "run")
    watch = {"runs": {"m": {"source": "run"}}, "settle": 0, "steps": 200}
    (tmp_path / "old" / "params.yaml").write_text(json.dumps({"watch": watch}))
    services.look(tmp_path / "old", prefect_server)
    folder = (tmp_path / "old").rename(tmp_path / "new")
    sources.edit_yaml(folder / "params.yaml", {"registry": {"keep": 1}})
    services.look(folder, prefect_server)
    assert [int(version.version) for version in services.versions(folder, "m")] == [3]


def test_a_look_with_failed_steps(tmp_path):
    home = {"PREFECT_HOME": str(tmp_path / "prefect")}
    saves = shutil.copytree(
        RUN / "checkpoints",
        tmp_path / "run",
        ignore=shutil.ignore_patterns("iter_00004*", "iter_0000600"),
    )
    (saves / "iter_0000200" / "__0_0.distcp").write_bytes(b"cut off")
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "train.log").touch()
    runs = {"m": {"source": "run", "tolerance": 1e-12}, "wrong": {"source": "logs"}}
    (tmp_path / "params.yaml").write_text(json.dumps({"watch": {"runs": runs, "settle": 0}}))
    nothing, refused, failed = services.look(tmp_path, home, code=4)
    assert nothing.startswith("wrong: No checkpoint is recognised") and "train.log" in nothing
    assert refused.startswith("m, iter_0000200: refused:") and "damaged" in refused
    assert failed.startswith("m, iter_0000640: parity failed: The first difference")

    assert services.recorded(home, "select distinct state_type from flow_run") == [("FAILED",)]
    logged = "".join(message for (message,) in services.recorded(home, "select message from log"))
    assert "damaged" in logged and "Traceback" not in logged and "lambda" not in logged
    rows = json.loads(run("unshard", "status", "--json", cwd=tmp_path).stdout)
    assert [(row["step"], row["outcome"]) for row in rows] == [
        (200, "refused"),
        (640, "parity failed"),
        (None, "no checkpoint"),
    ]
    assert rows[0]["cause"] in refused

    sources.edit_yaml(tmp_path / "params.yaml", {"runs": {"m": {"source": "run"}}}, "watch")
    shutil.copy(RUN / "checkpoints/iter_0000200/__0_0.distcp", saves / "iter_0000200")
    services.look(tmp_path, home)
    assert [outcome for _, outcome, *_ in statuses(tmp_path)] == ["registered"] * 2


def test_from_a_flow_of_ones_own_with_lineage_and_events(tmp_path):
    home, source = {"PREFECT_HOME": str(tmp_path / "prefect")}, RUN / "checkpoints"
    refused = case("nemo-t5-refuse-head-bias").source
    home["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
    done = run(sys.executable, "-c", FROM_A_FLOW, source, refused, cwd=tmp_path, env=home)
    training, *result = json.loads(done.stdout)
    assert result == ["models:/mine/1", "float32"]

    (version,) = services.versions(tmp_path, "mine")
    query = "select id from flow_run where parent_task_run_id is not null order by created"
    (subflow,), _ = services.recorded(home, query)
    assert services.inputs(tmp_path, version.run_id) == {
        "checkpoint": str(source / "iter_0000640"),
        "training run": f"runs:/{training}",
        "prefect run": f"flow-runs/{subflow}",
    }
    for fact in (str(source), training, subflow, "Consumed samples: 20,480"):
        assert fact in version.description
    published = sources.tree_of(next(tmp_path.glob("models/*")))
    assert not any(str(RUN).encode() in data for data in published.values())
    assert b"# mine\n" in published["README.md"]
    assert b"Parity passed: mine</h1>" in published["conversion/report.html"]

    query = "select event, payload from events where event like 'unshard.%' order by occurred"
    (registered, facts), (failed, cause) = services.recorded(home, query)
    assert (registered, failed) == ("unshard.model.registered", "unshard.model.failed")
    assert json.loads(facts).items() >= {"uri": "models:/mine/1", "step": 640}.items()
    assert "tokens_head.bias" in json.loads(cause)["cause"]


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("nemo-t5-tp2-ckpt-gelu", {"val_loss": 5.47, "consumed_samples": 8}),
        ("t5x-scalable-relu-steps", {}),
    ],
)
def test_the_trainers_own_figures(name, wanted):
    planned = sources.planned(case(name).source, **case(name).options)
    save = standing(planned.source, planned.checkpoint).place
    assert trainer_figures.of_save(save, planned.checkpoint.figures) == pytest.approx(wanted)


@pytest.mark.parametrize("tracked_by", ["git", "dvc"])
def test_a_hash_or_commit_is_given_only_where_it_holds_the_step(tracked_by, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saves = shutil.copytree(
        RUN / "checkpoints", tmp_path / "run", ignore=shutil.ignore_patterns("iter_0000640")
    )
    run("git", "init")
    if tracked_by == "dvc":
        run("dvc", "init")
        run("dvc", "add", "run")
    run("git", "add", ".")
    run(*GIT, "commit", "-m", "Start")
    shutil.copytree(RUN / "checkpoints" / "iter_0000640", saves / "iter_0000640")
    (saves / "iter_0000400" / "metadata.json").write_text("{}")
    held, changed, added = (versioning.tags(f"run/iter_{step:07}") for step in (200, 400, 640))
    assert set(held) == {"git_commit", *["dvc_hash"] * (tracked_by == "dvc")}
    assert changed == added == {}
