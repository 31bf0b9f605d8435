"""Runs Megatron-Bridge on a CPU."""
