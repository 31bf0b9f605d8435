"""The entry point, and the only place that exits."""

import signal
import sys

from unshard.cli import old_scripts
from unshard.cli.commands import app
from unshard.cli.failures import INTERRUPTED, explain
from unshard.privacy import switch_telemetry_off


def main() -> None:
    switch_telemetry_off()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(old_scripts.translate(sys.argv[1:]), prog_name="unshard")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        sys.exit(explain(error))
