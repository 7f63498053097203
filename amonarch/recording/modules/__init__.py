"""`compile(module)`: forward and backward as one replay each, joined by a node of autograd."""
