"""Servers that we start. They bind to loopback, and end when we do, even after a SIGKILL.

As a program, this runs a module and ends its process group once its standard input closes.
"""

import gc
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from contextlib import suppress
from http.client import HTTPException

from unshard.privacy import TELEMETRY_OFF
from unshard.workers import GC_THRESHOLDS

HOST = "127.0.0.1"
START_SECONDS = 300
STOP_SECONDS = 3


class Server:
    def __init__(
        self, module: str, arguments: list[str], port: int, environment: dict[str, str]
    ) -> None:
        self.url = f"http://{HOST}:{port}"
        self._module = module
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                __name__,
                module,
                *arguments,
                "--host",
                HOST,
                "--port",
                str(port),
            ],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=TELEMETRY_OFF | dict(os.environ) | environment,
            start_new_session=True,
        )

    def wait_until_up(self, health_path: str) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not answers(self.url + health_path):
            if self._process.poll() is not None or time.monotonic() > deadline:
                self._log.seek(0)
                last_words = self._log.read().decode(errors="replace")[-1500:]
                raise ChildProcessError(f"The {self._module} server did not start:\n{last_words}")
            time.sleep(0.1)

    def stop(self) -> None:
        with self._log, self._process:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self._process.pid, signal.SIGTERM)
                self._process.wait(STOP_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)


def answers(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(url, timeout=5):
            return True
    except OSError, HTTPException:
        return False


def free_port(preferred: int = 0) -> int:
    try:
        with socket.create_server((HOST, preferred)) as listener:
            return int(listener.getsockname()[1])
    except OSError:
        if not preferred:
            raise
        return free_port()


def _end_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    gc.set_threshold(*GC_THRESHOLDS)
    sys.argv = sys.argv[1:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
