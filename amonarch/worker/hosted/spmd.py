"""Lets a script that was written for `torchrun` set up and end its process groups as usual.

`RANK` counts through the whole mesh, also in a function that runs on a slice. The backend follows
the tensors, so `dist.get_backend()` says "amonarch", and the groups have no store. A library's
state, such as that of an `Accelerator`, lasts for as long as the worker does.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable

import torch.distributed as dist

from amonarch.errors import UsageError
from amonarch.torch_compat.patches import Patch
from amonarch.torch_compat.process_groups import MAKE_GROUP
from amonarch.worker.hosted.forwarding import (
    is_hosted,
    running,
)
from amonarch.worker.hosted.groups import HostedGroup


@Patch.SPMD.once
def install() -> None:
    """Before users' modules are imported, since they may import these functions by name."""
    for module in (dist, dist.distributed_c10d):
        Patch.SPMD.wrap(module, "init_process_group", _init)
        Patch.SPMD.wrap(module, "destroy_process_group", _destroy)
    Patch.SPMD.wrap(dist.distributed_c10d, MAKE_GROUP, _new)


def _init(plain: Callable[..., None], *args: object, **kwargs: object) -> None:
    if not is_hosted(None):
        return plain(*args, **kwargs)
    rank, size = dist.get_rank(), dist.get_world_size()
    if not any(group.size() == size for group in running.groups):
        raise UsageError(
            f"init_process_group() needs a function that was given a group of all {size} ranks; "
            "pass it mesh.process_group() of the whole mesh"
        )
    given = inspect.signature(plain).bind(*args, **kwargs).arguments
    for name, actual in (("rank", rank), ("world_size", size)):
        if given.get(name, -1) not in (-1, actual):
            raise UsageError(
                f"init_process_group() was given {name}={given[name]}, but this worker has "
                f"{name}={actual}; leave it out, or read it from ${name.upper()}"
            )


def _destroy(plain: Callable[..., None], group: dist.ProcessGroup | None = None) -> None:
    """Ours are kept, since later functions use them."""
    if not is_hosted(group):
        plain(group)


def _new(plain: Callable[..., object], *args: object, **kwargs: object) -> object:
    if not is_hosted(None):
        return plain(*args, **kwargs)
    given, size = inspect.signature(plain).bind(*args, **kwargs).arguments, dist.get_world_size()
    ranks = [int(rank) for rank in (range(size) if given.get("ranks") is None else given["ranks"])]
    if len(set(ranks)) < len(ranks) or not all(0 <= rank < size for rank in ranks):
        raise ValueError(f"new_group() takes distinct ranks from 0 to {size - 1}, not {ranks}")
    if dist.get_rank() in ranks:
        return _subgroup(tuple(sorted(ranks) if given.get("sort_ranks", True) else ranks))
    return None if given.get("use_local_synchronization") else dist.GroupMember.NON_GROUP_MEMBER


def _subgroup(members: tuple[int, ...]) -> HostedGroup:
    """What `new_group` gives to one of the members. Each of them chooses the same parent."""
    given = (group for group in running.groups if isinstance(group, HostedGroup))
    for parent in sorted(given, key=lambda group: group.members != members):
        if parent.members == members:
            return parent
        if set(members) <= set(parent.members):
            made = parent.subgroup(members)
            made.join_call()
            return made
    raise UsageError(
        f"a function can make a group of ranks {list(members)} only if it was given one that has "
        "them all; pass it mesh.process_group(), from a mesh with these ranks"
    )
