"""`Send` and `Receive` on a device.

The ranks that a route connects share one communicator. With one sender they broadcast. With
several, each makes its sends and its receive in one launch, so that a cycle cannot deadlock.
"""

from __future__ import annotations

import functools
import queue
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from amonarch.protocol.commands import Receive, Route, Send
from amonarch.protocol.geometry import receivers_of, sender_of
from amonarch.protocol.metadata import Meta
from amonarch.torch_compat.nccl import Nccl
from amonarch.worker.comms.groups import Broken
from amonarch.worker.comms.queues import BoundedQueue
from amonarch.worker.context import Context, Shared
from amonarch.worker.devices import DeviceEvent
from amonarch.worker.doubts import NO_DOUBTS
from amonarch.worker.nccl.collectives import expect, standings
from amonarch.worker.nccl.communicators import Communicator
from amonarch.worker.nccl.reductions import Tensors, raw
from amonarch.worker.nccl.verdicts import Launch, Standing
from amonarch.worker.threads import Job, start_vital


class _Role(NamedTuple):
    """A rank's part in a route. `sender` and `receivers` are its peers, as places in `members`."""

    members: tuple[int, ...]
    sender: int | None
    receivers: tuple[int, ...]
    is_broadcast: bool
    keeps: bool


@functools.lru_cache(maxsize=256)
def _role(route: Route, rank: int) -> _Role:
    source, target = route.source, route.target
    senders = {each: sender_of(source, target, each) for each in target.ranks}
    neighbours = defaultdict[int, list[int]](list)
    for receiver, sender in senders.items():
        neighbours[receiver].append(sender)
        neighbours[sender].append(receiver)
    connected, frontier = {rank}, [rank]
    while frontier:
        frontier += (found := set(neighbours[frontier.pop()]) - connected)
        connected |= found
    members = tuple(sorted(connected))
    sender = senders.get(rank, rank)
    receivers = receivers_of(source, target, rank) if rank in source.ranks else ()
    return _Role(
        members,
        None if sender == rank else members.index(sender),
        tuple(members.index(each) for each in receivers if each != rank),
        len({senders[each] for each in members if senders.get(each, each) != each}) == 1,
        rank in receivers,
    )


class _Freight(NamedTuple):
    """Dense tensors that stay as they are from `event` on. `None` stands for lack of memory."""

    tensors: Sequence[torch.Tensor | None]
    inputs: Sequence[Standing]
    event: DeviceEvent


class Outlet:
    """Where a stream leaves freights for another thread. It waits if too many are unfinished."""

    def __init__(self) -> None:
        self.unfinished = BoundedQueue[None]()
        self.freights = queue.SimpleQueue[_Freight]()
        self.jobs: queue.SimpleQueue[Job | None] | None = None


def _outlet(shared: Shared, route: Route, members: tuple[int, ...] = ()) -> Outlet:
    key = (route.source_stream, route.target_stream, members)
    outlet: Outlet = shared.outlets.get(key) or shared.outlets.setdefault(key, Outlet())
    return outlet


def _communicator(context: Context, route: Route, role: _Role) -> Communicator:
    streams = (route.source_stream, route.target_stream)
    return context.shared.communicators.get(f"{streams}", role.members, context.epoch, streams)


def send(context: Context, command: Send, *tensors: torch.Tensor) -> tuple[()]:
    route, role = command.route, _role(command.route, context.rank)
    is_received_here = role.keeps or role.sender is not None
    if is_received_here and (role.keeps or role.receivers):
        # On one stream the receive is the next command, so nothing can write the tensors first.
        is_steady = route.source_stream == route.target_stream
        outlet = _outlet(context.shared, route)
        outlet.freights.put(_ship(context, outlet, command.metas, tensors, is_steady))
    if role.receivers and role.sender is None:
        _send_ahead(context, command, role, tensors)
    else:
        context.shared.turnstile.leave(context.ticket)
    return ()


def _ship(
    context: Context, outlet: Outlet, metas: Sequence[Meta], tensors: Tensors, is_steady: bool
) -> _Freight:
    if not is_steady:
        outlet.unfinished.wait_for_room()
        outlet.unfinished.put(None, sum(meta.nbytes for meta in metas))
    inputs, copies = standings(context, tensors), list[torch.Tensor | None]()
    for at, (tensor, meta) in enumerate(zip(tensors, metas, strict=True)):
        failure, doubts = inputs[at]
        try:
            if failure is not None:
                copies.append(meta.empty().zero_())
            elif is_steady and Meta.of(tensor) == meta:
                copies.append(tensor)
            else:
                copies.append(meta.empty().copy_(tensor))
        except Exception as error:
            copies.append(None)
            inputs[at] = failure or context.fail(error), doubts
    return _Freight(copies, inputs, None if is_steady else context.device.record())


