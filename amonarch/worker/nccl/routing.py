"""Gives a command's tensors on the device to NCCL, and those on the host to `comms`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from amonarch.protocol.commands import Receive, Reduce, Send
from amonarch.worker.comms import collectives, transfers
from amonarch.worker.context import Context
from amonarch.worker.nccl import collectives as device_collectives
from amonarch.worker.nccl import transfers as device_transfers
from amonarch.worker.nccl.reductions import Tensors

C = TypeVar("C", Reduce, Send, Receive)
Handler = Callable[..., Tensors]


def _route(
    on_host: Handler, on_device: Handler, context: Context, command: C, *reads: torch.Tensor
) -> Tensors:
    if not context.device.asynchronous:
        return on_host(context, command, *reads)
    count, results = len(command.metas), dict[int, torch.Tensor]()
    sides = reads[:count], reads[count:]

    def part(positions: Sequence[int]) -> tuple[C, Tensors, Tensors]:
        sources, targets = ([side[at] for at in positions if side] for side in sides)
        return (
            command._replace(metas=tuple(command.metas[at] for at in positions)),
            sources,
            targets,
        )

    kinds = [meta.device == context.device.type for meta in command.metas]
    if positions := [at for at in range(count) if kinds[at]]:
        share, sources, targets = part(positions)
        made = on_device(context, share, *sources, *targets)
        results.update(zip(positions, made, strict=False))
        if not isinstance(command, Send):  # which may still be waiting for its turn
            context.shared.turnstile.leave(context.ticket)
    if positions := [at for at in range(count) if not kinds[at]]:
        share, sources, targets = part(positions)
        context.poison.doubts.settle(context.poison.doubts.about(targets))
        made = on_host(context, share, *context.settled(sources), *targets)
        results.update(zip(positions, made, strict=False))
    return [results[at] for at in sorted(results)]


reduce = functools.partial(_route, collectives.reduce, device_collectives.reduce)
send = functools.partial(_route, transfers.send, device_transfers.send)
receive = functools.partial(_route, transfers.receive, device_transfers.receive)
