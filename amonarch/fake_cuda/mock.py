"""What is behind the mesh of `mock_cuda()`: it takes commands, and runs none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from amonarch.controller.controller import Controller
from amonarch.controller.future import Future, settle
from amonarch.controller.ledger import Question
from amonarch.controller.outbox import Entry, Lane
from amonarch.controller.sites import caller, describe
from amonarch.errors import NoValues, UsageError
from amonarch.protocol.commands import Fetch


class Discarding(Controller):
    def issue(self, lane: Lane, *_: Any) -> None:
        lane.pending.clear()  # the deletes

    def submit_asking(self, entries: Sequence[Entry], askers: Any, *, now: bool = False) -> None:
        waits: dict[Future[Any], dict[int, Sequence[int]]] = {}
        for position, future in askers.items():
            command = entries[position].command
            if not isinstance(command, Fetch) or command.senders:
                _refuse()
            waits.setdefault(future, {})[position] = ()
        for entry in entries:
            entry.lane.pending.clear()
        for future, parts in waits.items():
            settle(future, Question(future, parts))


class NoNetwork:
    def send(self, *_: Any) -> NoReturn:
        _refuse()

    def work_pending(self) -> None:
        pass

    def replace(self, rank: int) -> None:
        raise AssertionError("there is no worker to lose")

    def stop(self, *, drain: bool) -> NoReturn:
        raise UsageError("the mesh of mock_cuda() has no workers to stop; leave its block instead")


def _refuse() -> NoReturn:
    raise NoValues(
        "a tensor of mock_cuda() has a shape and no values, and this line needs its values:\n"
        f"{describe(caller())}\n"
        "Compute it from shapes or CPU tensors, or run this code outside mock_cuda(), on a GPU"
    )
