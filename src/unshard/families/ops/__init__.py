"""For each op: the weights of its Transformers module, its usual config, and its exact folds."""