def _send_ahead(context: Context, command: Send, role: _Role, tensors: Tensors) -> None:
    """From a thread and a device stream of its own, so that the sender waits for nothing."""
    shared, device, ticket = context.shared, context.device, context.ticket
    communicator = _communicator(context, command.route, role)
    outlet = _outlet(shared, command.route, role.members)
    blame = context.blame(report=False)  # the value is the receiver's
    try:
        jobs = outlet.jobs = outlet.jobs or _start_courier(context)
    except RuntimeError as error:
        communicator.give_up(error, blame)
        shared.turnstile.leave(ticket)
        return
    held = [_ship(context, outlet, command.metas, tensors, is_steady=False)]

    def release() -> None:
        held.clear()
        outlet.unfinished.drop()

    def launch() -> None:
        inputs = held[0].inputs
        shared.turnstile.wait(ticket)
        try:
            device.wait(held[0].event)
            with communicator.launching(None if role.is_broadcast else command.route) as nccl:
                _launch(nccl, role, held[0], ())
            communicator.verdicts.expect(Launch(device.record(), inputs, (), blame, None, release))
        except Exception as error:
            communicator.give_up(error, blame)
            release()
        shared.turnstile.leave(ticket)

    jobs.put(launch)


def _start_courier(context: Context) -> queue.SimpleQueue[Job | None]:
    jobs, device = queue.SimpleQueue[Job | None](), context.device

    def serve() -> None:
        device.open_side_stream()
        while (job := jobs.get()) is not None:
            job()
            del job

    start_vital(serve, "amonarch-courier")
    return jobs


def _launch(nccl: Nccl, role: _Role, freight: _Freight | None, results: Tensors) -> None:
    sent = [] if freight is None else [each for each in freight.tensors if each is not None]
    if freight is not None and len(sent) < len(freight.tensors):
        raise Broken(min(failure for failure, _ in freight.inputs if failure))
    outgoing, incoming = ([raw(each) for each in side if each.numel()] for side in (sent, results))
    if not (outgoing or incoming):
        return
    if role.is_broadcast:
        with nccl.together():
            for flat in outgoing or incoming:
                nccl.broadcast(flat, nccl.index if role.sender is None else role.sender)
    else:
        sends = [(flat, peer) for peer in role.receivers for flat in outgoing]
        nccl.exchange(sends, [(flat, role.sender or 0) for flat in incoming])


def receive(context: Context, command: Receive) -> Tensors:
    route, metas = command.route, command.metas
    if context.rank not in route.target.ranks:
        return [_made(context, meta, torch.Tensor.zero_) for meta in metas]
    role, outlet = _role(route, context.rank), _outlet(context.shared, route)
    if not (role.keeps or role.receivers):
        return _from_peer(context, command, role, None)
    freight = outlet.freights.get()
    context.device.wait(freight.event)
    if role.keeps:
        results = _from_self(context, metas, freight)
    else:
        results = _from_peer(context, command, role, freight)
    if freight.event is not None:
        held = [freight]  # since the sender's stream reuses its memory

        def release() -> None:
            held.clear()
            outlet.unfinished.drop()

        context.when_done(release)
    return results


def _made(context: Context, meta: Meta, fill: Callable[[torch.Tensor], object]) -> torch.Tensor:
    try:
        fill(made := meta.empty())
    except Exception as error:
        return context.poison.filler(meta, context.fail(error))
    return made


def _from_self(context: Context, metas: Sequence[Meta], freight: _Freight) -> Tensors:
    results = []
    for meta, tensor, (failure, doubts) in zip(metas, *freight[:2], strict=True):
        if failure is None:
            assert tensor is not None
            result = _made(context, meta, functools.partial(torch.Tensor.copy_, other=tensor))
        else:
            result = context.poison.filler(meta, failure)
        context.poison.doubts.cast(doubts, [result])
        context.inherit(doubts)
        results.append(result)
    return results


def _from_peer(
    context: Context, command: Receive, role: _Role, freight: _Freight | None
) -> Tensors:
    communicator, poison = _communicator(context, command.route, role), context.poison
    inputs = freight.inputs if freight else [(None, NO_DOUBTS)] * len(command.metas)
    context.shared.turnstile.wait(context.ticket)
    try:
        communicator.check()
        results = [meta.empty() for meta in command.metas]
        with communicator.launching(None if role.is_broadcast else command.route) as nccl:
            _launch(nccl, role, freight, results)
        doubts = expect(context, communicator, inputs, role.sender)
    except Exception as error:
        cause = communicator.give_up(error, context.fail)
        return [poison.filler(meta, cause) for meta in command.metas]
    for result, doubt in zip(results, doubts, strict=True):
        poison.doubts.cast(frozenset([doubt]), [result])
    return results


def retire(shared: Shared, stream: str) -> None:
    for key in [key for key in list(shared.outlets) if stream in key[:2]]:
        if (jobs := shared.outlets.pop(key).jobs) is not None:
            jobs.put(None)
