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
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from amonarch.errors import UsageError
from amonarch.protocol.commands import GroupSpec
from amonarch.protocol.replies import Failure, Posted
from amonarch.shipping.exceptions import text_of
from amonarch.torch_compat import nccl
from amonarch.torch_compat.process_groups import group_over, unregister_group
from amonarch.worker.comms import seals
from amonarch.worker.comms.background import Background
from amonarch.worker.comms.deadlocks import Need
from amonarch.worker.comms.groups import Broken, Group
from amonarch.worker.context import Context, Hosted
from amonarch.worker.debug.load import meter
from amonarch.worker.hosted.collective_terms import COLLECTIVES, POINT_TO_POINT
from amonarch.worker.hosted.conversations import Conversation, Vigil
from amonarch.worker.hosted.forwarding import (
    EXPECT_BATCH,
    ForwardingGroup,
    set_default_group,
    watch_batches,
)
from amonarch.worker.hosted.objects import seal_object_collectives
from amonarch.worker.nccl.communicators import Communicator
from amonarch.worker.nccl.hosting import Clerk, DeviceConversation

#: The ident of a broken connection that has failed no value yet. Any real failure sorts before it.
_BLAMELESS = sys.maxsize
_registering = threading.Lock()


class HostedGroup(ForwardingGroup):
    def __init__(self, context: Context, members: tuple[int, ...], within: str = "") -> None:
        shared, device = context.shared, context.device.type
        name = f"{context.stream} {members}{within}"
        with _registering:
            set_default_group(shared.size, context.rank, device, shared.groups.peers.host)
            seal_object_collectives()
            if context.device.asynchronous:
                watch_batches()
            super().__init__(name, members, context.rank, device)
        self._context = context
        self._groups = shared.groups
        self._topic = f"hosted {name}"
        self._subgroups: dict[tuple[int, ...], Subgroup] = {}
        #: While a function has it: brings a subgroup into that call.
        self.admit: Callable[[Subgroup], None] | None = None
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
        self._groups.peers.board.subscribe(self._topic, self._hear)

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
            if method in (nccl.BEGIN_BATCH, EXPECT_BATCH):
                conversation.begin_batch(args[0] if method == EXPECT_BATCH else 0)
                return None
        return getattr(conversation.inner, method)(*args, **kwargs)

    def subgroup(self, members: tuple[int, ...]) -> Subgroup:
        if members not in self._subgroups:
            made = Subgroup(self, members)
            with self._lock:
                self._subgroups[members] = made
        return self._subgroups[members]

    def connected_subgroups(self) -> list[Subgroup]:
        return [each for each in self._subgroups.values() if each._inner is not None]

    def _revive(self) -> None:
        if self._is_retired:
            with _registering:
                self._register()
            self._is_retired = False
            self._groups.peers.board.subscribe(self._topic, self._hear)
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
            self._groups.peers.reply(Posted(self._topic, self.members, key, value))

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
            self._inner = group_over(self.rank(), self.size(), host, own)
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
        conversation, self._conversation, self.admit = self._conversation, None, None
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
            self._groups.peers.reply(Posted(self._topic, self.members, key, value))

    def retire(self) -> None:
        """Its stream's groups are being closed, and nothing here may keep it alive.

        Every member counts its calls afresh, so it does not matter which of them are freed. What
        they posted so far came before the order to retire, and must not meet those later calls.
        """
        if self._is_retired:
            return
        for each in self._subgroups.values():
            each.retire()
        self._groups.peers.board.forget(self._topic)
        with _registering:
            unregister_group(self)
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
                    communicator.fail(min(reasons))


class Subgroup(HostedGroup):
    """It connects when it is made, and again at its first use after its parent has."""

    def __init__(self, parent: HostedGroup, members: tuple[int, ...]) -> None:
        super().__init__(parent._context, members, f" of {parent.members}")
        self._parent = parent

    def forward(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        self.join_call()
        return super().forward(method, args, kwargs)

    def join_call(self) -> None:
        if self.admit is None and self._parent.admit is not None:
            self._parent.admit(self)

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


def hosted_group(context: Context, spec: GroupSpec) -> Hosted:
    """One for each set of members on a stream, however it is spelled."""
    members = spec.layout.group(context.rank, spec.dims)
    if members not in context.hosted_groups:
        context.hosted_groups[members] = HostedGroup(context, members)
    return context.hosted_groups[members]
