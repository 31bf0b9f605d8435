import functools
import os
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import HealthCheck, settings

import unshard
from tests.support.cases import case
from unshard.cli.main import execute
from unshard.privacy import TELEMETRY_OFF
from unshard.tokenizer import auto_tokenizer
from unshard.weights import schema_check, schemas

os.environ.update(TELEMETRY_OFF)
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
def asking_once(name, started=auto_tokenizer.started, answers={}):  # noqa: B006
    """The real answer, without a second process each time for the same files."""

    def ask_once(files):
        if (key := tuple(files.items())) not in answers:
            with started(name) as ask:
                answers[key] = ask(files)
        return answers[key]

    yield ask_once


@pytest.fixture(autouse=True, scope="session")
def fewer_processes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schema_check, "meanwhile", schemas_in_process)
        patch.setattr(schema_check, "started_early", nullcontext)
        patch.setattr(auto_tokenizer, "started", asking_once)
        yield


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
