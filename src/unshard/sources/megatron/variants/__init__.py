"""Math that a class or a layer spec of NeMo 2 or Bridge adds, and that no key shows."""
