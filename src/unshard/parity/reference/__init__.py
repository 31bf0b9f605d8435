"""Each source framework's forward pass in plain torch, on its own tensors in their own layout."""
