"""Real processes, as a user would start them."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

OVERLAY = Path(__file__).parents[2] / ".venv-4.57"  # on PYTHONPATH, it gives Transformers 4.57


def run(*command, cwd=None, code=0, env=None, **options):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=400,
        **options,
    )
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


@contextmanager
def background(*command, cwd, env=None):
    """Its output goes to a file in `cwd`, whose path is the process's `log`."""
    log = cwd / f"{command[0]}-{time.monotonic_ns()}.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env=os.environ | (env or {}),
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    process.log = log
    try:
        yield process
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(15)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def eventually(condition, process=None, seconds=240, pause=0.5):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        is_alive = process is None or process.poll() is None
        assert is_alive and time.monotonic() < deadline, process and process.log.read_text()[-4000:]
        time.sleep(pause)
    return result
