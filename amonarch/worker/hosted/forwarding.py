"""What `torch.distributed` sees: groups that pass each call on, and a default group."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import torch
import torch.distributed as dist

from amonarch.errors import UsageError
from amonarch.torch_compat import nccl
from amonarch.torch_compat.patches import Patch
from amonarch.torch_compat.process_groups import make_default_group, register_group
from amonarch.worker.hosted.collective_terms import COLLECTIVES, POINT_TO_POINT

_BACKEND = "amonarch"
EXPECT_BATCH = "expect a batch"


class RunningCall(threading.local):
    """The groups that this thread's function was given, and the storages that they have written."""

    def __init__(self) -> None:
        self.groups: Sequence[ForwardingGroup] = ()
        self.written: set[int] = set()


running = RunningCall()


class ForwardingGroup(dist.ProcessGroup):
    """A group whose collectives all go through `forward`.

    As it is, it serves as torch's default: it stands for the running function's group of all ranks.
    """

    def __init__(self, name: str, members: tuple[int, ...], rank: int, device: str) -> None:
        super().__init__(members.index(rank), len(members))  # type: ignore[call-arg,arg-type]
        self.members = members
        self._name = name
        self._device = torch.device(device)
        self._register()

    def _register(self) -> None:
        device, store = self._device.type, _RefusingStore()
        register_group(self, self._name, self.members, _BACKEND, device, store)

    def forward(self, method: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        for group in running.groups:
            if group.members == self.members:
                return group.forward(method, args, kwargs)
        raise UsageError(
            "this function was given no group of all ranks to be its default; pass "
            "mesh.process_group(...) to it, and name that in the collective's `group=`"
        )

    def gather_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: dist.GatherOptions
    ) -> object:
        """Since torch 2.14. As a `gather`, it needs no checks of its own."""
        is_root = self.rank() == opts.rootRank
        rows = [list(output.view(self.size(), *input.shape))] if is_root else []
        return self.forward("gather", [rows, [input], opts], {})

    gather_into_tensor = gather_single

    def getBackendName(self) -> str:
        return _BACKEND

    def getGroupName(self) -> str:
        return self._name

    @property
    def _device_types(self) -> list[torch.device]:  # type: ignore[override]
        return list({torch.device("cpu"): None, self._device: None})

    def __reduce__(self) -> NoReturn:
        raise UsageError("a process group cannot leave its worker; keep it in an OpaqueRef")


def _forwarder(method: str) -> Callable[..., object]:
    return lambda self, *args, **kwargs: self.forward(method, args, kwargs)


for _method in (*COLLECTIVES, *POINT_TO_POINT, "_get_backend", nccl.BEGIN_BATCH, nccl.END_BATCH):
    if hasattr(dist.ProcessGroup, _method):
        setattr(ForwardingGroup, _method, _forwarder(_method))


def is_hosted(group: dist.ProcessGroup | None) -> bool:
    return isinstance(dist.group.WORLD if group is None else group, ForwardingGroup)


def written_by_collective(storage: int) -> bool:
    """In the running function. Collectives bump no version counter."""
    return storage in running.written


@Patch.DEFAULT_GROUP.once
def set_default_group(size: int, rank: int, device: str, host: str) -> None:
    if not dist.is_initialized():
        # Nothing listens there. Without these, accelerate refuses to start or changes the threads.
        os.environ.setdefault("MASTER_ADDR", host)
        os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
        dist.Backend.register_backend(_BACKEND, _refuse_new_group, devices=["cpu", "cuda"])
        make_default_group(ForwardingGroup("default", tuple(range(size)), rank, device))


@Patch.BATCHES.once
def watch_batches() -> None:
    def announce(operations: Sequence[dist.P2POp]) -> None:
        group = operations[0].group or dist.group.WORLD
        count = sum(not operation.tensor.is_cpu for operation in operations)
        if isinstance(group, ForwardingGroup) and count:
            group.forward(EXPECT_BATCH, [count], {})

    nccl.watch_batches(announce)


def _refuse_new_group(*_: object, **__: object) -> NoReturn:
    raise UsageError(
        "a remote function's groups have no store and cannot be split; make a group with "
        "new_group(), or pass the function mesh.process_group(dims)"
    )


class _RefusingStore(dist.Store):
    set = get = add = wait = _refuse_new_group
