"""What the flows say: on Prefect's page, and in the log of `unshard serve`."""

import logging
import os
import sys
import time

from prefect import get_run_logger

from unshard.errors import UnshardError
from unshard.privacy import printable

SERVING = "UNSHARD_SERVING"  # in the environment, since each flow run is a process of its own


def say(text: str, level: int = logging.INFO) -> None:
    line = " ".join(printable(text).split())
    get_run_logger().log(level, "%s", line)
    if os.environ.get(SERVING):
        print(time.strftime("%Y-%m-%d %H:%M:%S"), line, file=sys.stderr, flush=True)


def _without_needless_traceback(record: logging.LogRecord) -> bool:
    error = record.exc_info and record.exc_info[1]
    if isinstance(error, UnshardError):
        record.exc_info = None
    return True


for _name in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_name).addFilter(_without_needless_traceback)
