"""Test-only code: fixtures, writers of the source formats, and planted faults."""
