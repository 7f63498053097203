"""The `torch.distributed` groups that users' functions get, and what a failure does to them.

A function that fails may have left its peers in a collective. So its rank has the group aborted,
and after every call the members tell each other whether to connect anew.
"""

from __future__ import annotations

import contextlib
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from amonarch.errors import UsageError
from amonarch.protocol import torch_private
from amonarch.protocol.commands import GroupSpec
from amonarch.protocol.replies import Failure, GroupBroken
from amonarch.protocol.torch_private import pytree, storage_key
from amonarch.worker.context import Context
from amonarch.worker.groups import CAUSE_PATIENCE, Broken, Group

_BACKEND = "amonarch"
_RETURNED = -1
_POINT_TO_POINT = ("send", "recv", "recv_anysource")
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier", "gather", "scatter"),
    *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
    *("all_gather_single", "all_gather_single_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("alltoall", "alltoall_base", "all_to_all_single"),
)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.groups: Sequence[HostedGroup] = ()
        self.written: set[int] = set()


_thread = _Thread()
_registering = threading.Lock()


class _Forwarding(dist.ProcessGroup):
    """A group whose collectives all go through `forward`.

    As it is, it serves as torch's default: it stands for the running function's group of all ranks.
    """

    def __init__(self, name: str, members: tuple[int, ...], rank: int, device: str) -> None:
        super().__init__(members.index(rank), len(members))  # type: ignore[call-arg,arg-type]
        self.members = members
        self._name = name
        self._device = torch.device(device)
        torch_private.register_group(self, name, members, _BACKEND, device, _RefusingStore())

    def forward(self, method: str, args: Any, kwargs: Any) -> Any:
        for group in _thread.groups:
            if group.members == self.members:
                return group.forward(method, args, kwargs)
        raise UsageError(
            "this function was given no group of all ranks to be its default; pass "
            "mesh.process_group(...) to it, and name that in the collective's `group=`"
        )

    def getBackendName(self) -> str:
        return _BACKEND

    def getGroupName(self) -> str:
        return self._name

    @property
    def _device_types(self) -> list[torch.device]:  # type: ignore[override]
        return list({torch.device("cpu"): None, self._device: None})

    def __reduce__(self) -> Any:
        raise UsageError("a process group cannot leave its worker; keep it in an OpaqueRef")


