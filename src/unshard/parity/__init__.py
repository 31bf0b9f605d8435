"""The gate. It needs only torch, Transformers and numpy, and shares no code with the mapping."""
