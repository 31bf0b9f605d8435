"""The entry point, and the only place that exits."""

import atexit
import gc
import signal
import sys

from unshard.cli import old_scripts
from unshard.cli.commands import app
from unshard.cli.failures import INTERRUPTED, explain
from unshard.privacy import switch_telemetry_off


def main() -> None:
    switch_telemetry_off()
    gc.set_threshold(200_000, 20, 100)  # imports and plans make millions of lasting objects
    atexit.register(gc.freeze)  # or exiting would walk through them all once more
    sys.setswitchinterval(0.0005)  # so that an import cannot starve the copying threads
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(old_scripts.translate(sys.argv[1:]), prog_name="unshard")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        sys.exit(explain(error))
