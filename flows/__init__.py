"""Prefect flows: one conversion, many, and the schedule."""

from unshard.privacy import telemetry_off

with telemetry_off():
    import prefect  # noqa: F401
