"""For each op: its math as a frozen value, and Megatron's settings and tensor names for it."""
