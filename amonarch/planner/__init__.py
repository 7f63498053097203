"""`amonarch plan`: ranks the ways to train a transformers model, by simulating each."""
