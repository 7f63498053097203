"""The `torch.distributed` groups that users' functions get, and what a failure does to them.

Members count their calls, and a connection is named after the call that makes it. A member whose
call goes wrong drops its connection, and says so through the controller. That ends the call for
every peer, and the next one too for a peer that has begun it on the old connection. So no two
members can be in different calls on one connection, and none has to agree on what happened.

A group that a function makes is a subgroup of one that it was given. It takes part in all of that
one's calls, and their connections are dropped together, so its members too need not agree.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from amonarch.errors import UsageError
from amonarch.protocol.commands import GroupSpec
from amonarch.protocol.replies import Crashed, Failure, Posted
from amonarch.shipping.objects import text_of
from amonarch.torch_compat import nccl
from amonarch.torch_compat import private as torch_private
from amonarch.torch_compat.patches import Patch
from amonarch.worker.comms import seals
from amonarch.worker.comms.collective_terms import COLLECTIVES, POINT_TO_POINT
from amonarch.worker.comms.conversations import Conversation, Vigil
from amonarch.worker.comms.deadlocks import Need
from amonarch.worker.comms.groups import Background, Broken, Group
from amonarch.worker.context import Context, Hosted
from amonarch.worker.debug.load import meter
from amonarch.worker.doubts import NO_DOUBTS, DoubtSet
from amonarch.worker.nccl.communicators import Communicator
from amonarch.worker.nccl.hosting import Clerk, DeviceConversation

_BACKEND = "amonarch"
#: The ident of a broken connection that has failed no value yet. Any real failure sorts before it.
_BLAMELESS = sys.maxsize
_EXPECT_BATCH = "expect a batch"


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


for _method in (*COLLECTIVES, *POINT_TO_POINT, "_get_backend", nccl.BEGIN_BATCH, nccl.END_BATCH):
    if hasattr(dist.ProcessGroup, _method):
        setattr(_Forwarding, _method, _forwarder(_method))


class HostedGroup(_Forwarding):
    def __init__(self, context: Context, members: tuple[int, ...], within: str = "") -> None:
        shared, device = context.shared, context.device.type
        name = f"{context.stream} {members}{within}"
        with _registering:
            _set_default_group(shared.size, context.rank, device, shared.groups.host)
            _seal_object_collectives()
            if context.device.asynchronous:
                _watch_batches()
            super().__init__(name, members, context.rank, device)
        self._context = context
        self._groups = shared.groups
        self._topic = f"hosted {name}"
        self._subgroups: dict[tuple[int, ...], _Subgroup] = {}
        #: The call that it is in.
        self.hosting: Hosting | None = None
        self._era = self._call = self._since = 0
        self.in_call = self._is_retired = False
        self._group: Group | None = None
        self._inner: dist.ProcessGroup | None = None
        self._conversation: Conversation | None = None
        self._communicator: Communicator | None = None
        #: By the era and the call that made each. One that was dropped may still have launches.
        self._communicators = weakref.WeakValueDictionary[tuple[int, int], Communicator]()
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
            return meter.waiting(conversation.collective, method, args, kwargs)
        if method in POINT_TO_POINT:
            return conversation.point_to_point(method, *args, *kwargs.values())
        if isinstance(conversation, DeviceConversation):
            if method == nccl.END_BATCH:
                return conversation.end_batch()
            if method in (nccl.BEGIN_BATCH, _EXPECT_BATCH):
                conversation.begin_batch(args[0] if method == _EXPECT_BATCH else 0)
                return None
        return getattr(conversation.inner, method)(*args, **kwargs)

    def subgroup(self, members: tuple[int, ...]) -> _Subgroup:
        if members not in self._subgroups:
            made = _Subgroup(self, members)
            with self._lock:
                self._subgroups[members] = made
        return self._subgroups[members]

    def connected_subgroups(self) -> list[_Subgroup]:
        return [each for each in self._subgroups.values() if each._inner is not None]

    def _revive(self) -> None:
        if self._is_retired:
            with _registering:
                self._register()
            self._is_retired = False
            self._groups.board.subscribe(self._topic, self._hear)
        for each in self._subgroups.values():
            each._revive()

    def count_call(self) -> None:
        self._revive()
        era = self._groups.era(self.members, self._context.epoch)
        if era != self._era or (self._group and self._group.failure):
            self._disconnect()
        with self._lock:
            self.in_call = True
            self._era, self._call = era, self._call + 1 if era == self._era else 1
            if self._group is None:
                self._open(era, self._call)
            self._heed()

    def _open(self, era: int, since: int) -> None:
        self._era, self._since = era, since
        label = f"{self._topic} {since}"
        self._group = self._groups.get(label, self.members, era, [self._context.stream])
        if self._context.device.asynchronous:
            self._open_communicator(label)

    def _open_communicator(self, label: str) -> None:
        context, name = self._context, (self._era, self._since)

        def tell(failure: Failure) -> None:
            group = self._group
            if group is not None and name == (self._era, self._since):
                self._report(group, failure)
            key, value = "{} {} abort".format(*name), seals.encode_failures([failure])
            self._groups.reply(Posted(self._topic, self.members, key, value))

        opened = context.shared.communicators.get(
            label, self.members, self._era, [context.stream], tell
        )
        self._communicator = self._communicators[name] = opened

    def connect(self, vigil: Vigil, clerk: Clerk) -> None:
        assert self._group is not None
        group, communicator = self._group, self._communicator
        guard = functools.partial(self._guard, group, vigil)
        if self._inner is None:
            with guard():
                host = group.backend()
                own = communicator.connect().backend if communicator else host
            self._inner = torch_private.group_over(self.rank(), self.size(), host, own)
        vigil.on_stall.append(lambda: self._report(group, group.failure) if group.failure else None)
        parts = (vigil, group, self._inner, guard)
        if communicator is None:
            self._conversation = Conversation(*parts)
        else:
            self._conversation = DeviceConversation(*parts, self._context, communicator, clerk)

    def cause(self) -> Failure | None:
        groups = (self._group, self._communicator and self._communicator.group)
        failures = (group.failure for group in groups if group)
        return min((each for each in failures if each and each.ident != _BLAMELESS), default=None)

    def finish_sends(self) -> None:
        assert self._conversation is not None
        self._conversation.finish_sends()

    def withdraw(self) -> Conversation | None:
        """The function is over. There is no conversation if it could not connect."""
        conversation, self._conversation, self.hosting = self._conversation, None, None
        return conversation

    def end(self, conversation: Conversation | None, failure: Failure | None) -> None:
        assert self._group is not None
        if failure is None:
            assert conversation is not None
            # The function has all that it asked for, so its result stands.
            with contextlib.suppress(Exception):
                conversation.take_leave()
        self.in_call = False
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
            if isinstance(error, dist.DistBackendError) and self._communicator is not None:
                cause = self._communicator.cause_of(error)
                if cause is not None and cause.ident != _BLAMELESS:
                    group.abort(cause)
                    raise Broken(cause) from None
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
        for each in self._subgroups.values():
            each.retire()
        self._groups.board.forget(self._topic)
        with _registering:
            torch_private.unregister_group(self)
        with self._lock:
            self._group = self._inner = self._communicator = None
            self._communicators.clear()
            self._call, self._reports, self._is_retired = 0, {}, True

    def _disconnect(self, cause: Failure | None = None) -> None:
        for each in self._subgroups.values():
            each._disconnect(self._group.failure if self._group else None)
        with self._lock:
            group, self._group, self._inner = self._group, None, None
            communicator, self._communicator = self._communicator, None
        if group is None:
            return
        group.hang_up()
        self._groups.discard(group)
        if communicator is not None:
            # Only once its launches have their verdicts, or earlier calls would fail too.
            dropped = Failure(_BLAMELESS, 0, self._context.rank, "it was dropped")
            why = group.failure or cause or dropped

            def drop() -> None:
                communicator.leave(why)
                self._groups.discard(communicator.group)

            communicator.verdicts.close(drop)

    def _hear(self, key: str, value: bytes) -> None:
        (era, call), (failure,) = map(int, key.split()[:2]), seals.decode_failures(value)
        assert failure is not None
        with self._lock:
            if not key.endswith("abort"):
                self._reports[era, call] = min(failure, self._reports.get((era, call), failure))
                self._heed()
            elif communicator := self._communicators.get((era, call)):
                communicator.abort(failure)

    def _heed(self) -> None:
        since, now = (self._era, self._since), (self._era, self._call)
        self._reports = {call: why for call, why in self._reports.items() if call >= since}
        reasons = [why for call, why in self._reports.items() if call <= now]
        for each in (self, *self._subgroups.values()) if reasons else ():
            group, communicator = each._group, each._communicator
            if group is not None:
                group.abort(min(reasons))
                if communicator is not None and each._inner is None:  # it is still connecting
                    communicator.abort(min(reasons))


class _Subgroup(HostedGroup):
    """It connects when it is made, and again at its first use after its parent has."""

    def __init__(self, parent: HostedGroup, members: tuple[int, ...]) -> None:
        super().__init__(parent._context, members, f" of {parent.members}")
        self._parent = parent

    def forward(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        self.join_call()
        return super().forward(method, args, kwargs)

    def join_call(self) -> None:
        if self.hosting is None and self._parent.hosting is not None:
            self._parent.hosting.add(self)

    def count_call(self) -> None:
        parent = self._parent
        with parent._lock:
            self.in_call = True
            if self._group is None:
                self._open(parent._era, parent._since)
            parent._heed()

    def connect(self, vigil: Vigil, clerk: Clerk) -> None:
        group, kind = self._group, f"{self._topic} joined"
        assert group is not None
        if self._inner is None:  # a member may never come, which only the vigil can tell
            need = Need((kind,), vigil.offer(kind), self.members)
            doing = f"makes a group of ranks {list(self.members)}"
            with self._guard(group, vigil):
                meter.waiting(group.finish, Background(group.backend), vigil.waiting(doing, need))
        super().connect(vigil, clerk)

    def end(self, conversation: Conversation | None, failure: Failure | None) -> None:
        assert self._group is not None
        super().end(conversation, failure or (None if conversation else self._group.failure))

    def _report(self, group: Group, failure: Failure) -> None:
        group.abort(failure)
        if (whole := self._parent._group) is not None:
            self._parent._report(whole, failure)


def running_groups() -> Sequence[HostedGroup]:
    """Those that this thread's function was given."""
    return _thread.groups


