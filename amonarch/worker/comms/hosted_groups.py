"""The `torch.distributed` groups that users' functions get, and what a failure does to them.

Members count their calls, and a connection is named after the call that makes it. A member whose
call goes wrong drops its connection, and says so through the controller. That ends the call for
every peer, and the next one too for a peer that has begun it on the old connection. So no two
members can be in different calls on one connection, and none has to agree on what happened.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from amonarch.errors import UsageError
from amonarch.protocol.commands import GroupSpec
from amonarch.protocol.replies import Failure, Posted
from amonarch.shipping.objects import text_of
from amonarch.torch_compat import private as torch_private
from amonarch.torch_compat.patches import Patch
from amonarch.worker.comms import seals
from amonarch.worker.comms.collective_terms import COLLECTIVES, POINT_TO_POINT
from amonarch.worker.comms.conversations import Conversation, Vigil
from amonarch.worker.comms.groups import Broken, Group
from amonarch.worker.context import Context, Hosted

_BACKEND = "amonarch"
#: The ident of a broken connection that has failed no value yet. Any real failure sorts before it.
_BLAMELESS = sys.maxsize


class _RunningCall(threading.local):
    def __init__(self) -> None:
        self.groups: Sequence[HostedGroup] = ()
        self.written: set[int] = set()


_thread = _RunningCall()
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
        self._register()

    def _register(self) -> None:
        device, store = self._device.type, _RefusingStore()
        torch_private.register_group(self, self._name, self.members, _BACKEND, device, store)

    def forward(self, method: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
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

    def __reduce__(self) -> NoReturn:
        raise UsageError("a process group cannot leave its worker; keep it in an OpaqueRef")


def _forwarder(method: str) -> Callable[..., object]:
    return lambda self, *args, **kwargs: self.forward(method, args, kwargs)


for _method in (*COLLECTIVES, *POINT_TO_POINT, "_get_backend"):
    if hasattr(dist.ProcessGroup, _method):
        setattr(_Forwarding, _method, _forwarder(_method))


class HostedGroup(_Forwarding):
    def __init__(self, context: Context, members: tuple[int, ...]) -> None:
        shared, device = context.shared, context.device.type
        with _registering:
            _set_default_group(shared.size, context.rank, device)
            _seal_object_collectives()
            super().__init__(f"{context.stream} {members}", members, context.rank, device)
        self._context = context
        self._groups = shared.groups
        self._topic = f"hosted {context.stream} {members}"
        self._era = self._call = self._since = 0
        self.in_call = self._is_retired = False
        self._group: Group | None = None
        self._inner: dist.ProcessGroup | None = None
        self._conversation: Conversation | None = None
        #: Why members have dropped their connections, by era and call.
        self._reports: dict[tuple[int, int], Failure] = {}
        self._lock = threading.Lock()
        self._groups.board.subscribe(self._topic, self._hear)

    def forward(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        if (conversation := self._conversation) is None:
            raise UsageError(
                "a process group works only in a function that was given it, or given an "
                "OpaqueRef that was made or mutated with it; pass the group to this one too"
            )
        if method in COLLECTIVES:
            return conversation.collective(method, args, kwargs)
        if method in POINT_TO_POINT:
            return conversation.point_to_point(method, *args, *kwargs.values())
        return getattr(conversation.inner, method)(*args, **kwargs)

    def count_call(self) -> None:
        if self._is_retired:
            with _registering:
                self._register()
            self._is_retired = False
            self._groups.board.subscribe(self._topic, self._hear)
        era = self._groups.era(self.members, self._context.epoch)
        if era != self._era or (self._group and self._group.failure):
            self._disconnect()
        with self._lock:
            self.in_call = True
            self._era, self._call = era, self._call + 1 if era == self._era else 1
            if self._group is None:
                self._since = self._call
                label = f"{self._topic} {self._since}"
                self._group = self._groups.get(label, self.members, era, [self._context.stream])
            self._heed()

    def connect(self, vigil: Vigil) -> None:
        assert self._group is not None
        group = self._group
        guard = functools.partial(self._guard, group, vigil)
        if self._inner is None:
            with guard():
                host, own = group.backend(), group.backend(on_device=True)
            self._inner = torch_private.group_over(self.rank(), self.size(), host, own)
        vigil.on_stall.append(lambda: self._report(group, group.failure) if group.failure else None)
        self._conversation = Conversation(vigil, group, self._inner, guard)

    def cause(self) -> Failure | None:
        failure = self._group.failure if self._group else None
        return None if failure is None or failure.ident == _BLAMELESS else failure

    def finish_sends(self, vigil: Vigil) -> None:
        assert self._conversation is not None and self._group is not None
        self._conversation.finish_sends()
        if self._context.device.asynchronous:
            with self._guard(self._group, vigil):
                self._group.vouch()

    def take_leave(self) -> None:
        conversation, self._conversation = self._conversation, None
        assert conversation is not None
        # The function has all that it asked for, so its result stands.
        with contextlib.suppress(Exception):
            conversation.take_leave()

    def end(self, failure: Failure | None) -> None:
        assert self._group is not None
        self._conversation, self.in_call = None, False
        if failure := failure or self._group.failure:
            self._report(self._group, failure)
            self._disconnect()

    @contextlib.contextmanager
    def _guard(self, group: Group, vigil: Vigil) -> Iterator[None]:
        """An error that may leave a message half sent ends the group, even if it is caught."""
        try:
            group.check()
            yield
        except Broken as broken:
            if broken.failure.ident != _BLAMELESS:
                raise
            vigil.check()
            raise dist.DistNetworkError(broken.failure.text) from None
        except BaseException as error:
            rank = self._context.rank
            text = f"rank {rank} has left the group: {type(error).__name__}: {text_of(error)}"
            group.abort(Failure(_BLAMELESS, 0, rank, text))
            raise

    def _report(self, group: Group, failure: Failure) -> None:
        group.abort(failure)
        if (self._era, self._call) not in self._reports:
            key, value = f"{self._era} {self._call}", seals.encode_failures([failure])
            self._groups.reply(Posted(self._topic, self.members, key, value))

    def retire(self) -> None:
        """Its stream's groups are being closed, and nothing here may keep it alive.

        Every member counts its calls afresh, so it does not matter which of them are freed. What
        they posted so far came before the order to retire, and must not meet those later calls.
        """
        if self._is_retired:
            return
        self._groups.board.forget(self._topic)
        with _registering:
            torch_private.unregister_group(self)
        with self._lock:
            self._group = self._inner = None
            self._call, self._reports, self._is_retired = 0, {}, True

    def _disconnect(self) -> None:
        with self._lock:
            group, self._group, self._inner = self._group, None, None
        if group is not None:
            group.hang_up()
            self._groups.discard(group)

    def _hear(self, key: str, value: bytes) -> None:
        (era, call), (failure,) = map(int, key.split()), seals.decode_failures(value)
        assert failure is not None
        with self._lock:
            self._reports[era, call] = min(failure, self._reports.get((era, call), failure))
            self._heed()

    def _heed(self) -> None:
        since, now = (self._era, self._since), (self._era, self._call)
        self._reports = {call: why for call, why in self._reports.items() if call >= since}
        reasons = [why for call, why in self._reports.items() if call <= now]
        if reasons and self._group is not None:
            self._group.abort(min(reasons))
            if self._context.device.asynchronous:  # whose waits do not poll
                self._group.hang_up()


@Patch.DEFAULT_GROUP.once
def _set_default_group(size: int, rank: int, device: str) -> None:
    if not dist.is_initialized():
        dist.Backend.register_backend(_BACKEND, _refuse_new_group, devices=["cpu", "cuda"])
        torch_private.set_default_group(_Forwarding("default", tuple(range(size)), rank, device))


@Patch.SEALS.once
def _seal_object_collectives() -> None:
    """`all_gather_object` and its kin unpickle what they receive."""

    def is_ours(group: dist.ProcessGroup | None) -> bool:
        return isinstance(dist.group.WORLD if group is None else group, _Forwarding)

    def pack(
        plain: Callable[..., tuple[torch.Tensor, torch.Tensor]],
        value: object,
        device: torch.device,
        group: dist.ProcessGroup | None,
        *rest: object,
        **options: object,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        payload, size = plain(value, device, group, *rest, **options)
        if is_ours(group):  # a copy, since torch resizes it
            payload = seals.sealed(payload.cpu().numpy().tobytes()).to(device, copy=True)
        return payload, size.fill_(len(payload))

    def unpack(
        plain: Callable[..., object],
        payload: torch.Tensor,
        size: int,
        group: dist.ProcessGroup | None,
        *rest: object,
        **options: object,
    ) -> object:
        if is_ours(group):
            payload = torch.frombuffer(bytearray(seals.unsealed(payload[:size])), dtype=torch.uint8)
            size = len(payload)
        return plain(payload, size, group, *rest, **options)

    torch_private.wrap_object_collectives(pack, unpack)


def written_by_collective(storage: int) -> bool:
    """In the running function. Collectives bump no version counter."""
    return storage in _thread.written


def _refuse_new_group(*_: object, **__: object) -> NoReturn:
    raise UsageError(
        "a remote function cannot make process groups, since a failure could not free their "
        "members; pass it mesh.process_group(dims), and use DeviceMesh.from_group for DTensor"
    )


class _RefusingStore(dist.Store):
    set = get = add = wait = _refuse_new_group


def hosted_group(context: Context, spec: GroupSpec) -> Hosted:
    """One for each set of members on a stream, however it is spelled."""
    members = spec.layout.group(context.rank, spec.dims)
    if members not in context.hosted_groups:
        context.hosted_groups[members] = HostedGroup(context, members)
    return context.hosted_groups[members]


class Hosting:
    """The groups of one call."""

    def __init__(self, groups: Sequence[HostedGroup]) -> None:
        self._groups = list(dict.fromkeys(groups))
        self._vigil: Vigil | None = None

    def begin(self) -> Failure | None:
        """Connects. Every member does, even one that will skip the function."""
        if not self._groups:
            return None
        context = self._groups[0]._context
        for group in self._groups:
            group.count_call()
        try:
            self._vigil = Vigil(context)
            for group in self._groups:
                group.connect(self._vigil)
        except Exception as error:
            return self.cause_of(error) or context.fail(error)
        return None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if (vigil := self._vigil) is None:
            yield
            return
        _thread.groups, _thread.written = self._groups, vigil.written
        try:
            yield
            for group in self._groups:
                group.finish_sends(vigil)
        finally:
            _thread.groups, _thread.written = (), set()

    def cause_of(self, error: BaseException) -> Failure | None:
        """A peer's failure, if that is why this rank's function raised."""
        return min(filter(None, (group.cause() for group in self._groups)), default=None)

    def end(self, failure: Failure | None) -> None:
        if self._vigil is not None:
            self._vigil.has_returned = True
        for group in self._groups:
            if failure is None:
                group.take_leave()
            group.end(failure)
