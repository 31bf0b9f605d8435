"""Failures as messages and exit codes."""

import sys
import traceback

from unshard.errors import ParityFailure, Refusal, UsageError
from unshard.privacy import printable

INTERRUPTED = 130
_KINDS: list[tuple[type[Exception], str, int]] = [
    (UsageError, "Wrong usage", 2),
    (Refusal, "Refused", 3),
    (ParityFailure, "Parity failed", 4),
    (OSError, "Failed", 1),
]


def exit_code(error: Exception) -> int:
    return next((code for kind, _, code in _KINDS if isinstance(error, kind)), 1)


def explain(error: Exception, subject: str = "") -> int:
    """Prints the failure, and returns its exit code. Only a bug gets a traceback."""
    for kind, label, code in _KINDS:
        if isinstance(error, kind):
            _say(f"{label}{f' ({subject})' if subject else ''}: {error}")
            return code
    _say("".join(traceback.format_exception(error)))
    return 1


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)