def is_hosted(group: dist.ProcessGroup | None) -> bool:
    return isinstance(dist.group.WORLD if group is None else group, _Forwarding)


def subgroup(members: tuple[int, ...]) -> HostedGroup:
    """What `new_group` gives to one of the members. Each of them chooses the same parent."""
    for parent in sorted(_thread.groups, key=lambda group: group.members != members):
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


@Patch.DEFAULT_GROUP.once
def _set_default_group(size: int, rank: int, device: str, host: str) -> None:
    if not dist.is_initialized():
        # Nothing listens there. Without these, accelerate refuses to start or changes the threads.
        os.environ.setdefault("MASTER_ADDR", host)
        os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
        dist.Backend.register_backend(_BACKEND, _refuse_new_group, devices=["cpu", "cuda"])
        torch_private.set_default_group(_Forwarding("default", tuple(range(size)), rank, device))


@Patch.BATCHES.once
def _watch_batches() -> None:
    def announce(operations: Sequence[dist.P2POp]) -> None:
        group = operations[0].group or dist.group.WORLD
        count = sum(not operation.tensor.is_cpu for operation in operations)
        if isinstance(group, _Forwarding) and count:
            group.forward(_EXPECT_BATCH, [count], {})

    nccl.watch_batches(announce)


@Patch.SEALS.once
def _seal_object_collectives() -> None:
    """`all_gather_object` and its kin unpickle what they receive."""

    def pack(
        plain: Callable[..., tuple[torch.Tensor, torch.Tensor]],
        value: object,
        device: torch.device,
        group: dist.ProcessGroup | None,
        *rest: object,
        **options: object,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        payload, size = plain(value, device, group, *rest, **options)
        if is_hosted(group):  # a copy, since torch resizes it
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
        if is_hosted(group):
            payload = torch.frombuffer(bytearray(seals.unsealed(payload[:size])), dtype=torch.uint8)
            size = len(payload)
        return plain(payload, size, group, *rest, **options)

    torch_private.wrap_object_collectives(pack, unpack)


def written_by_collective(storage: int) -> bool:
    """In the running function. Collectives bump no version counter."""
    return storage in _thread.written


def _refuse_new_group(*_: object, **__: object) -> NoReturn:
    raise UsageError(
        "a remote function's groups have no store and cannot be split; make a group with "
        "new_group(), or pass the function mesh.process_group(dims)"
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

    def __init__(self, context: Context, groups: Sequence[HostedGroup]) -> None:
        self._context = context
        self._given = tuple(dict.fromkeys(groups))
        self._groups = list(self._given)
        self._vigil: Vigil | None = None
        self._clerk: Clerk | None = None

    def begin(self) -> Failure | None:
        """Connects. Every member does, even one that will skip the function."""
        if not self._groups:
            return None
        context, doubts = self._context, self._context.poison.doubts
        doubts.settle(context.last_call)
        for group in self._groups:
            group.count_call()
        subgroups = [each for group in self._groups for each in group.connected_subgroups()]
        for each in subgroups:
            each.count_call()
        self._groups += subgroups
        inputs, blame = context.doubts, context.blame()
        try:
            self._vigil = Vigil(context)
            self._clerk = Clerk(
                self._vigil, lambda error: self.cause() or doubts.settle(inputs) or blame(error)
            )
            for group in self._groups:
                group.hosting = self
                group.connect(self._vigil, self._clerk)
        except Exception as error:
            return self.cause() or context.fail(error)
        return None

    def add(self, group: _Subgroup) -> None:
        """Connects it in the middle of the function."""
        assert self._vigil is not None and self._clerk is not None
        self._clerk.drain()
        group.count_call()
        group.hosting = self
        self._groups.append(group)
        group.connect(self._vigil, self._clerk)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if (vigil := self._vigil) is None:
            yield
            return
        _thread.groups, _thread.written = self._given, vigil.written
        try:
            yield
            for group in self._groups:
                group.finish_sends()
        finally:
            _thread.groups, _thread.written = (), set()

    def cause(self) -> Failure | None:
        """A peer's failure or a check's, if that may be why this rank's function raised."""
        checked = self._clerk.failure if self._clerk else None
        causes = [checked, *(group.cause() for group in self._groups)]
        return min(filter(None, causes), default=None)

    def end(self, failure: Failure | None) -> DoubtSet:
        """The doubts about what the function has made and written."""
        if not self._groups:
            return NO_DOUBTS
        context, clerk = self._context, self._clerk
        conversations = [group.withdraw() for group in self._groups]
        if clerk is None or not context.device.asynchronous:
            context.shared.turnstile.leave(context.ticket)
            self._take_leave(conversations, failure)
            return NO_DOUBTS
        on_device = [each for each in conversations if isinstance(each, DeviceConversation)]
        for conversation in on_device:
            conversation.join_stream()
        context.shared.turnstile.leave(context.ticket)
        event, table = context.device.record(), context.poison.doubts
        over, *doubts = table.new(1 + len(on_device))
        context.last_call = frozenset([over])
        context.unsettled += (over, *doubts)
        pairs = list(zip(on_device, doubts, strict=True))

        def close() -> None:
            try:
                for conversation, doubt in pairs:
                    conversation.conclude(event, doubt, failure or clerk.failure)
                self._take_leave(conversations, failure or clerk.failure)
            except Exception:
                context.shared.reply(Crashed.by_exception())
            self._clerk = None  # which refers to this
            table.decide([over], ())

        clerk.finish(close)
        return frozenset(doubt for conversation, doubt in pairs if conversation.has_communicated)

    def _take_leave(
        self, conversations: Sequence[Conversation | None], failure: Failure | None
    ) -> None:
        if self._vigil is not None:
            self._vigil.has_returned = True
        # Subgroups first, since one that breaks takes its parent along. Members must leave the
        # groups that they share in one order, or they would wait for each other in a cycle.
        pairs = list(zip(self._groups, conversations, strict=True))
        given, made = pairs[: len(self._given)], pairs[len(self._given) :]
        for group, conversation in (*sorted(made, key=lambda pair: pair[0].members), *given):
            group.end(conversation, failure)
