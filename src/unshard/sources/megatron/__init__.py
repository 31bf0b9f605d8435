"""NeMo 1.x, NeMo 2, Megatron-LM and Megatron-Bridge."""
