import functools
import gc
import json
import os
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import HealthCheck, settings

import unshard
from tests.support.cases import case
from unshard.cli.main import execute
from unshard.flows import server
from unshard.privacy import TELEMETRY_OFF
from unshard.tokenizer import auto_tokenizer
from unshard.weights import schema_check, schemas
from unshard.workers import GC_THRESHOLDS

os.environ.update(TELEMETRY_OFF)
gc.set_threshold(*GC_THRESHOLDS)
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL"):
    os.environ.pop(name, None)

common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=60, **common)
settings.register_profile("long", max_examples=3000, **common)
settings.load_profile("quick")


@contextmanager
def schemas_in_process(source, target):
    """The real schemas, without a second process for each of hundreds of conversions."""
    yield
    assert schemas.violations(source, target) == []


@contextmanager
def asking_in_process(name, started=auto_tokenizer.started):
    """The real answer, without a second process unless it is a refusal."""

    def ask_here(files):
        with tempfile.TemporaryDirectory() as folder:
            for file, data in files.items():
                Path(folder, file).write_bytes(data)
            answer = json.loads(json.dumps(auto_tokenizer.answer_of(Path(folder), lambda: None)))
        if isinstance(answer, dict):
            return answer
        with started(name) as ask:
            return ask(files)

    yield ask_here


@pytest.fixture(autouse=True, scope="session")
def fewer_processes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schema_check, "meanwhile", schemas_in_process)
        patch.setattr(schema_check, "started_early", nullcontext)
        patch.setattr(auto_tokenizer, "started", asking_in_process)
        yield


def pytest_collection_modifyitems(items):
    """Each of two workers gets a half that starts with slow tests, so neither ends on one."""
    slow = [item for item in items if item.get_closest_marker("services")]
    quick = [item for item in items if not item.get_closest_marker("services")]
    middle = len(quick) // 2
    items[:] = slow[::2] + quick[:middle] + slow[1::2] + quick[middle:]


def pytest_collection_finish():
    gc.freeze()  # all that was imported stays, so no later collection has to search it


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """A fixture's conversion, proven and shared. Copy the folder before changing it."""

    @functools.cache
    def convert(name):
        out = tmp_path_factory.mktemp(name) / "out"
        return unshard.convert(
            case(name).source, out, expect=case(name).expected, **case(name).options
        )

    return convert


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and returns all that it printed."""

    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as ending:
            execute(list(map(str, arguments)))
        said = "".join(capsys.readouterr())
        assert ending.value.code == code and "Traceback" not in said, said
        return said

    return run


@pytest.fixture(scope="session")
def prefect_home(tmp_path_factory):
    """The environment for commands that start their own Prefect server."""
    return {"PREFECT_HOME": str(tmp_path_factory.mktemp("prefect"))}


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    """The environment for commands that find one running, which spares each of them its start."""
    home = tmp_path_factory.mktemp("prefect-server")
    running, url = server.start(home)
    try:
        running.wait_until_up(server.HEALTH)
        yield {"PREFECT_HOME": str(home), "PREFECT_API_URL": url}
    finally:
        running.stop()
