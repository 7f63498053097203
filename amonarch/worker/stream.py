"""One stream: a thread that runs commands in order, and tells how far it has come."""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch

from amonarch.protocol.commands import AnyCommand, Fetch
from amonarch.protocol.op_commands import op_definition
from amonarch.protocol.replies import Crashed
from amonarch.worker.context import Context, Shared
from amonarch.worker.debug import runner
from amonarch.worker.replay import Execute

_SMALL_FETCH_BYTES = 4096
_DEVICE_FAULT = (
    "cannot use its GPU any more ({}). The usual cause is an index out of range; to get an error "
    "with its line, run the program on a mesh with device='cpu'. It ran"
)


class Stream:
    """`completed(commands, nbytes)` is called when the device has finished a run."""

    def __init__(self, shared: Shared, name: str, completed: Callable[[int, int], None]) -> None:
        self.context = Context(shared, name, self._when_done)
        self._shared = shared
        self._completed = completed
        self._completed_ident = 0
        self._command: Any = None
        self._runs_given = self._runs_finished = 0
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._work.put(lambda: shared.device.open_stream(name))
        self._work.put(lambda: runner.bind(self.context.runner))
        self.thread = self._serve(self._work, f"stream {name}")
        if shared.device.asynchronous:
            self._serve(self._events, f"events of stream {name}")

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

    def enqueue(
        self, execute: Execute, epoch: int, first: int, nbytes: int, commands: list[AnyCommand]
    ) -> None:
        run = functools.partial(self._run, execute, epoch, first, nbytes, commands)
        idle = self._runs_finished == self._runs_given
        self._runs_given += 1
        if idle and len(commands) == 1 and self._is_small_fetch(commands[0]):
            run()  # on the caller's thread: waking this stream's would take longer
        else:
            self._work.put(run)

    def _is_small_fetch(self, command: AnyCommand) -> bool:
        if type(command) is not Fetch or len(command.reads) > 1 or self._shared.device.asynchronous:
            return False
        value = self._shared.env.get(command.reads[0])
        return type(value) is torch.Tensor and value.nbytes <= _SMALL_FETCH_BYTES

    def when_idle(self, callback: Callable[[], None]) -> None:
        """Calls back when all that is queued now has finished."""
        self._work.put(lambda: self._when_done(callback))

    def _serve(self, jobs: queue.SimpleQueue[Callable[[], None]], name: str) -> threading.Thread:
        def serve() -> None:
            try:
                while True:
                    jobs.get()()
            except torch.AcceleratorError as error:
                self._shared.reply(Crashed(_DEVICE_FAULT.format(str(error).partition("\n")[0])))
            except BaseException:
                self._shared.reply(Crashed.by_exception())

        thread = threading.Thread(target=serve, name=name, daemon=True)
        thread.start()
        return thread

    def _run(
        self, execute: Execute, epoch: int, first: int, nbytes: int, commands: list[Any]
    ) -> None:
        context, env = self.context, self._shared.env
        context.epoch, context.ident = epoch, first
        # Popped as they run, so that an upload's data is freed with its tensor.
        commands.reverse()
        while commands:
            command = commands.pop()
            if type(command) is int:
                env.pop(command, None)
            else:
                self._command = command
                execute(context, env, command)
                context.ident += 1
        self._command = None
        self._when_done(functools.partial(self._finished, first, context.ident, nbytes))
        self._runs_finished += 1

    def _finished(self, first: int, end: int, nbytes: int) -> None:
        self._completed_ident = end
        self._completed(end - first, nbytes)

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
