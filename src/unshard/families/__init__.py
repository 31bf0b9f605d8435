"""One small file for each Transformers class: its config and its layout rules. None does I/O."""
