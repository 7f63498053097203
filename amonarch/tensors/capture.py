"""Commands held back by an open `coalescing()` block or a recording."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from amonarch.controller.controller import Controller
from amonarch.controller.future import Future, settle
from amonarch.controller.outbox import Entry, Lane
from amonarch.controller.refs import Loan, Ref, Storage
from amonarch.controller.sites import Site, caller
from amonarch.errors import UsageError
from amonarch.protocol.commands import AnyCommand, Fetch
from amonarch.tensors import scope
from amonarch.tensors.place import Handle, rebind, wrap


class Step(NamedTuple):
    """A command, and the refs that it names. `reads` includes `writes`."""

    lane: Lane
    command: AnyCommand
    reads: Sequence[Ref] = ()
    writes: Sequence[Ref] = ()
    results: Sequence[Ref] = ()
    nbytes: int = 0


class Capture:
    """`kept` holds the refs from outside that its commands name. Those `made` inside may die."""

    recording = False
    name = "a coalescing() block"

    def __init__(self) -> None:
        self.site: Site = caller()
        self.owner: object = _task_or_thread()
        self.controller: Controller | None = None
        self.entries: list[Entry] = []
        self.askers: list[tuple[Entry, Future[Any]]] = []
        self.kept: dict[int, Ref] = {}
        self.written: dict[int, Ref] = {}
        self.made: dict[int, tuple[weakref.ref[Ref], Lane]] = {}
        self.loans: list[Loan] = []
        self.undo: list[Callable[[], object]] = []
        self._storages: list[Storage] = []

    def admit(self, controller: Controller) -> None:
        if self.controller not in (None, controller):
            raise UsageError(
                f"{self.name} cannot span two controllers, and this mesh belongs to another "
                "local_mesh() than the block's earlier work; give each a block of its own"
            )
        self.controller = controller

    def drawing_from(self, generator: Any) -> None:
        """Called before each seed is drawn."""

    def rebinding(self, handle: Handle) -> None:
        """Called before a handle is pointed at another ref."""
        self.undo.append(functools.partial(rebind, handle, wrap(handle._ref, handle._offset)))

    def dropping(self, storage: Storage) -> None:
        """Called before a storage is dropped."""
        self.undo.append(functools.partial(storage.update, dropped=None))

    def add(self, steps: Iterable[Step], site: Site, future: Future[Any] | None) -> None:
        for step in steps:
            for ref in step.reads:
                if ref.id not in self.made:
                    self.kept[ref.id] = ref
            for ref in step.writes:
                if ref.id not in self.made:
                    self.written[ref.id] = ref
                self._claim(ref)
            for ref in step.results:
                if ref.id not in self.made:
                    self.adopt(ref, step.lane)
            self.entries.append(entry := Entry(step.lane, step.command, site, step.nbytes))
            if future is not None and type(step.command) is Fetch:
                self.askers.append((entry, future))

    def adopt(self, ref: Ref, lane: Lane) -> None:
        """Its delete must follow the held-back commands, so it is held back too."""
        if ref.signature is not None:
            lane = ref.signature.place.lane
        self.made[ref.id] = (weakref.ref(ref), lane)
        ref.release = functools.partial(_hold_delete, self.entries, lane, self.site)
        if ref.storage is None or ref.storage.members <= self.made.keys():
            self._claim(ref)

    def _claim(self, ref: Ref) -> None:
        storage = ref.shared_storage()
        if storage.capture is not self:
            self.undo.append(functools.partial(storage.update, capture=storage.capture))
            storage.update(capture=self)
            self._storages.append(storage)

    def survivors(self) -> list[Ref]:
        return [ref for watcher, _ in self.made.values() if (ref := watcher()) is not None]

    def release_claims(self) -> None:
        for storage in self._storages:
            storage.update(capture=None)
        for watcher, lane in self.made.values():
            if (ref := watcher()) is not None:
                ref.release = lane.pending.append

    def abandon(self, why: str) -> None:
        """As if nothing inside had been issued."""
        for undo in reversed(self.undo):
            undo()
        for ref in self.survivors():
            gone = Storage()
            if ref.storage is not None:
                ref.storage.members.discard(ref.id)
            gone.admit(ref)
            gone.update(dropped=(why, self.site))
        for _, future in self.askers:
            settle(future, UsageError(f"this call was never sent: {why}"))


def _hold_delete(entries: list[Entry], lane: Lane, site: Site, ref: int) -> None:
    entries.append(Entry(lane, ref, site))


def _task_or_thread() -> object:
    with contextlib.suppress(RuntimeError):
        if (task := asyncio.current_task()) is not None:
            return task
    if (trio := sys.modules.get("trio")) is not None:
        with contextlib.suppress(RuntimeError):
            return trio.lowlevel.current_task()
    return threading.current_thread()


def open_capture() -> Capture | None:
    """This task's open block. A child task inherits the scope, but not the block."""
    capture = scope.current().capture
    return capture if capture is not None and capture.owner is _task_or_thread() else None


@contextlib.contextmanager
def capturing(capture: Capture) -> Iterator[None]:
    try:
        with scope.changed(capture=capture):
            yield
    finally:
        capture.owner = None


def refuse_read(what: str) -> None:
    if (capture := open_capture()) is not None:
        raise UsageError(
            f"{what} needs a value from the workers, but nothing inside {capture.name} has been "
            "sent yet; return the tensor and read it afterwards"
        )
