"""Nothing phones home, and no credential reaches a message."""

import os
import re

_TELEMETRY_OFF = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


def switch_telemetry_off() -> None:
    """The libraries read these when they are imported."""
    for name, value in _TELEMETRY_OFF.items():
        os.environ.setdefault(name, value)


def without_credentials(text: object) -> str:
    """Removes the user, the password and the query from every address in the text."""
    without_users = re.sub(r"(?<=://)[^/\s]*@", "", str(text))
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", without_users)
