"""For each op: its reference in plain torch, and the probes that reach its corners."""
