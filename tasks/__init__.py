"""One thin Prefect task for each step, with its artifacts."""

from unshard.privacy import switch_telemetry_off

switch_telemetry_off()
