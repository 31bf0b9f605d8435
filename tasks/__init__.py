"""One thin Prefect task for each step, with its artifacts."""
