"""Runs the schemas in a second process, where importing pandera cannot hold up the copy."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import IO

from unshard.errors import Refusal
from unshard.weights.manifests import Row

# Collecting garbage during the import, Arrow's strings and tidying up would each add to the time.
_PROGRAM = """
import gc, json, os, sys
gc.disable()
sys.modules["pyarrow"] = None
from unshard.weights.schemas import violations
gc.freeze()
gc.enable()
sys.stdin.readline()
manifests = open(int(sys.argv[1]))
source, target = (map(json.loads, iter(manifests.readline, "\\n")) for _ in range(2))
print(json.dumps(violations(source, target)), flush=True)
os._exit(0)
"""
_Checker = tuple[subprocess.Popen[str], IO[str]]
_waiting: ContextVar[_Checker | None] = ContextVar("waiting", default=None)


@contextmanager
def started_early() -> Iterator[None]:
    """For a program that will convert once, and has its own imports still to do."""
    with _start() as checker:
        token = _waiting.set(checker)
        try:
            yield
        finally:
            _waiting.reset(token)


@contextmanager
def meanwhile(source: Iterable[Row], target: Iterable[Row]) -> Iterator[None]:
    """Refuses at the end, if the manifests break their schemas."""
    with ExitStack() as stack:
        process, manifests = _waiting.get() or stack.enter_context(_start())
        _waiting.set(None)
        for rows in (source, target):
            manifests.writelines(json.dumps(row) + "\n" for row in rows)
            manifests.write("\n")
        manifests.seek(0)
        assert process.stdin and process.stdout
        process.stdin.close()  # its sign to begin
        yield
        output = process.stdout.read()
        if process.wait():
            raise RuntimeError(f"The schema check could not run:\n{output}")
    if violations := json.loads(output.splitlines()[-1]):
        raise Refusal(*violations)


@contextmanager
def _start() -> Iterator[_Checker]:
    with (
        tempfile.TemporaryFile("w+") as manifests,  # a pipe would block during the import
        subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, str(manifests.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[manifests.fileno()],
            text=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # its idle threads spin
        ) as process,
    ):
        try:
            yield process, manifests
        finally:
            process.kill()
