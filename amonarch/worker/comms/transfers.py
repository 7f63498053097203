"""`Send` and `Receive` of host tensors. Each pair of ranks and streams has a channel.

Senders run ahead. What a receiver is not ready for is copied, and left to the channel's thread.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from amonarch.protocol.commands import Receive, Route, Send
from amonarch.protocol.data import host_empty
from amonarch.protocol.geometry import receivers_of, sender_of
from amonarch.protocol.metadata import Meta
from amonarch.protocol.replies import Failure
from amonarch.shipping.exceptions import pickle_error
from amonarch.worker.comms import seals
from amonarch.worker.comms.collectives import Failures, give_up, leave
from amonarch.worker.comms.groups import Broken, Group
from amonarch.worker.comms.queues import BoundedQueue
from amonarch.worker.comms.rounds import holds_its_values
from amonarch.worker.context import Context, format_error
from amonarch.worker.shared_memory.rings import SlotRing
from amonarch.worker.threads import Job, start_vital

#: A tensor is cut into these, so that a receiver with no memory for it can still drop them.
PIECE_BYTES = 8 << 20
#: From this size a tensor has messages of its own, and arrives in place.
LOOSE_BYTES = 256 << 10
_ALIGNMENT = 16
#: A sender waits for room in a ring about as long as it would take to copy what is left.
_COPIED_PER_SECOND = 4e9
_LONGEST_WAIT = 0.005


class _SmallTensors:
    """The first message has the small tensors, after the length of the failures that follow it.

    The other tensors come last, each as the bytes of its dense layout, unless it has failed.
    """

    def __init__(self, metas: Sequence[Meta]) -> None:
        self._metas = metas
        self.starts: dict[int, int] = {}
        end = _ALIGNMENT
        for position, meta in enumerate(metas):
            if meta.nbytes < LOOSE_BYTES:
                self.starts[position] = end
                end += meta.nbytes + -meta.nbytes % _ALIGNMENT
        self.first = _bytes(end)
        self.header = self.first[:8].view(torch.int64)

    def place(self, position: int) -> torch.Tensor:
        meta = self._metas[position]
        return meta.view(self.first.untyped_storage(), self.starts[position] // meta.dtype.itemsize)


def _bytes(count: int) -> torch.Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


def _pieces(dense: torch.Tensor) -> Sequence[torch.Tensor]:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).split(PIECE_BYTES)


class _Outgoing:
    """A message. With `room`, it is still the sender's tensor, which may soon be overwritten."""

    def __init__(self, data: torch.Tensor, room: torch.Tensor | None = None) -> None:
        self.data, self._room, self._copied_from = data, room, len(data)

    def kept_from(self, start: int) -> torch.Tensor:
        """Its bytes from `start` on, in memory that nothing will write."""
        if self._room is None:
            return self.data[start:]
        if start < self._copied_from:
            self._room[start : self._copied_from] = self.data[start : self._copied_from]
            self._copied_from = start
        return self._room[start:]


def send(context: Context, command: Send, *tensors: torch.Tensor) -> tuple[()]:
    route, rank = command.route, context.rank
    failures: Failures = [context.poison.failure_of(tensor) for tensor in tensors]
    receivers = receivers_of(route.source, route.target, rank)
    if rank in receivers:
        mailbox = _mailbox(context, route)
        mailbox.wait_for_room()
        copies = [
            _copy(context, *each) for each in zip(tensors, command.metas, failures, strict=True)
        ]
        mailbox.put(copies, sum(meta.nbytes for meta in command.metas))
    groups = [_group(context, route, rank, peer) for peer in receivers if peer != rank]
    try:
        messages = _pack(context, command.metas, tensors, failures) if groups else []
    except Exception as error:
        for group in groups:
            give_up(context, group, error)
        return ()
    for group in groups:
        try:
            _post(context, group, messages)
        except Exception as error:
            give_up(context, group, error)
    return ()


def _pack(
    context: Context, metas: Sequence[Meta], tensors: Sequence[torch.Tensor], failures: Failures
) -> list[_Outgoing]:
    parcel, loose = _SmallTensors(metas), list[_Outgoing]()
    for position, (tensor, meta) in enumerate(zip(tensors, metas, strict=True)):
        if failures[position] is not None:
            continue
        try:
            if position in parcel.starts:
                parcel.place(position).copy_(tensor)
            elif _lies_as(tensor, meta):
                # Taken now, while a lack of it can be reported. Untouched, it costs nothing.
                loose += [*map(_Outgoing, _pieces(tensor), _pieces(host_empty(meta)))]
            else:
                loose += [*map(_Outgoing, _pieces(host_empty(meta).copy_(tensor)))]
        except Exception as error:
            failures[position] = context.fail(error)
    causes = [seals.sealed(seals.encode_failures(failures))] if any(failures) else []
    parcel.header.fill_(sum(map(len, causes)))
    return [*map(_Outgoing, [parcel.first, *causes]), *loose]


