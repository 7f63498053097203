"""`mock_cuda`: a mesh of one rank that nobody runs, which takes the tensors that ask for a GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from amonarch.api.mesh import DeviceMesh, World
from amonarch.controller.controller import Controller
from amonarch.controller.future import Future, settle
from amonarch.controller.ledger import Question
from amonarch.controller.outbox import Entry, Lane
from amonarch.controller.sites import caller, describe
from amonarch.dispatch.activation import activated
from amonarch.errors import NoValues, UsageError
from amonarch.fake_cuda.handle import StandInTensor
from amonarch.fake_cuda.support import supported
from amonarch.handles.fakes import in_fake_mode
from amonarch.protocol.commands import Fetch
from amonarch.protocol.geometry import Layout


@contextlib.contextmanager
def mock_cuda() -> Iterator[None]:
    """Inside, `cuda` tensors have shapes and no values, and need no GPU. CPU tensors stay real."""
    if in_fake_mode():  # in a propagator, where that holds already
        yield
        return
    with supported(), activated(None, mock=_mesh()):
        yield


@functools.cache
def _mesh() -> DeviceMesh:
    """One for all blocks, so that their tensors mix."""
    controller = _Discarding(Layout.of({"mock": 1}), _NoNetwork())
    return World(controller, "cuda", StandInTensor).mesh(controller.layout)


class _Discarding(Controller):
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


class _NoNetwork:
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
