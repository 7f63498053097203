"""Takes a function's groups into its call, and out of it again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from amonarch.protocol.replies import Crashed, Failure
from amonarch.worker.context import Context
from amonarch.worker.doubts import NO_DOUBTS, DoubtSet
from amonarch.worker.hosted.conversations import Conversation, Vigil
from amonarch.worker.hosted.forwarding import (
    running,
)
from amonarch.worker.hosted.groups import HostedGroup, Subgroup
from amonarch.worker.nccl.hosting import Clerk, DeviceConversation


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
                group.admit = self._admit
                group.connect(self._vigil, self._clerk)
        except Exception as error:
            return self.cause() or context.fail(error)
        return None

    def _admit(self, group: Subgroup) -> None:
        """Connects it in the middle of the function."""
        assert self._vigil is not None and self._clerk is not None
        self._clerk.drain()
        group.count_call()
        group.admit = self._admit
        self._groups.append(group)
        group.connect(self._vigil, self._clerk)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if (vigil := self._vigil) is None:
            yield
            return
        running.groups, running.written = self._given, vigil.written
        try:
            yield
            for group in self._groups:
                group.finish_sends()
        finally:
            running.groups, running.written = (), set()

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
