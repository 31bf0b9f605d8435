"""Whole processes, timed side by side with a plain copy and a load-everything script."""
