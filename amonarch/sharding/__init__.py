"""Global tensors: one value whose parts lie on the ranks of a mesh."""
