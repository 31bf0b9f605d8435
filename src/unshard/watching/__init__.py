"""Which steps of the watched runs are due, and what has become of the others."""
