"""`Send` and `Receive`. Each pair of ranks and streams has a channel, and senders run ahead."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from amonarch.protocol.commands import Receive, Route, Send
from amonarch.protocol.geometry import receivers_of, sender_of
from amonarch.protocol.metadata import Meta
from amonarch.protocol.replies import Failure
from amonarch.shipping.objects import pickle_error
from amonarch.worker.comms import seals
from amonarch.worker.comms.collectives import Failures, give_up, leave
from amonarch.worker.comms.groups import Broken, Group
from amonarch.worker.comms.queues import BoundedQueue
from amonarch.worker.context import Context, Mail, format_error
from amonarch.worker.threads import Job, start_vital

#: A larger parcel travels in pieces behind its header. So a sender with no memory for it can send
#: the header alone, and such a receiver can take the pieces and drop them.
PIECE_BYTES = 8 << 20
_ALIGNMENT = 16


class _PackedTensors:
    """Tensors packed as bytes. Those that go from device to device are in `direct`.

    `header` has the length of the failures that follow it, and whether any pieces do.
    """

    def __init__(self, metas: Sequence[Meta], device: str | None) -> None:
        self._metas, self._device = metas, device
        self._sizes = {False: 0, True: 0}
        self._starts = []
        for meta in metas:
            self._starts.append(self._sizes[meta.device == device])
            self._sizes[meta.device == device] += meta.nbytes + -meta.nbytes % _ALIGNMENT
        self.loose_bytes = self._sizes[False] if self._sizes[False] > PIECE_BYTES else 0
        self.first = _bytes(_ALIGNMENT + self._sizes[False] - self.loose_bytes)
        self.header = self.first[:_ALIGNMENT].view(torch.int64)
        self.host = self.first[_ALIGNMENT:]
        self.direct = _bytes(self._sizes[True], device)

    def open(self) -> list[torch.Tensor]:
        """Makes room for the pieces, and gives each tensor's place."""
        if self.loose_bytes:
            self.host = _bytes(self.loose_bytes)
        return [
            (self.direct if meta.device == self._device else self.host)[at : at + meta.nbytes]
            .view(meta.dtype)
            .view(meta.shape)
            for meta, at in zip(self._metas, self._starts, strict=True)
        ]

    def pieces(self) -> Sequence[torch.Tensor]:
        return self.host.split(PIECE_BYTES) if self.loose_bytes else ()


def _bytes(count: int, device: str | None = None) -> torch.Tensor:
    return torch.empty(count, dtype=torch.uint8, device=device)


def send(context: Context, command: Send, *tensors: torch.Tensor) -> tuple[()]:
    route, rank = command.route, context.rank
    failures: Failures = [context.poison.failure_of(tensor) for tensor in tensors]
    receivers = receivers_of(route.source, route.target, rank)
    if rank in receivers:
        mailbox = _mailbox(context, route)
        mailbox.wait_for_room()
        copies = _unpack(context, tensors, command.metas, failures)
        mailbox.put((copies, context.device.record()), sum(m.nbytes for m in command.metas))
    links = [_link(context, route, rank, peer) for peer in receivers if peer != rank]
    with context.shared.turnstile.turn(context.ticket):
        if links:
            _send_to_peers(context, command, tensors, failures, links)
    return ()


def _send_to_peers(
    context: Context,
    command: Send,
    tensors: Sequence[torch.Tensor],
    failures: Failures,
    links: list[tuple[Group, Group]],
) -> None:
    try:
        parcel = _PackedTensors(command.metas, _direct_device(context, command.route))
        messages = _pack(context, parcel, tensors, failures)
    except Exception as error:
        for link in links:
            _give_up(context, link, error)
        return
    blank = Failure(context.ident, context.step, context.rank, "", origin=context.origin)
    for host, direct in links:
        try:
            host.check()
            channel = _channel(context, host)
            channel.wait_for_room()
            ship = functools.partial(_ship, context, host, messages, blank)
            channel.put(ship, sum(map(len, messages)))
            if len(parcel.direct):
                direct.broadcast(parcel.direct, on_device=True)
        except Exception as error:
            _give_up(context, (host, direct), error)


def _pack(
    context: Context, parcel: _PackedTensors, tensors: Sequence[torch.Tensor], failures: Failures
) -> list[torch.Tensor]:
    pieces: Sequence[torch.Tensor] = ()
    try:
        if not all(failures):
            for packed, tensor, failure in zip(parcel.open(), tensors, failures, strict=True):
                if failure is None:
                    packed.copy_(tensor)
            pieces = parcel.pieces()
    except Exception as error:
        cause = context.fail(error)
        failures = [failure or cause for failure in failures]
    causes = [seals.sealed(seals.encode_failures(failures))] if any(failures) else []
    parcel.header.copy_(torch.tensor([sum(map(len, causes)), len(pieces)]))
    return [parcel.first, *causes, *pieces]