def _forwarder(method: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self.forward(method, args, kwargs)


for _method in (*_COLLECTIVES, *_POINT_TO_POINT, "_get_backend"):
    if hasattr(dist.ProcessGroup, _method):
        setattr(_Forwarding, _method, _forwarder(_method))


class HostedGroup(_Forwarding):
    def __init__(self, context: Context, spec: GroupSpec) -> None:
        members = spec.layout.group(context.rank, spec.dims)
        shared, device = context.shared, context.device.type
        with _registering:
            if not dist.is_initialized():
                dist.Backend.register_backend(_BACKEND, _refuse_new_group, devices=["cpu", "cuda"])
                everyone = tuple(range(shared.size))
                torch_private.set_default_group(
                    _Forwarding("default", everyone, context.rank, device)
                )
            super().__init__(f"{context.stream} {members}", members, context.rank, device)
        self._context = context
        self._era = self._generation = 0
        self._in_call = False
        self._connected: tuple[Group, Any] | None = None

    def forward(self, method: str, args: Any, kwargs: Any) -> Any:
        if not self._in_call or self._connected is None:
            raise UsageError(
                "a process group works only in a function that was given it, or given an "
                "OpaqueRef that was made or mutated with it; pass the group to this one too"
            )
        group, inner = self._connected
        group.check()
        tensors = _tensors_in((args, kwargs))
        if method in _COLLECTIVES:
            self._announce(group, method, tensors)
        if method != "send" and args:
            _thread.written.update(storage_key(t) for t in _tensors_in(args[0]))
        # Gloo reads and writes a tensor's memory as if it were contiguous.
        copies = {id(t): (t, t.contiguous()) for t in tensors if not t.is_contiguous()}
        if copies:
            args, kwargs = pytree.tree_map(
                lambda leaf: copies.get(id(leaf), (leaf, leaf))[1], (args, kwargs)
            )
        work = getattr(inner, method)(*args, **kwargs)
        if method in _POINT_TO_POINT:
            return _CopyingBack(work, copies.values()) if copies and method != "send" else work
        if method in _COLLECTIVES and work is not None:
            if all(tensor.is_cpu for tensor in tensors):
                group.finish(work)
            if copies:
                _CopyingBack(work, copies.values()).wait()
        return work

    def _announce(self, group: Group, method: str, tensors: list[torch.Tensor]) -> None:
        """Gloo would wait forever for a member that has returned, and abort on unequal sizes."""
        uniform = not method.startswith(("gather", "scatter", "alltoall", "all_to_all", "barrier"))
        ours = (method, [(tensor.dtype, tensor.numel()) for tensor in tensors if uniform])
        digest = zlib.crc32(repr(ours).encode())
        theirs = group.gather(torch.tensor([digest], device="cpu")).view(-1).tolist()
        for member, other in zip(self.members, theirs, strict=True):
            if other != digest:
                did = (
                    "returned without calling" if other == _RETURNED else "called something unlike"
                )
                raise UsageError(
                    f"rank {member} {did} this {method} of {ours[1]}; all members of a group must "
                    "call the same collectives, in the same order and with the same sizes"
                )

    def begin(self) -> None:
        """Connects. Every member does, even one that will skip the function."""
        self._in_call = True
        era = self._context.shared.groups.era(self.members, self._context.epoch)
        if era != self._era:
            self._era, self._generation, self._connected = era, 0, None
        if self._connected is None:
            group = self._current()
            host, own = group.backend(), group.backend(on_device=True)
            inner = torch_private.group_over(self.rank(), self.size(), host, own)
            self._connected = (group, inner)

    def cause(self) -> Failure | None:
        return self._current().failure

    def report(self, failure: Failure) -> None:
        self._context.shared.reply(GroupBroken(self._current().label, self.members, 0, failure))

    def vouch(self) -> None:
        if self._context.device.asynchronous:
            self._current().vouch()

    def end(self, failed: bool) -> None:
        self._in_call = False
        context = self._context
        if not failed:
            with contextlib.suppress(Broken, RuntimeError):  # the verdict will say
                self._current().gather(torch.tensor([_RETURNED]))
        verdicts = context.shared.groups.get(f"verdicts {context.stream}", self.members, self._era)
        with contextlib.suppress(Broken, RuntimeError):  # a member is lost, as the next call finds
            failed = bool(verdicts.gather(torch.tensor([int(failed)])).any())
        if failed:
            self._current().hang_up()
            self._connected = None
            self._generation += 1

    def _current(self) -> Group:
        label = f"hosted {self._context.stream} {self._generation}"
        group = self._context.shared.groups.get(label, self.members, self._era)
        group.hangs_up_on_abort = True
        return group


class _CopyingBack:
    """Work on contiguous copies of tensors, which are given their results when it has finished."""

    def __init__(self, work: Any, copies: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self._work = work
        self._copies = list(copies)

    def wait(self, *timeout: Any) -> Any:
        finished = self._work.wait(*timeout)
        while self._copies:
            original, copy = self._copies.pop()
            if not torch.equal(original, copy):
                original.detach().copy_(copy)
        return finished

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves(tree)
    return [t for t in leaves if isinstance(t, torch.Tensor) and t.layout is torch.strided]


def written_by_collective(storage: int) -> bool:
    """In the running function. Collectives bump no version counter."""
    return storage in _thread.written


def _refuse_new_group(*_: Any, **__: Any) -> Any:
    raise UsageError(
        "a remote function cannot make process groups, since a failure could not free their "
        "members; pass it mesh.process_group(dims), and use DeviceMesh.from_group for DTensor"
    )


class _RefusingStore(dist.Store):
    set = get = add = wait = _refuse_new_group


def hosted_group(context: Context, spec: GroupSpec) -> HostedGroup:
    """One for each set of members on a stream, however it is spelled."""
    members = spec.layout.group(context.rank, spec.dims)
    if members not in context.hosted_groups:
        context.hosted_groups[members] = HostedGroup(context, spec)
    group: HostedGroup = context.hosted_groups[members]
    return group


class Hosting:
    """The groups of one call."""

    def __init__(self, groups: Sequence[HostedGroup]) -> None:
        self._groups = list(dict.fromkeys(groups))

    def begin(self) -> Failure | None:
        failures = []
        for group in self._groups:
            try:
                group.begin()
            except Broken as broken:
                failures.append(broken.failure)
        return min(failures, default=None)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        _thread.groups = self._groups
        try:
            yield
            for group in self._groups:
                group.vouch()
        finally:
            _thread.groups, _thread.written = (), set()

    def cause_of(self, error: BaseException) -> Failure | None:
        """A peer's failure, if that is why this rank's function raised."""
        if not self._groups:
            return None
        # A peer that hangs up may be noticed before the controller's word of the reason arrives.
        patience = CAUSE_PATIENCE if type(error) is RuntimeError and "gloo" in str(error) else 0
        deadline = time.monotonic() + patience
        while True:
            cause = min(filter(None, (group.cause() for group in self._groups)), default=None)
            if cause or time.monotonic() >= deadline:
                return cause
            time.sleep(0.005)

    def end(self, failure: Failure | None) -> None:
        if failure is not None:
            for group in self._groups:
                group.report(failure)
        for group in self._groups:
            group.end(failure is not None)