def _lies_as(tensor: torch.Tensor, dense: Meta) -> bool:
    return holds_its_values(tensor) and dense.same_layout(tensor.stride())


def _post(context: Context, group: Group, messages: list[_Outgoing]) -> None:
    group.check()
    channel = _channel(context, group)
    channel.wait_for_room()
    ring = group.segment_if_met(SlotRing) if channel.is_empty() else None
    left, later = sum(len(message.data) for message in messages), list[torch.Tensor]()
    for message in messages:
        written = 0
        if ring is not None and not later:
            patience = min(left / _COPIED_PER_SECOND, _LONGEST_WAIT) if left > 1 << 20 else 0
            written = ring.write(message.data, patience)
            left -= written
        if written < len(message.data):
            later.append(message.kept_from(written))
    if later:
        blank = Failure(context.ident, context.step, context.rank, "", origin=context.origin)
        channel.put(functools.partial(_ship, context, group, later, blank), left)


def receive(context: Context, command: Receive) -> Sequence[torch.Tensor]:
    route, rank, metas = command.route, context.rank, command.metas
    if rank not in route.target.ranks:
        return [_copy(context, torch.zeros((), dtype=meta.dtype), meta, None) for meta in metas]
    sender = sender_of(route.source, route.target, rank)
    if sender == rank:
        mailbox = _mailbox(context, route)
        copies = mailbox.peek()
        mailbox.drop()
        return copies
    group = _group(context, route, sender, rank)
    try:
        return _take_delivery(context, group, metas)
    except Exception as error:
        cause = give_up(context, group, error)
        return [context.poison.filler(meta, cause) for meta in metas]


def _take_delivery(context: Context, group: Group, metas: Sequence[Meta]) -> list[torch.Tensor]:
    ring = group.segment(SlotRing, context.shared.size)
    read = group.broadcast if ring is None else ring.read
    parcel, results = _SmallTensors(metas), []
    read(parcel.first)
    failures: Failures = [None] * len(metas)
    if length := int(parcel.header):
        read(causes := _bytes(length))
        failures = seals.decode_failures(seals.unsealed(causes))
    for position, (meta, failure) in enumerate(zip(metas, failures, strict=True)):
        if failure is not None:
            results.append(context.poison.filler(meta, failure))
        elif position in parcel.starts:
            results.append(_copy(context, parcel.place(position), meta, None))
        else:
            try:
                results.append(host_empty(meta))
                pieces = _pieces(results[-1])
            except (RuntimeError, MemoryError) as error:
                results[position:] = [context.poison.filler(meta, context.fail(error))]
                scrap = _bytes(PIECE_BYTES)
                pieces = [scrap[: meta.nbytes - at] for at in range(0, meta.nbytes, PIECE_BYTES)]
            for piece in pieces:
                read(piece)
    return results


def _copy(
    context: Context, tensor: torch.Tensor, meta: Meta, failure: Failure | None
) -> torch.Tensor:
    if failure is None:
        try:
            return meta.empty().copy_(tensor)
        except Exception as error:
            failure = context.fail(error)
    return context.poison.filler(meta, failure)


def _group(context: Context, route: Route, sender: int, receiver: int) -> Group:
    streams = route.source_stream, route.target_stream
    return context.shared.groups.get(f"host {streams}", (sender, receiver), context.epoch, streams)


def _mailbox(context: Context, route: Route) -> BoundedQueue[list[torch.Tensor]]:
    key, mailboxes = (route.source_stream, route.target_stream), context.shared.mailboxes
    return mailboxes.get(key) or mailboxes.setdefault(key, BoundedQueue())


def _channel(context: Context, group: Group) -> BoundedQueue[Job | None]:
    """Its thread does the sending, so that a stream need not wait for a slow receiver."""
    if group not in context.channels:
        for ended in [old for old in context.channels if old.failure or old.is_closed]:
            context.channels.pop(ended).put(None, 0)
        jobs = BoundedQueue[Job | None]()

        def serve() -> None:
            while (job := jobs.peek()) is not None:
                job()
                del job  # which holds tensors
                jobs.drop()

        start_vital(serve, "amonarch-channel")
        context.channels[group] = jobs
    return context.channels[group]


def _ship(context: Context, group: Group, messages: list[torch.Tensor], blank: Failure) -> None:
    """`blank` is the failure of the `Send`, but for the error."""
    try:
        ring = group.segment(SlotRing, context.shared.size)
        for message in messages:
            (group.broadcast if ring is None else ring.write)(message)
    except Broken:
        pass
    except Exception as error:
        # This stream has gone on, and has nothing to fail: the value is the receiver's.
        failure = blank._replace(text=format_error(error), exception=pickle_error(error))
        leave(context, group, failure)
