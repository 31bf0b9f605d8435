"""Schedules, events and work pools, on real Prefect servers."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import services
from tests.support.commands import background, eventually, run
from tests.support.sources import EXAMPLE
from unshard.flows import log
from unshard.flows.children import answers

pytestmark = pytest.mark.services
DOCS = Path(__file__).parents[1] / "docs" / "after-training.md"
WATCH_WHILE_THE_TRAINER_WORKS = """
import json, shutil, time
from pathlib import Path
from unshard.flows.server import prefect_api
from unshard.pipeline import progress

def delete(step, done):
    if step == "remap":
        shutil.rmtree("run/checkpoint_200", ignore_errors=True)

def write_on(seconds, sleep=time.sleep):
    if seconds == 0.125:  # the settling time
        Path("run/checkpoint_600/dataset").write_text(str(time.time()))
    sleep(seconds)

with prefect_api():
    from unshard.flows.watch import watch_runs
    with progress.listening(delete):
        time.sleep, sleep = write_on, time.sleep
        looks = [watch_runs(), watch_runs()]
        time.sleep = sleep
    looks += [watch_runs(), watch_runs()]
brief = lambda row: (Path(row["step"]).name, row["outcome"].split()[0])
print(json.dumps([list(map(brief, look)) for look in looks]))
"""
WATCH_EDITS_AND_A_ROLLBACK = """
import json, os
from pathlib import Path
from unshard.flows.server import prefect_api

with prefect_api():
    from unshard.flows.watch import watch_runs
    looks = [watch_runs(), watch_runs()]
    gin = Path("run/config.gin")
    before = gin.stat()
    gin.write_text(gin.read_text().replace("('relu',)", "('gelu',)"))
    os.utime(gin, ns=(before.st_atime_ns, before.st_mtime_ns))
    looks.append(watch_runs())
    os.rename("run/checkpoint_200", "aside")
    looks += [watch_runs(), watch_runs()]
    os.rename("aside", "run/checkpoint_200")
    looks.append(watch_runs())
