"""Launches a worker's device collectives in the order of issue, across its streams.

Two ranks that launched on two NCCL communicators in opposite orders could deadlock.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator

from amonarch.protocol.commands import Extend, Receive, Reduce, Replay, Send
from amonarch.protocol.messages import Batch

#: A command's ident, or a replay's serial and a step in it.
Ticket = tuple[str, int, int]

_LAUNCHING = (Reduce, Send, Receive)


def _launches(command: object, device: str) -> bool:
    """Host tensors go by gloo. In line, those of a slow stream would hold up all the others."""
    return isinstance(command, _LAUNCHING) and any(meta.device == device for meta in command.metas)


class Turnstile:
    def __init__(self) -> None:
        self._line: deque[Ticket] = deque()
        self._moved = threading.Condition()
        self._recorded: dict[int, list[int]] = {}

    def admit(self, batch: Batch, rank: int, device: str) -> None:
        """Gives tickets to a batch's collectives, before any stream has seen it."""
        tickets: list[list[Ticket]] = []
        replays: dict[int, list[Ticket]] = {}
        for _, first, _, commands in batch.runs:
            ident = first
            for command in commands:
                if type(command) is int:
                    self._recorded.pop(command, None)
                    continue
                if _launches(command, device):
                    tickets.append([("command", ident, 0)])
                elif isinstance(command, Extend):
                    self._recorded.setdefault(command.reads[0], []).extend(
                        line.step
                        for line in command.lines
                        if rank in line.ranks and _launches(line.command, device)
                    )
                elif isinstance(command, Replay):
                    if command.serial not in replays:
                        tickets.append(replays.setdefault(command.serial, []))
                    steps = self._recorded.get(command.recording, ())
                    replays[command.serial] += (("replay", command.serial, s) for s in steps)
                ident += 1
        with self._moved:
            for together in tickets:
                self._line += sorted(together)

    @contextlib.contextmanager
    def turn(self, ticket: Ticket) -> Iterator[None]:
        """Waits for earlier tickets. One that was never admitted passes at once."""
        with self._moved:
            in_line = ticket in self._line
            self._moved.wait_for(lambda: not in_line or self._line[0] == ticket)
        try:
            yield
        finally:
            if in_line:
                with self._moved:
                    self._line.popleft()
                    self._moved.notify_all()
