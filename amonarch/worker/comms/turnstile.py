"""Launches a worker's device collectives in the order of issue, across its streams.

Two ranks that launched on two NCCL communicators in opposite orders could deadlock.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from amonarch.protocol.commands import (
    Call,
    Define,
    Extend,
    GroupSpec,
    Receive,
    RecordingSpec,
    Reduce,
    Replay,
    Send,
)
from amonarch.protocol.messages import Batch

#: A command's ident, or a replay's serial and a step in it.
Ticket = tuple[str, int, int]

_LAUNCHING = (Reduce, Send, Receive)


def _launches(command: object, device: str) -> bool:
    """Host tensors go by gloo. In line, those of a slow stream would hold up all the others."""
    return isinstance(command, _LAUNCHING) and any(meta.device == device for meta in command.metas)


@dataclass
class _RecordedLaunches:
    """The steps that always launch, and the calls that do if one of their arguments is a group."""

    spec: RecordingSpec
    groups: set[int]
    steps: list[int] = field(default_factory=list)
    calls: list[tuple[int, Sequence[int]]] = field(default_factory=list)


class Turnstile:
    """A function with a process group has one ticket, for all that it may launch."""

    def __init__(self) -> None:
        self._line: OrderedDict[Ticket, None] = OrderedDict()
        self._moved = threading.Condition()
        self._recorded: dict[int, _RecordedLaunches] = {}
        self._groups: set[int] = set()

    def admit(self, batch: Batch, rank: int, device: str) -> None:
        """Gives tickets to a batch's collectives, before any stream has seen it."""
        tickets: list[list[Ticket]] = []
        replays: dict[int, list[Ticket]] = {}
        for _, first, _, commands in batch.runs:
            ident = first
            for command in commands:
                if type(command) is int:
                    self._recorded.pop(command, None)
                    self._groups.discard(command)
                    continue
                if type(command) is tuple:
                    pass
                elif _launches(command, device) or _has_group(command, self._groups):
                    tickets.append([("command", ident, 0)])
                elif isinstance(command, Define):
                    self._define(command)
                elif isinstance(command, Extend):
                    self._extend(command, rank, device)
                elif isinstance(command, Replay):
                    if command.serial not in replays:
                        tickets.append(replays.setdefault(command.serial, []))
                    replays[command.serial] += self._tickets_of(command)
                ident += 1
        with self._moved:
            for together in tickets:
                self._line.update(dict.fromkeys(sorted(together)))

    def _define(self, command: Define) -> None:
        (ref,), spec = command.results, command.spec
        if isinstance(spec, GroupSpec):
            self._groups.add(ref)
        elif isinstance(spec, RecordingSpec):
            groups = {slot for slot, outside in spec.outside.items() if outside in self._groups}
            self._recorded[ref] = _RecordedLaunches(spec, groups)

    def _extend(self, command: Extend, rank: int, device: str) -> None:
        recorded = self._recorded[command.reads[0]]
        for step, ranks, line, _ in command.lines:
            if rank not in ranks:
                continue
            if isinstance(line, Define) and isinstance(line.spec, GroupSpec):
                recorded.groups.update(line.results)
            elif _launches(line, device) or _has_group(line, recorded.groups):
                recorded.steps.append(step)
            elif isinstance(line, Call):
                recorded.calls.append((step, line.reads))

    def _tickets_of(self, command: Replay) -> Iterator[Ticket]:
        recorded = self._recorded[command.recording]
        arguments = zip(recorded.spec.arguments, command.arguments, strict=True)
        groups = {slot for slot, ref in arguments if ref in self._groups}
        calls = [step for step, reads in recorded.calls if not groups.isdisjoint(reads)]
        return (("replay", command.serial, step) for step in (*recorded.steps, *calls))

    def wait(self, ticket: Ticket) -> None:
        """Until all earlier tickets have left. One that is not in line passes at once."""
        line = self._line
        with self._moved:
            self._moved.wait_for(lambda: ticket not in line or next(iter(line)) == ticket)

    def leave(self, ticket: Ticket) -> None:
        """Whether or not its turn has come."""
        if ticket in self._line:
            with self._moved:
                del self._line[ticket]
                self._moved.notify_all()


def _has_group(command: object, groups: set[int]) -> bool:
    return isinstance(command, Call) and not groups.isdisjoint(command.reads)
