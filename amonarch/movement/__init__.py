"""Moving values: to the controller and from it, among ranks, and between streams.

An *errand* is a change of spread that runs on a second stream. A *twin* is the handle that
`distribute` made of a local tensor.

`distribute` moves a tensor once, however often it appears, with its `.grad`, hooks and attributes.
The other functions give each place in a plain container a result of its own, so `reduce([x, x],
"dp")` gives two tensors. Optimizers, datasets and loaders are left as they are.

Parameters that are tied or share memory stay so, even across two calls of `distribute`. A tie that
cannot hold is refused: on two meshes, split in two ways, with different dtypes, or reaching beyond
the memory that the first call uploaded. A shared buffer is copied to each mesh.

The backward of `prod`, `min` and `max` gathers the group's values, and ranks that tie share the
gradient equally. The backward of `to_mesh` sums over the broadcast, and gives zeros to ranks that
sent nothing. A lent tensor that autograd may need stays in memory until its graph is gone.
"""
