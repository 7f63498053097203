"""A worker's ways of reaching the others, which all its groups share."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import threading
from collections.abc import Callable

from amonarch.protocol.replies import Crashed, Posted, Reply
from amonarch.worker.comms.stores import Noticeboard, RelayedStore
from amonarch.worker.comms.wiring import Wiring
from amonarch.worker.devices import Device

_JAMMED = "can reach no peer any more, since gloo deadlocked when a connection was reset,"


class Peers:
    """`host` is this worker's address."""

    def __init__(
        self,
        rank: int,
        device: Device,
        host: str,
        reply: Callable[[Reply], None],
        lost_after: float = math.inf,
    ) -> None:
        self.rank = rank
        self.device = device
        self.host = host
        self.reply = reply
        self.wiring = Wiring(host, lost_after, lambda: reply(Crashed(_JAMMED)))
        self.board = Noticeboard(reply)
        self.board.subscribe("roll call", self._answer_roll)
        self.board.subscribe("present", self._hear_roll)
        self._roll_calls = itertools.count()

    def call_roll(self, members: tuple[int, ...], aborted: threading.Event) -> None:
        """Waits until each of `members` has answered through the controller."""
        name = f"roll call {os.getpid()} {next(self._roll_calls)}"
        with contextlib.closing(RelayedStore(self.board, name, members, aborted)) as answers:
            self.reply(Posted("roll call", members, str(self.rank), name.encode()))
            answers.wait(list(map(str, members)))

    def _answer_roll(self, asker: str, name: bytes) -> None:
        self.reply(Posted("present", (int(asker),), str(self.rank), name))

    def _hear_roll(self, member: str, name: bytes) -> None:
        """An abort ends a roll call early, and nobody would take its late answers off the board."""
        self.board.received(Posted(name.decode(), (), member, b""), only_if_open=True)
