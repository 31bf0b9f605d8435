"""The source's vocabulary as a tokenizer.json that gives the source's own ids."""
