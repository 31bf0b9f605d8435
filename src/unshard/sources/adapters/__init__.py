"""LoRA and DoRA, as NeMo, Megatron-Bridge and the trainers on top of them save them."""
