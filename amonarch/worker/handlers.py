"""What each command means: values in, values out. A handler turns its errors into failures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from amonarch.protocol import commands
from amonarch.protocol.commands import (
    Coordinate,
    Define,
    Extend,
    Fetch,
    GroupSpec,
    OpSpec,
    RecordingSpec,
    Replay,
    Restride,
    Upload,
)
from amonarch.protocol.data import Data, Unreceived
from amonarch.protocol.metadata import Meta
from amonarch.protocol.replies import Answer, Failure
from amonarch.worker import loans
from amonarch.worker.context import Context
from amonarch.worker.debug.load import as_waiting
from amonarch.worker.debug.nans import probe
from amonarch.worker.functions.calls import call
from amonarch.worker.functions.loading import Function
from amonarch.worker.functions.results import unbundle
from amonarch.worker.hosted.groups import hosted_group
from amonarch.worker.nccl import routing
from amonarch.worker.ops import Op
from amonarch.worker.pipes import pipe as pipes
from amonarch.worker.replay.program import Program
from amonarch.worker.replay.running import replay

_LARGE_BYTES = 4 << 20


def define(context: Context, command: Define) -> Sequence[Any]:
    spec = command.spec
    if isinstance(spec, RecordingSpec):
        return [Program(spec)]
    if isinstance(spec, GroupSpec):
        return [hosted_group(context, spec)]
    return [Op(context, spec) if isinstance(spec, OpSpec) else Function(spec)]


def extend(context: Context, command: Extend, program: Program) -> Sequence[Any]:
    program.extend(command.lines, context.rank, context.shared.env)
    return ()


def _make(context: Context, meta: Meta, make: Callable[[], torch.Tensor]) -> Sequence[Any]:
    try:
        return [make()]
    except Exception as error:
        return [context.poison.filler(meta, context.fail(error))]


def upload(context: Context, command: Upload) -> Sequence[Any]:
    def make() -> torch.Tensor:
        if isinstance(command.data, Unreceived):
            raise command.data.error()
        # A replay uploads the same data again, so the last result must not be that data itself.
        data = command.data if context.replay is None else command.data.clone()
        return context.device.upload(data, command.meta)

    return _make(context, command.meta, make)


def coordinate(context: Context, command: Coordinate) -> Sequence[Any]:
    return [torch.tensor(command.layout.position(context.rank, command.dims))]


def restride(context: Context, command: Restride, base: torch.Tensor) -> Sequence[Any]:
    meta = command.meta
    if base.is_meta and (failure := context.poison.failure_of(base)):
        return [context.poison.filler(meta, failure)]
    return _make(context, meta, lambda: meta.view(base.untyped_storage(), command.offset))


def fetch(context: Context, command: Fetch, *values: Any) -> Sequence[Any]:
    if values and isinstance(claim := values[0], pipes.Claim):
        ident = context.ident  # the stream goes on meanwhile
        claim.arrived.add_done_callback(
            lambda _: context.shared.reply(Answer(ident, claim.failure or [claim.answer]))
        )
        return ()
    doubts = context.doubts_about(values)
    answer: Any = context.poison.first(values)
    download = context.device.download
    send: Callable[[Answer], None] = context.shared.reply
    if answer is None and context.rank in command.senders:
        if context.shared.reply_borrowed and any(map(_is_large, values)):
            download, send = Data.borrow, context.shared.reply_borrowed
        try:
            answer = [download(v) if isinstance(v, torch.Tensor) else v.answer for v in values]
        except Exception as error:
            answer = context.fail(error)
    ident = context.ident

    def reply() -> None:
        late = context.poison.doubts.settle(doubts)
        is_later = late is None or (isinstance(answer, Failure) and answer < late)
        send(Answer(ident, answer if is_later else late))

    context.when_done(reply)
    return ()


def _once_settled(handler: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """For a command that takes tensors out of the process, after one other value."""
    return lambda context, command, first, *tensors: handler(
        context, command, first, *context.settled(tensors)
    )


def _is_large(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.nbytes >= _LARGE_BYTES


HANDLERS: dict[type, Callable[..., Sequence[Any]]] = {
    commands.Define: define,
    commands.Upload: upload,
    commands.Coordinate: coordinate,
    commands.Restride: restride,
    commands.Fetch: fetch,
    commands.Call: call,
    commands.Unbundle: unbundle,
    commands.Reduce: as_waiting(routing.reduce),
    commands.Send: as_waiting(routing.send),
    commands.Receive: as_waiting(routing.receive),
    commands.Lend: loans.lend,
    commands.Attach: loans.attach,
    commands.FirstUse: loans.first_use,
    commands.Used: loans.used,
    commands.Reclaim: loans.reclaim,
    commands.OpenPipe: _once_settled(pipes.open_pipe),
    commands.PipeSend: _once_settled(pipes.send),
    commands.PipeClaim: pipes.claim,
    commands.Collect: as_waiting(pipes.collect),
    commands.ClosePipe: pipes.close,
    commands.NanProbe: probe,
    commands.Extend: extend,
}


def execute(context: Context, env: dict[int, Any], command: Any) -> None:
    """Runs one command that is not a delete, on the values in `env`."""
    if type(command) is Replay:
        replay(context, env, command, execute)
        return
    if type(command) is not tuple:
        results = HANDLERS[type(command)](context, command, *[env[ref] for ref in command.reads])
        env.update(zip(command.results, results, strict=True))
        return
    op: Op = env[command[0]]  # `op_definition`, without the cost of a call
    poison = context.poison
    if poison.doubts.pending or poison.marks:
        op.run_doubted(env, command)
        return
    try:
        op.run(env, command)
    except BaseException as error:
        op.fail(env, command, context.fail(error))
