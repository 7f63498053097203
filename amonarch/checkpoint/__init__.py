"""`save` and `load`. The stored format is described in docs/checkpoint-format.md.

A load that is called while a save to its directory is in flight reads that save. If the save fails,
so do the load and the remote tensors of its `into`. A save that raises `WorkerLost` may still have
been committed, so a load blocks until that is decided. Separate controllers are not ordered, but of
two saves at once, at least one succeeds.

A save is an *obligation*: it is finished even when an exception closes the mesh. It is given up if
no worker makes progress for `stall_after` seconds, with one more second for every 10 MB.

Outside `into`, a global tensor is loaded with its saved splits along the mesh dimensions of the
same names. State that an optimizer has yet to make gets its parameter's sharding, if the model is
in `into` too. State dicts do not name their parameters, so such state is matched in order with the
tensors that were saved with its shape and sharding. State that ends up in another sharding is split
anew at the next step. Parameter groups that were added since the save stay, with no state.
"""