def receive(context: Context, command: Receive) -> Sequence[torch.Tensor]:
    route, rank, metas = command.route, context.rank, command.metas
    with context.shared.turnstile.turn(context.ticket):
        if rank not in route.target.ranks:
            return _unpack(context, [torch.zeros((), dtype=m.dtype) for m in metas], metas, None)
        sender = sender_of(route.source, route.target, rank)
        if sender == rank:
            mailbox = _mailbox(context, route)
            copies, event = mailbox.peek()
            mailbox.drop()
            context.device.wait(event)
            for copy in copies:
                context.device.share(copy)
            return list(copies)
        host, direct = link = _link(context, route, sender, rank)
        try:
            host.check()  # first, so that a long queue behind a loss fails quickly
            parcel = _PackedTensors(metas, _direct_device(context, route))
            tensors, failures = _take_delivery(context, host, parcel, len(metas))
            if len(parcel.direct):
                direct.broadcast(parcel.direct, on_device=True)
                direct.vouch()
        except Exception as error:
            cause = _give_up(context, link, error)
            return [context.poison.filler(meta, cause) for meta in metas]
    copies = _unpack(context, tensors, metas, failures)
    parcel.host.untyped_storage().resize_(0)  # or it lasts until gloo's thread next gets a core
    return copies


def _take_delivery(
    context: Context, host: Group, parcel: _PackedTensors, count: int
) -> tuple[list[torch.Tensor], Failures]:
    host.broadcast(parcel.first)
    length, pieces = parcel.header.tolist()
    failures: Failures = [None] * count
    if length:
        host.broadcast(causes := _bytes(length))
        failures = seals.decode_failures(seals.unsealed(causes))
    tensors = [parcel.first] * count  # for failed ones, which nothing reads
    try:
        if not all(failures):
            tensors = parcel.open()
        places = parcel.pieces() if pieces else ()
    except (RuntimeError, MemoryError) as error:
        cause, scrap = context.fail(error), _bytes(PIECE_BYTES)
        failures = [failure or cause for failure in failures]
        places = [scrap[: parcel.loose_bytes - at * PIECE_BYTES] for at in range(pieces)]
    for place in places:
        host.broadcast(place)
    return tensors, failures


def _unpack(
    context: Context,
    tensors: Sequence[torch.Tensor],
    metas: Sequence[Meta],
    failures: Failures | None,
) -> list[torch.Tensor]:
    copies = []
    for tensor, meta, failure in zip(tensors, metas, failures or [None] * len(metas), strict=True):
        if failure is None:
            try:
                copies.append(meta.empty().copy_(tensor))
                continue
            except Exception as error:
                failure = context.fail(error)
        copies.append(context.poison.filler(meta, failure))
    return copies


def _link(context: Context, route: Route, sender: int, receiver: int) -> tuple[Group, Group]:
    """Two groups, since the channel's thread uses one and the stream's thread the other."""
    get, members = context.shared.groups.get, (sender, receiver)
    streams, epoch = (route.source_stream, route.target_stream), context.epoch
    host = get(f"host {streams}", members, epoch, streams)
    return host, get(f"{streams}", members, epoch, streams)


def _give_up(context: Context, link: tuple[Group, Group], error: Exception) -> Failure:
    cause = give_up(context, link[0], error)
    for group in link:
        if group.failure is None:
            leave(context, group, cause)
    return cause


def _direct_device(context: Context, route: Route) -> str | None:
    return context.device.type if context.device.asynchronous and _one_way(route) else None


@functools.lru_cache(maxsize=256)
def _one_way(route: Route) -> bool:
    """Whether no sender also receives from a peer. Device sends in a cycle would wait forever."""
    source, target = route.source, route.target
    return all(
        sender_of(source, target, rank) == rank for rank in source.ranks if rank in target.ranks
    )


def _mailbox(context: Context, route: Route) -> BoundedQueue[Mail]:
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
        for message in messages:
            group.broadcast(message)
    except Broken:
        pass
    except Exception as error:
        # This stream has gone on, and has nothing to fail: the value is the receiver's.
        failure = blank._replace(text=format_error(error), exception=pickle_error(error))
        leave(context, group, failure)
