"""Holds unshard to the real llama.cpp."""
