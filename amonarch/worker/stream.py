"""One stream: a thread that runs commands in order, and tells how far it has come."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable

import torch

from amonarch.protocol.commands import AnyCommand, Fetch
from amonarch.protocol.op_commands import op_definition
from amonarch.worker.context import Context, Shared
from amonarch.worker.debug import runner, warning_sites
from amonarch.worker.debug.load import meter
from amonarch.worker.replay.running import Execute
from amonarch.worker.threads import JobQueue, Spare

_SMALL_FETCH_BYTES = 4096


class StreamServer:
    """`completed(commands, nbytes)` is called when the device has finished a run."""

    def __init__(
        self, shared: Shared, name: str, completed: Callable[[int, int], None], spare: Spare
    ) -> None:
        self.context = Context(shared, name, self._when_done)
        self._shared = shared
        self._completed = completed
        self._completed_ident = 0
        self._command: AnyCommand | None = None
        self._runs_given = self._runs_finished = 0
        self._backlog = collections.deque[list[AnyCommand]]()
        #: The first ident of the run that it is in.
        self._first: int | None = None
        self.work = JobQueue(f"stream {name}", self._enter, spare)
        self._events = JobQueue(f"events of stream {name}", shared.device.join, spare)

    @property
    def first_uncompleted_ident(self) -> int:
        return self._completed_ident if self._shared.device.asynchronous else self.context.ident

    def running(self) -> str | None:
        """The name of the op, function or command that the stream is in."""
        command = self._command
        if type(command) is tuple:
            op = self._shared.env.get(op_definition(command))
            return op.spec.name if op else None
        return None if command is None else self.context.running or type(command).__name__

    def under_way(self) -> int:
        """How many commands of its present run it has finished."""
        first, ident = self._first, self.context.ident
        return 0 if first is None else max(ident - first, 0)

    def queued(self) -> int:
        """The commands that it has been given and has not finished, without the deletes."""
        kinds = ([*map(type, commands)] for commands in self._backlog.copy())
        return sum(len(each) - each.count(int) for each in kinds) + (self._command is not None)

    def enqueue(
        self, execute: Execute, epoch: int, first: int, nbytes: int, commands: list[AnyCommand]
    ) -> None:
        run = functools.partial(self._run, execute, epoch, first, nbytes, commands)
        idle = self._runs_finished == self._runs_given
        self._runs_given += 1
        self._backlog.append(commands)
        if idle and len(commands) == 1 and self._is_small_fetch(commands[0]):
            run()  # on the caller's thread: waking this stream's would take longer
        else:
            self.work.put(run)

    def _is_small_fetch(self, command: AnyCommand) -> bool:
        if type(command) is not Fetch or len(command.reads) > 1 or self._shared.device.asynchronous:
            return False
        value = self._shared.env.get(command.reads[0])
        return type(value) is torch.Tensor and value.nbytes <= _SMALL_FETCH_BYTES

    def when_idle(self, callback: Callable[[], None]) -> None:
        """Calls back when all that is queued now has finished."""
        self.work.put(lambda: self._when_settled(callback))

    def rest(self) -> None:
        """Lets its threads end, until it is given more."""
        self.work.put(self._events.rest)
        self.work.rest()

    def _enter(self) -> None:
        context = self.context
        self._shared.device.open_stream(context.stream)
        context.runner = runner.Runner(context.stream)  # each belongs to one thread
        runner.bind(context.runner)
        warning_sites.bind(context)

    def _run(
        self, execute: Execute, epoch: int, first: int, nbytes: int, commands: list[AnyCommand]
    ) -> None:
        context, env = self.context, self._shared.env
        context.epoch, context.ident, self._first = epoch, first, first
        meter.begin_run()
        # Popped as they run, so that an upload's data is freed with its tensor.
        commands.reverse()
        while commands:
            command = commands.pop()
            if isinstance(command, int):
                env.pop(command, None)
            else:
                self._command = command
                execute(context, env, command)
                context.ident += 1
        self._command = self._first = None
        self._backlog.popleft()
        meter.leave_run()
        self._when_settled(functools.partial(self._finished, first, context.ident, nbytes))
        self._runs_finished += 1

    def _finished(self, first: int, end: int, nbytes: int) -> None:
        self._completed_ident = end
        meter.finish_run(end - first)
        self._completed(end - first, nbytes)

    def _when_settled(self, callback: Callable[[], None]) -> None:
        if not self.context.unsettled:
            self._when_done(callback)
            return
        doubts, self.context.unsettled = frozenset(self.context.unsettled), []

        def settle() -> None:
            self._shared.poison.doubts.settle(doubts)
            callback()

        self._when_done(settle)

    def _when_done(self, callback: Callable[[], None]) -> None:
        device = self._shared.device
        if not device.asynchronous:
            callback()
            return
        event = device.record()

        def await_event() -> None:
            device.finish(event)
            callback()

        self._events.put(await_event)
