"""Answers the controller's requests to look into this worker."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

from amonarch.protocol import debugging
from amonarch.protocol.replies import Answer
from amonarch.worker.context import Shared
from amonarch.worker.debug.remains import interrupt_post_mortems
from amonarch.worker.debug.tracing import CommandTimer
from amonarch.worker.debug.watchdog import Watchdog
from amonarch.worker.handlers import execute
from amonarch.worker.replay.running import Execute
from amonarch.worker.stream import StreamServer
from amonarch.worker.threads import Job, Spare

_PAUSE_PATIENCE = 2.0

AfterStreams = Callable[[Job, float | None], None]


class Inspector:
    def __init__(
        self,
        shared: Shared,
        streams: Mapping[str, StreamServer],
        after_streams: AfterStreams,
        spare: Spare,
    ) -> None:
        #: What runs the commands that arrive now.
        self.execute: Execute = execute
        self._shared = shared
        self._streams = streams
        self._after_streams = after_streams
        self._aside = spare.run_aside
        self._watchdog = Watchdog(shared.stall_after)
        self._timer = CommandTimer()

    def tick(self) -> None:
        self._shared.remains.tidy()
        for name, stream in self._streams.items():
            if stalled := self._watchdog.check(name, stream):
                self._shared.reply(stalled)

    def handle(self, message: debugging.Request) -> None:
        """Never waits."""
        shared, streams = self._shared, self._streams
        runners = [stream.context.runner for stream in streams.values()]

        def answer(value: object) -> None:
            assert not isinstance(message, debugging.DebugInput)
            shared.board.post(Answer(message.ident, value))  # behind the prompts that it speaks of

        match message:
            case debugging.DebugInput():
                shared.board.deliver(message)
            case debugging.Interrupt():
                answer([r.name for r in runners if r.interrupt()] + interrupt_post_mortems())
            case debugging.Pause():
                for runner in runners:
                    runner.pause()
                deadline = time.monotonic() + _PAUSE_PATIENCE

                def await_pauses() -> None:
                    for runner in runners:
                        runner.await_pause(deadline)
                    answer(None)

                self._aside(await_pauses)
            case debugging.OpenPostMortem():
                self._aside(lambda: answer(shared.remains.open(shared.board, message.failed)))
            case debugging.ReleaseFrames():

                def release() -> None:  # runs users' finalizers
                    shared.remains.release()
                    answer(None)

                self._aside(release)
            case debugging.AwaitStreams():
                self._after_streams(lambda: answer(None), None)
            case debugging.AskActivity():
                found = [self._watchdog.activity(*item) for item in streams.items()]
                answer([activity for activity in found if activity is not None])
            case debugging.StartTrace():
                self._timer = CommandTimer()
                self.execute = self._timer.execute
                answer(None)
            case debugging.StopTrace():
                timer, self._timer, self.execute = self._timer, CommandTimer(), execute
                self._after_streams(
                    lambda: answer((list(timer.slices), timer.left_out)), message.patience
                )
