"""The entry point, and the only place that exits."""

import atexit
import gc
import os
import signal
import sys
import threading

from unshard.cli import old_scripts
from unshard.cli.commands import app
from unshard.cli.failures import INTERRUPTED, explain
from unshard.privacy import TELEMETRY_OFF
from unshard.workers import GC_THRESHOLDS

TIDY_SECONDS = 6
# torch and Transformers import these if they find them, for images, training and fused kernels.
UNNEEDED = ("scipy", "sklearn", "torchvision", "PIL", "kernels", "triton")


def main() -> None:
    gc.set_threshold(*GC_THRESHOLDS)
    sys.modules.update(dict.fromkeys(UNNEEDED))  # type: ignore[arg-type]
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    os.environ.update(TELEMETRY_OFF | dict(os.environ))
    code = 1
    atexit.register(lambda: _end(code))  # the first, so it runs after the libraries' own
    try:
        execute(sys.argv[1:])
    except SystemExit as end:
        code = int(end.code or 0)
        raise


def _end(code: int) -> None:
    """Without freeing the objects of torch and Transformers one by one, which is slow."""
    sys.stdout.flush()
    os._exit(code)


def _interrupt(*_: object) -> None:
    """Tidies up if that is quick. An abrupt end is safe too, and takes our servers with it."""
    deadline = threading.Timer(TIDY_SECONDS, os._exit, [INTERRUPTED])
    deadline.daemon = True
    deadline.start()
    raise KeyboardInterrupt


def execute(arguments: list[str]) -> None:
    """Always ends with SystemExit."""
    try:
        app(old_scripts.translate(arguments), prog_name="unshard")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        sys.exit(explain(error))
