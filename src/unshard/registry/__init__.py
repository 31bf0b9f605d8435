"""MLflow. Nothing else imports it."""

from unshard.privacy import switch_telemetry_off

switch_telemetry_off()