print(json.dumps([[row["outcome"] for row in look] for look in looks]))
"""


def steps_registered(folder, name):
    return sorted(int(version.tags["training_step"]) for version in services.versions(folder, name))


def flow_runs(api, name):
    runs = services.post(f"{api}/flow_runs/filter", {"flows": {"name": {"any_": [name]}}})
    return [flow_run["state_type"] for flow_run in runs]


def test_a_schedule_and_an_event(tmp_path):
    run_folder = services.t5x_run(tmp_path / "run")
    (tmp_path / "params.yaml").write_text(
        "watch:\n  runs:\n    t5: {source: run}\n  interval: 10\n  settle: 0.5\n"
    )
    services.save_step(run_folder, "checkpoint_200", 0)
    unfinished = services.save_step(run_folder, "checkpoint_300.tmp-1798791799", 1)
    broken = services.save_step(run_folder, "checkpoint_50", 2)
    shutil.rmtree(broken / "target.token_embedder.embedding")

    with background(
        "unshard", "serve", cwd=tmp_path, env={"PREFECT_HOME": str(tmp_path / "prefect")}
    ) as server:
        api = eventually(
            lambda: re.search(r"PREFECT_API_URL=(\S+)", server.log.read_text()), server
        )[1]
        eventually(lambda: "FAILED" in flow_runs(api, "unshard-watch"), server, pause=2)
        assert "checkpoint_50: refused" in server.log.read_text()
        assert steps_registered(tmp_path, "t5") == [200]

        unfinished.rename(run_folder / "checkpoint_300")
        services.save_step(run_folder, "checkpoint_100", 2)
        example = re.search(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[1]
        run(
            sys.executable,
            "-c",
            example.replace("/runs/my-model/checkpoint_9000", str(EXAMPLE.source)),
            env={"PREFECT_API_URL": api},
        )
        eventually(
            lambda: flow_runs(api, "unshard-convert").count("COMPLETED") == 4, server, pause=2
        )
        assert steps_registered(tmp_path, "t5") == [100, 200, 300]
        assert len(services.versions(tmp_path, "my-model")) == 1
        assert sorted(flow_runs(api, "unshard-convert")) == ["COMPLETED"] * 4 + ["FAILED"]
        assert (
            services.registry(tmp_path)
            .get_model_version_by_alias("t5", "champion")
            .tags["training_step"]
            == "300"
        )
        server.terminate()
        server.wait(30)
    eventually(lambda: not answers(f"{api}/health"), seconds=10)


@pytest.mark.long
def test_the_pages_and_a_worker_from_a_work_pool(tmp_path):
    prefect_home = {"PREFECT_HOME": str(tmp_path / "prefect")}  # without other tests' looks
    run("unshard", "init", EXAMPLE.source, "--name", "numbers", cwd=tmp_path)
    with background("unshard", "ui", cwd=tmp_path, env=prefect_home) as ui:
        pages = eventually(
            lambda: re.search(r"MLflow: +(\S+)\nPrefect: (\S+)", ui.log.read_text()), ui
        )
        assert all(
            page.startswith("http://127.0.0.1:") and answers(page) for page in pages.groups()
        )
        env = prefect_home | {"PREFECT_API_URL": f"{pages[2]}/api"}
        run("prefect", "work-pool", "create", "unshard", "--type", "process", cwd=tmp_path, env=env)
        run("prefect", "deploy", "--all", cwd=tmp_path, env=env)
        run("prefect", "deployment", "run", "unshard-watch/pool", cwd=tmp_path, env=env)
        with background(
            "prefect", "worker", "start", "--pool", "unshard", cwd=tmp_path, env=env
        ) as worker:
            eventually(
                lambda: "COMPLETED" in flow_runs(env["PREFECT_API_URL"], "unshard-watch"),
                worker,
                pause=2,
            )
        assert len(services.versions(tmp_path, "numbers")) == 1


def test_every_nth_step_while_the_trainer_deletes_and_writes(tmp_path, prefect_server):
    run_folder = services.t5x_run(tmp_path / "run")
    for number, weights in [(200, 0), (300, 0), (400, 1), (600, 2)]:
        services.save_step(run_folder, f"checkpoint_{number}", weights)
    (tmp_path / "params.yaml").write_text(
        "models:\n  t5: {source: run, no_parity: true}\nwatch: {steps: 200, settle: 0.125}\n"
    )
    env = prefect_server | {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL"}
    looks = json.loads(
        run(sys.executable, "-c", WATCH_WHILE_THE_TRAINER_WORKS, cwd=tmp_path, env=env).stdout
    )
    assert looks == [
        [["checkpoint_200", "deleted"], ["checkpoint_400", "registered"]],
        [],
        [["checkpoint_600", "registered"]],
        [],
    ]


@pytest.mark.long
def test_the_watcher_follows_the_gin_and_a_rollback(tmp_path, prefect_server):
    run_folder = services.t5x_run(tmp_path / "run")
    for number, weights in [(100, 0), (200, 1)]:
        services.save_step(run_folder, f"checkpoint_{number}", weights)
    (tmp_path / "params.yaml").write_text("models:\n  t5: {source: run}\nwatch: {settle: 0}\n")
    env = prefect_server | {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL", log.SERVING: "1"}
    done = run(sys.executable, "-c", WATCH_EDITS_AND_A_ROLLBACK, cwd=tmp_path, env=env)
    assert json.loads(done.stdout) == [
        ["registered as models:/t5/1", "registered as models:/t5/2"],
        [],
        ["registered as models:/t5/3", "registered as models:/t5/4"],
        [],
        [],
        ["registered as models:/t5/4"],
    ]
    assert services.registry(tmp_path).get_registered_model("t5").aliases == {
        "champion": 4,
        "newest": 4,
    }
    assert done.stderr.count("t5: champion went to version 3 (step 100).") == 1
