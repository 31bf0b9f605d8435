"""Bytes in, named lazy tensors out. A container knows no model."""
