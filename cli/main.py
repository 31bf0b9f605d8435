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

TIDY_SECONDS = 6
# Transformers imports these if it finds them, for images and training.
UNNEEDED = ("scipy", "sklearn", "torchvision", "PIL")


def main() -> None:
    gc.set_threshold(200_000, 20, 100)  # imports and plans make millions of lasting objects
    atexit.register(gc.freeze)  # or exiting would walk through them all once more
    sys.setswitchinterval(0.0005)  # so that an import cannot starve the copying threads
    sys.modules.update(dict.fromkeys(UNNEEDED))  # type: ignore[arg-type]
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    os.environ.update(TELEMETRY_OFF | dict(os.environ))
    execute(sys.argv[1:])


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
