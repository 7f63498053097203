"""What `fsdp=` and `dtype=` do while a model runs.

A *block* is the modules whose parameters are gathered and freed together: an item of a
`ModuleList`, `Sequential` or `ModuleDict`, or a submodule beside those. An item that holds much of
the model is divided in its turn, and a very small block joins the next. Parameters that a module
holds beside its blocks stay gathered while that module runs.

1. `tables.py` answers `self.weight` with a gathered copy, which has no memory yet. Its *form* is
   the spread and dtype in which forward sees the parameter.
2. The first command that reads a copy calls the model's *residence*, which waits for that block and
   starts to gather the next on a second stream. A module's position in its model is its *seat*.
3. When forward turns to another block, `copies.py` frees the copy on the workers. Autograd keeps
   the handles that it has saved.
4. Backward reads such a handle, which is step 2 again. Gradients are reduce-scattered on a third
   stream.

Under `dtype`, the floating-point arguments of the model, and of each submodule that has parameters
of its own, are cast, and results stay in the dtype in which they were computed. Under
`keep_gathered`, calls with no backward share the blocks until a parameter is written.
"""
