"""`Reduce` on a device."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from amonarch.protocol.commands import Reduce
from amonarch.protocol.metadata import Meta
from amonarch.protocol.replies import Failure
from amonarch.worker.context import Context
from amonarch.worker.doubts import Doubt
from amonarch.worker.nccl.communicators import Communicator
from amonarch.worker.nccl.reductions import Tensors, enqueue, pattern_of, promised_by
from amonarch.worker.nccl.verdicts import Launch, Standing


def communicator_for(context: Context, command: Reduce) -> Communicator | None:
    members = command.layout.group(context.rank, command.dims)
    if len(members) == 1:
        return None
    return context.shared.communicators.get(
        context.stream, members, context.epoch, [context.stream]
    )


def standings(context: Context, tensors: Tensors) -> list[Standing]:
    doubts = [context.doubts_about([tensor]) for tensor in tensors]
    return list(zip(map(context.poison.failure_of, tensors), doubts, strict=True))


def expect(
    context: Context,
    communicator: Communicator,
    inputs: Sequence[Standing],
    sender: int | None = None,
) -> list[Doubt]:
    """The doubts about what this stream has just launched."""
    event, blame = context.device.record(), context.blame()
    doubts = context.poison.doubts.new(len(inputs))
    for doubt in doubts:
        doubt.graph = context.graph
    try:
        launch = Launch(event, inputs, doubts, blame, sender, graph=context.graph)
        communicator.verdicts.expect(launch)
    except BaseException:
        context.poison.doubts.decide(doubts, ())  # nothing has them
        raise
    context.answer_for(doubts)
    return doubts


def reduce(context: Context, command: Reduce, *reads: torch.Tensor) -> Tensors:
    count, poison = len(command.metas), context.poison
    sources, targets = reads[:count], reads[count:]
    inputs = standings(context, sources)
    failures: list[Failure | None] = [failure for failure, _ in inputs]
    doubts = [about for _, about in inputs]
    communicator = communicator_for(context, command)
    results: Tensors = targets
    context.shared.turnstile.wait(context.ticket)
    try:
        # Peers go on with the result until they learn of the failure, and zeros are safe indices.
        terms = [
            source if failure is None else _zeros_like(source, meta.device)
            for source, failure, meta in zip(sources, failures, command.metas, strict=True)
        ]
        if communicator is None:
            results = enqueue(None, command, terms, targets)
        else:
            outs, pattern = list(targets), pattern_of(command)
            if pattern and not outs:  # once members have met, they wait for each other inside NCCL
                outs = [meta.empty() for meta in _promised(command)]
            with communicator.launching(pattern) as nccl:
                results = enqueue(nccl, command, terms, outs)
            doubts = [frozenset([each]) for each in expect(context, communicator, inputs)]
    except Exception as error:
        if communicator is None:
            cause = context.fail(error)
        else:
            cause = communicator.give_up(error, context.fail, context.graph)
        failures = [failure or cause for failure in failures]
    if not results:
        results = [*map(poison.filler, _promised(command), filter(None, failures))]
    for source, target, failure in zip(sources, targets, failures, strict=False):
        if failure is None and target is not source:
            poison.heal(target)
    for result, failure, about in zip(results, failures, doubts, strict=True):
        if failure is not None:
            poison.mark(result, failure)
        poison.doubts.cast(about, [result])
    return () if targets else results


def _promised(command: Reduce) -> list[Meta]:
    size = command.layout.size(command.dims)
    return promised_by(command.metas, size, command.reduction, command.scatter)


def _zeros_like(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return torch.zeros((), dtype=tensor.dtype, device=device).expand(tensor.shape)
