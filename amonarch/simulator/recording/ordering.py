"""Orders commands so that each follows what it waits for, or finds the cycle that forbids it."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from amonarch.controller.merging import label
from amonarch.controller.sites import describe
from amonarch.errors import Deadlock
from amonarch.protocol.commands import Attach, FirstUse, Lend, Receive, Reclaim, Replay, Send, Used
from amonarch.protocol.geometry import Layout
from amonarch.protocol.lending import Lending
from amonarch.simulator.recording import replays
from amonarch.simulator.recording.machine import Issued, Machine

Waiter = Issued[object]
#: The commands that wait for another, and the kind of that other.
AWAITS: dict[type, type] = {FirstUse: Lend, Reclaim: Used, Receive: Send, Replay: Replay}


class Ordering:
    """`held` has the commands that cannot run yet, and those behind them on their streams."""

    def __init__(self, machine: Machine, layout: Layout, run: Callable[[Waiter], None]) -> None:
        self.held: list[Waiter] = []
        self._machine = machine
        self._layout = layout
        self._run = run
        self._deletes: list[int] = []

    def feed(self, issued: Waiter | int) -> None:
        if isinstance(issued, int):
            self._deletes.append(issued)  # a held command may need it still
        elif self._blocker(issued, self.held) is None and self._is_ready(issued):
            self._run(issued)
            while self._advance():
                pass
        else:
            self.held.append(issued)
        while self._deletes and not self.held:
            self._machine.delete(self._deletes.pop())

    def _advance(self) -> bool:
        stuck: dict[int, Waiter] = {}
        for at, issued in enumerate(self.held):
            if self._blocker(issued, list(stuck.values())) is None and self._is_ready(issued):
                self._run(self.held.pop(at))
                return True
            stuck.setdefault(issued.lane, issued)
        return False

    def _is_ready(self, issued: Waiter) -> bool:
        command, machine = issued.command, self._machine
        match command:
            case FirstUse() | Reclaim():
                return machine.get(command.reads[0], Lending).allows(command)
            case Receive():
                return bool(machine.sends.get(command.route))
            case Replay():
                return replays.arrive(machine, cast(Issued[Replay], issued))
        return True

    def _blocker(self, issued: Waiter, ahead: list[Waiter]) -> Waiter | None:
        """The first of `ahead` that shares a stream with `issued`, on any rank."""
        lanes = self._machine.tables.lanes.items
        ranks, stream = lanes[issued.lane]
        for other in ahead:
            if lanes[other.lane].stream == stream and not ranks.isdisjoint(lanes[other.lane].ranks):
                return other
        return None

    def deadlock(self) -> Deadlock:
        """For when commands are held and the controller waits."""
        chain: list[Waiter] = []
        lines: list[str] = []
        waiter = self.held[0]
        while not any(waiter is earlier for earlier in chain):
            chain.append(waiter)
            awaited = next((other for other in self.held if self._frees(other, waiter)), None)
            kind = AWAITS[type(waiter.command)].__name__
            if awaited is None:
                lines.append(self._line(waiter, f"a {kind} that was never issued"))
                return Deadlock("\n".join(["a stream would wait forever:", *lines]))
            lines.append(self._line(waiter, f"a {kind} on {self._name(awaited)}"))
            waiter = awaited
            while (ahead := self._blocker(waiter, self.held) or waiter) is not waiter:
                waiter = ahead
        start = next(at for at, earlier in enumerate(chain) if earlier is waiter)
        heading = "these streams wait for each other in a cycle; issue one side's work earlier:"
        return Deadlock("\n".join([heading, *lines[start:]]))

    def _frees(self, other: Waiter, waiter: Waiter) -> bool:
        machine = self._machine
        match waiter.command, other.command:
            case Receive(route=route), Send() as send:
                return send.route == route
            case Replay(serial=serial), Replay() as replay:
                come = machine.replays[serial].values()
                return replay.serial == serial and not any(other is part for part in come)
            case FirstUse(reads=reads), Lend() as lend:
                return machine.loans.get(lend.results[0]) is machine.env[reads[0]]
            case Reclaim(reads=reads), Used() as used:
                return self._loan_of(used.reads[0]) is machine.env[reads[0]]
        return False

    def _loan_of(self, end: int) -> object:
        """The borrower's end of it may be held itself."""
        for command in (issued.command for issued in self.held):
            if isinstance(command, Attach) and command.results == (end,):
                return self._machine.loans.get(command.loan)
        return self._machine.env.get(end)

    def _name(self, issued: Waiter) -> str:
        ranks, stream = self._machine.tables.lanes.items[issued.lane]
        return f"stream {stream!r} of ({label(self._layout, sorted(ranks))})"

    def _line(self, waiter: Waiter, awaited: str) -> str:
        origin = describe(self._machine.tables.origins.items[waiter.origin])
        kind = type(waiter.command).__name__
        return f"{self._name(waiter)} waits in {kind} for {awaited}. Issued at:\n{origin}"
