"""Makes process groups by hand, and enters them in the tables of `torch.distributed`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch

from amonarch.torch_compat.dispatcher import Function


def gloo_backend(
    store: torch.distributed.Store, rank: int, size: int, timeout: timedelta, device: object
) -> torch.distributed.ProcessGroupGloo:
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [device]
    options._timeout = timeout
    options._threads = 1  # failing to start a second one would abort the process
    return gloo(store, rank, size, options)


def gloo_greeting(entry: bytes, rank: int, size: int) -> bytes:
    """What `rank` says first when it dials the member that put `entry` in gloo's store."""
    return entry[-8 * (size - rank) :][:8]


def gloo_device(host: str) -> object:
    """It listens on a port of `host`, and has a thread."""
    return torch.distributed.ProcessGroupGloo.create_device(hostname=host)


def wrap_object_collectives(pack: Function, unpack: Function) -> None:
    """They are given torch's own function first, and then its arguments.

    Those are `(object, device, group)` and `(bytes, size, group)`.
    """
    c10d: Any = torch.distributed.distributed_c10d
    c10d._object_to_tensor = functools.partial(pack, c10d._object_to_tensor)
    c10d._tensor_to_object = functools.partial(unpack, c10d._tensor_to_object)


def source_rank(receive: torch.distributed.Work) -> int:
    return receive._source_rank()


def all_gather_flat(
    backend: Any, output: torch.Tensor, source: torch.Tensor
) -> torch.distributed.Work:
    return backend._allgather_base(output, source)


def register_group(
    group: object, name: str, members: Sequence[int], backend: str, device: str, store: object
) -> None:
    """Makes `torch.distributed`'s functions, DDP and DTensor accept a group made by hand."""
    c10d: Any = torch.distributed.distributed_c10d
    world, tag = c10d._world, f"ptd:{name}"
    world.pg_map[group] = (backend, store)
    world.pg_names[group] = name
    world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(members)}
    world.pg_backend_config[group] = "cpu:gloo,cuda:nccl" if device == "cuda" else "cpu:gloo"
    world.pg_to_tag[group] = tag
    for key in ("", tag):
        world.tags_to_pg.setdefault(key, []).append(group)
    c10d._register_process_group(name, group)


def unregister_group(group: object) -> None:
    c10d: Any = torch.distributed.distributed_c10d
    world = c10d._world
    c10d._unregister_process_group(world.pg_names.pop(group))
    del world.pg_map[group], world.pg_group_ranks[group], world.pg_backend_config[group]
    del world.tags_to_pg[world.pg_to_tag.pop(group)]
    world.tags_to_pg[""].remove(group)


#: The function of `distributed_c10d` that `new_group` calls, under whatever name it was imported.
MAKE_GROUP = "_new_group_with_tag"


def make_default_group(group: torch.distributed.ProcessGroup) -> None:
    torch.distributed.distributed_c10d._update_default_pg(group)


def group_over(
    rank: int, size: int, host: object, device: object
) -> torch.distributed.ProcessGroup:
    """A `ProcessGroup` of a gloo backend, and of an NCCL one if `device` is another."""
    group: Any = torch.distributed.ProcessGroup(torch.distributed.HashStore(), rank, size)
    group._set_default_backend(group.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, host)
    if device is not host:
        group._register_backend(torch.device("cuda"), group.BackendType.NCCL, device)
    return group
