"""T5X and Flaxformer."""
