"""Runs the schemas in a second process, where importing pandera cannot hold up the copy."""

import json
import os
import subprocess
import sys
import tempfile
from typing import Any

from unshard.errors import Refusal

# Collecting garbage and tidying up would take as long again as the import.
_PROGRAM = """
import gc, json, os, sys
gc.disable()
from unshard.weights.schemas import violations
print(json.dumps(violations(*json.load(sys.stdin))), flush=True)
os._exit(0)
"""


class SchemaCheck:
    def __init__(self, source: list[dict[str, Any]], target: list[dict[str, Any]]) -> None:
        with tempfile.TemporaryFile() as manifests:  # a pipe would block until the import is done
            manifests.write(json.dumps([source, target]).encode())
            manifests.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM],
                stdin=manifests,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # its idle threads spin
            )

    def require(self) -> None:
        answer, errors = self._process.communicate()
        if self._process.returncode:
            raise RuntimeError(f"The schema check could not run:\n{errors}")
        if violations := json.loads(answer):
            raise Refusal(*violations)

    def close(self) -> None:
        with self._process:
            self._process.kill()
