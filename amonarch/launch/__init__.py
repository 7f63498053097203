"""Ways to start workers and get a mesh over them.

A *launcher* starts supervisors, or admits them. The controller connects to nobody.

A Ray that `ray_mesh` starts has no dashboard process, which would contact the clouds' metadata
services even with usage reporting off.

A Slurm job has a task for each rank. On each node the first task becomes the supervisor of them
all, and the others end at once. Each worker has the `SLURM_PROCID` and `SLURM_LOCALID` of its task,
and the controller's environment without the variables of any Slurm job that it runs in. With
several `clusters`, later jobs of a mesh go to the one that Slurm chose first.
"""
