"""How the ranks of one host pass host tensors to each other."""
