"""Records tiny checkpoints with the real frameworks, and checks unshard against them."""
