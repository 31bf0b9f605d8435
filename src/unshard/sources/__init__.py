"""What a framework saved: finds it, reads its settings and names its tensors."""
