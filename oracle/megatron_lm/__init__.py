"""Runs Megatron-LM on a CPU."""
