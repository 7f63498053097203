"""`Send` and `Receive`. Each pair of ranks and streams has a channel, and senders run ahead."""

from __future__ import annotations

import functools
import pickle
import queue
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from amonarch.protocol.commands import Receive, Route, Send
from amonarch.protocol.geometry import receivers_of, sender_of
from amonarch.protocol.metadata import Meta
from amonarch.protocol.replies import Failure
from amonarch.worker.collectives import Failures, give_up
from amonarch.worker.context import Context
from amonarch.worker.groups import Group

UNRECEIVED_BYTES = 256 << 20
_ALIGNMENT = 16


class _Parcel:
    """Tensors packed as bytes. `host` starts with the length of a pickle of their failures.

    Those that go from device to device are in `direct`.
    """

    def __init__(self, metas: Sequence[Meta], device: str | None) -> None:
        sizes = {False: _ALIGNMENT, True: 0}
        starts = []
        for meta in metas:
            starts.append(sizes[meta.device == device])
            sizes[meta.device == device] += meta.nbytes + -meta.nbytes % _ALIGNMENT
        self.host = torch.empty(sizes[False], dtype=torch.uint8)
        self.direct = torch.empty(sizes[True], dtype=torch.uint8, device=device)
        self.failures_length = self.host[:8].view(torch.int64)
        self.tensors = [
            (self.direct if meta.device == device else self.host)[start : start + meta.nbytes]
            .view(meta.dtype)
            .view(meta.shape)
            for meta, start in zip(metas, starts, strict=True)
        ]


def send(context: Context, command: Send, *tensors: torch.Tensor) -> tuple[()]:
    route, rank = command.route, context.rank
    failures: Failures = [context.poison.failure_of(tensor) for tensor in tensors]
    receivers = receivers_of(route.source, route.target, rank)
    if rank in receivers:
        copies = _unpack(context, tensors, command.metas, failures)
        _mailbox(context, route).put((copies, context.device.record()))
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
        parcel = _Parcel(command.metas, _direct_device(context, command.route))
        for packed, tensor, failure in zip(parcel.tensors, tensors, failures, strict=True):
            if failure is None:
                packed.copy_(tensor)
    except Exception as error:
        for link in links:
            _give_up(context, link, error)
        return
    causes = bytearray(pickle.dumps(failures) if any(failures) else b"")
    parcel.failures_length.fill_(len(causes))
    for host, direct in links:
        channel = _channel(context, host)
        channel.put(parcel.host)
        if causes:
            channel.put(torch.frombuffer(causes, dtype=torch.uint8))
        if len(parcel.direct):
            try:
                direct.broadcast(parcel.direct, on_device=True)
            except Exception as error:
                _give_up(context, (host, direct), error)


def receive(context: Context, command: Receive) -> Sequence[torch.Tensor]:
    route, rank, metas = command.route, context.rank, command.metas
    with context.shared.turnstile.turn(context.ticket):
        if rank not in route.target.ranks:
            return _unpack(context, [torch.zeros((), dtype=m.dtype) for m in metas], metas, None)
        sender = sender_of(route.source, route.target, rank)
        if sender == rank:
            copies, event = _mailbox(context, route).get()
            context.device.wait(event)
            for copy in copies:
                context.device.share(copy)
            return list(copies)
        host, direct = link = _link(context, route, sender, rank)
        try:
            host.check()  # first, so that a long queue behind a loss fails quickly
            parcel = _Parcel(metas, _direct_device(context, route))
            host.broadcast(parcel.host)
            failures = None
            if length := int(parcel.failures_length):
                causes = torch.empty(length, dtype=torch.uint8)
                host.broadcast(causes)
                failures = pickle.loads(causes.numpy().tobytes())
            if len(parcel.direct):
                direct.broadcast(parcel.direct, on_device=True)
                direct.vouch()
        except Exception as error:
            cause = _give_up(context, link, error)
            return [context.poison.filler(meta, cause) for meta in metas]
    copies = _unpack(context, parcel.tensors, metas, failures)
    parcel.host.untyped_storage().resize_(0)  # or it lasts until gloo's thread next gets a core
    return copies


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
    label = repr((route.source_stream, route.target_stream))
    return get(f"host {label}", members, context.epoch), get(label, members, context.epoch)


def _give_up(context: Context, link: tuple[Group, Group], error: Exception) -> Failure:
    cause = give_up(context, link[0], error)
    for group in link:
        if group.failure is None:
            context.shared.reply(group.broken_by(cause))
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


def _mailbox(context: Context, route: Route) -> queue.SimpleQueue[Any]:
    key = (route.source_stream, route.target_stream)
    mailbox: queue.SimpleQueue[Any] = context.shared.mailboxes.setdefault(key, queue.SimpleQueue())
    return mailbox


def _channel(context: Context, group: Group) -> _Channel:
    if group not in context.channels:
        for broken in [old for old in context.channels if old.failure is not None]:
            context.channels.pop(broken).retire()
        context.channels[group] = _Channel(context, group)
    channel: _Channel = context.channels[group]
    return channel


class _Channel:
    """Sends on a thread of its own, so that a stream need not wait for a slow receiver."""

    def __init__(self, context: Context, group: Group) -> None:
        self._context = context
        self._group = group
        self._unsent: deque[torch.Tensor] = deque()
        self._nbytes = 0
        self._retired = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="amonarch-channel", daemon=True).start()

    def put(self, message: torch.Tensor) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._nbytes < UNRECEIVED_BYTES)
            self._unsent.append(message)
            self._nbytes += len(message)
            self._changed.notify_all()

    def retire(self) -> None:
        with self._changed:
            self._retired = True
            self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent or self._retired)
                if not self._unsent:
                    return
            try:
                self._group.broadcast(self._unsent[0])
            except Exception as error:
                give_up(self._context, self._group, error)
            with self._changed:
                self._nbytes -= len(self._unsent.popleft())
                self._changed.notify_all()
