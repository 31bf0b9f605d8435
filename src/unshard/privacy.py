"""Nothing phones home, and no credential reaches a message."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

TELEMETRY_OFF = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}
# A password may hold anything, but digits that end the host's part are a port.
_USER = re.compile(r"""(?<=://)(?:[^/\s:@\[]*:(?!\d*[/\s'",)])[^\n@]*)?[^/\s]*@""")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")


@contextmanager
def telemetry_off(**more: str) -> Iterator[None]:
    """The libraries read these on import and on use. The caller's environment comes back."""
    added = {
        name: value for name, value in (TELEMETRY_OFF | more).items() if name not in os.environ
    }
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def without_credentials(text: object) -> str:
    """Removes the user, the password and the query from every address in the text."""
    return _QUERY.sub(r"\1", _USER.sub("", str(text)))


def printable(text: str) -> str:
    """A checkpoint's own text must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in without_credentials(text))


def has_unescaped_password(address: str) -> bool:
    """A client would take a part of such a password for the host, and quote it."""
    user = _USER.search(address)
    return bool(user and ":" in user[0] and re.search(r"[/?#]", user[0]))
