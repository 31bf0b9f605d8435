"""Prefect flows: the order of the tasks, fan-out and serving."""

from unshard.privacy import switch_telemetry_off

switch_telemetry_off()
