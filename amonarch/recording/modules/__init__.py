"""`compile(module)`: forward and backward as one replay each, joined by a node of autograd.

The module's own hooks, and its parameters' hooks, run at each call. Those of its submodules are
recorded. A tensor that it assigns, as in `self.aux_loss = ...`, is assigned by each replay, and
gradients flow through it. A call with gradients runs eagerly if it writes to an argument that
requires grad, borrows a tensor, or captures one that autograd has computed. A backward replay frees
its saved tensors only when it ends.
"""
