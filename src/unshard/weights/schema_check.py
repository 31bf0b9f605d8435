"""Runs the schemas in a second process, where importing pandera cannot hold up the copy."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from typing import Self

from unshard.errors import Refusal
from unshard.weights.manifests import Row

# Collecting garbage during the import, and tidying up, would double the time.
_PROGRAM = """
import gc, json, os, sys
gc.disable()
from unshard.weights.schemas import violations
gc.freeze()
gc.enable()
source, target = (map(json.loads, iter(sys.stdin.readline, "\\n")) for _ in range(2))
print(json.dumps(violations(source, target)), flush=True)
os._exit(0)
"""
# OpenBLAS's idle threads spin, and Arrow's own allocator keeps what it frees.
_FRUGAL = {"OPENBLAS_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}


class SchemaCheck:
    def __init__(self, source: Iterable[Row], target: Iterable[Row]) -> None:
        with tempfile.TemporaryFile("w+") as manifests:  # a pipe would block during the import
            for rows in (source, target):
                manifests.writelines(json.dumps(row) + "\n" for row in rows)
                manifests.write("\n")
            manifests.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM],
                stdin=manifests,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env=os.environ | _FRUGAL,
            )

    def require(self) -> None:
        answer, errors = self._process.communicate()
        if self._process.returncode:
            raise RuntimeError(f"The schema check could not run:\n{errors}")
        if violations := json.loads(answer):
            raise Refusal(*violations)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()
