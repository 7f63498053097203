"""Commands held back by an open `coalescing()` block or a recording."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from amonarch.controller.backend import Backend
from amonarch.controller.future import Future, before_waiting, settle
from amonarch.controller.outbox import Entry, Lane
from amonarch.controller.sites import Site, caller
from amonarch.errors import UsageError
from amonarch.handles import scope
from amonarch.handles.handle import Handle, rebind, shown_offset_of, wrap
from amonarch.handles.loans import Undo
from amonarch.handles.place import Signature
from amonarch.handles.refs import Loan, OpenBlock, Ref, Storage
from amonarch.protocol.commands import AnyCommand, Fetch


class Step(NamedTuple):
    """A command, and the refs that it names. `reads` includes `writes`."""

    lane: Lane
    command: AnyCommand
    reads: Sequence[Ref] = ()
    writes: Sequence[Ref] = ()
    results: Sequence[Ref] = ()
    nbytes: int = 0


class Savepoint(NamedTuple):
    entries: int = 0
    undo: int = 0
    made: int = 0
    askers: int = 0


class Capture:
    """`kept` holds the refs from outside that its commands name. Those `made` inside may die."""

    recording = False
    name = "a coalescing() block"

    def __init__(self) -> None:
        self.site: Site = caller()
        self.owner: object = _task_or_thread()
        self.controller: Backend | None = None
        self.entries: list[Entry] = []
        self.askers: list[tuple[Entry, Future[Any]]] = []
        self.kept: dict[int, Ref] = {}
        self.written: dict[Storage | None, None] = {}
        self.made: dict[int, tuple[weakref.ref[Ref], Lane]] = {}
        self.loans: list[Loan] = []
        self.undo: list[Undo] = []
        self._claims: list[tuple[Storage, OpenBlock | None]] = []
        self._read: list[Storage] = []

    def admit(self, controller: Backend) -> None:
        if self.controller not in (None, controller):
            raise UsageError(
                f"{self.name} cannot span two controllers, and this mesh belongs to another "
                "local_mesh() than the block's earlier work; give each a block of its own"
            )
        self.controller = controller

    def drawing_from(self, generator: torch.Generator) -> None:
        """Called before each seed is drawn."""

    def rebinding(self, handle: Handle) -> None:
        """Called before a handle is pointed at another ref."""
        before = wrap(handle._ref, handle._offset, shown_offset_of(handle))
        self.undo.append(functools.partial(rebind, handle, before))

    def relating(self, ref: Ref) -> None:
        """Called when a write to a ref may change how the ranks' values of its aliases relate."""

    def respreading(self, ref: Ref) -> None:
        """Called before a write changes how the ranks' values of a ref relate."""

    def dropping(self, storage: Storage) -> None:
        """Called before a storage is dropped."""
        self.claim(storage)  # or another task could end its borrow, which the undo would revive
        self.undo.append(functools.partial(storage.update, dropped=None))

    def saw(self, handles: Sequence[object]) -> None:
        """Called with the handles of each command."""

    def number_in(self, handle: Handle) -> float | None:
        """What `item()` gives, if the block has a way to know."""

    def read_hint(self) -> str:
        """Another repair for a refused read."""
        return ""

    def add(self, steps: Iterable[Step], site: Site, future: Future[Any] | None) -> None:
        for step in steps:
            for ref in step.reads:
                if ref.id not in self.made and ref.id not in self.kept:
                    self.kept[ref.id] = ref
                    if isinstance(ref.signature, Signature):
                        self._note_reading(ref.shared_storage())
            for ref in step.writes:
                self.written[ref.shared_storage()] = None
                self.claim(ref.shared_storage())
            for ref in step.results:
                if ref.id not in self.made:
                    self._adopt(ref, step.lane)
            self.entries.append(entry := Entry(step.lane, step.command, site, step.nbytes))
            if future is not None and type(step.command) is Fetch:
                self.askers.append((entry, future))
                before_waiting(future, functools.partial(_refuse_waiting, weakref.ref(self)))

    def _adopt(self, ref: Ref, lane: Lane) -> None:
        """Its delete must follow the held-back commands, so it is held back too."""
        if ref.signature is not None:
            lane = ref.signature.place.lane
        self.made[ref.id] = (weakref.ref(ref), lane)
        ref.release = functools.partial(_hold_delete, self.entries, lane, self.site)
        storage = ref.shared_storage()
        if storage.capture is not self and storage.members.keys() <= self.made.keys():
            self.claim(storage)
        elif storage.capture is not self:
            self._note_reading(storage)  # a view of a tensor from outside

    def claim(self, storage: Storage) -> None:
        """Other tasks may not use the storage until this block ends."""
        if storage.capture is not self:
            self._claims.append((storage, storage.capture))
            storage.update(capture=self)

    def _note_reading(self, storage: Storage) -> None:
        if self not in storage.readers:
            self._read.append(storage)
            storage.update(readers=(*storage.readers, self))

    def is_anothers(self) -> bool:
        return self.owner is not None and self.owner is not _task_or_thread()

    def survivors(self) -> list[Ref]:
        return [ref for watcher, _ in self.made.values() if (ref := watcher()) is not None]

    def release_claims(self) -> None:
        for storage, earlier in self._claims:
            storage.update(capture=earlier)
        for storage in self._read:
            storage.update(readers=tuple(other for other in storage.readers if other is not self))
        for watcher, lane in self.made.values():
            if (ref := watcher()) is not None:
                ref.release = lane.pending.append

    def mark(self) -> Savepoint:
        return Savepoint(len(self.entries), len(self.undo), len(self.made), len(self.askers))

    def roll_back(self, mark: Savepoint, why: str, refusal: str) -> None:
        """As if nothing had been issued since `mark`. `why` explains the tensors made since."""
        while len(self.undo) > mark.undo:
            self.undo.pop()()
        for watcher, _ in list(self.made.values())[mark.made :]:
            if (ref := watcher()) is not None:
                self.discard(ref, why)
        while len(self.askers) > mark.askers:
            settle(self.askers.pop()[1], UsageError(refusal))
        # Deletes of handles that died meanwhile still stand.
        since = self.entries[mark.entries :]
        kept = [entry for entry in since if entry.site is self.site and type(entry.command) is int]
        self.entries[mark.entries : mark.entries + len(since)] = kept

    def abandon(self, why: str, refusal: str) -> None:
        self.roll_back(Savepoint(), why, refusal)
        self.release_claims()
        self.forget()

    def discard(self, ref: Ref, why: str) -> None:
        if ref.storage is not None:
            ref.storage.members.pop(ref.id, None)
        Storage().admit(ref)
        ref.shared_storage().update(dropped=(why, self.site))

    def forget(self) -> None:
        """Lets go of all it holds. A child task's scope may keep this object for long."""
        for held in vars(self).values():
            if isinstance(held, list | dict):
                held.clear()


def _refuse_waiting(capture: weakref.ref[Capture]) -> None:
    if capture() is not None and capture() is open_capture():
        refuse_read("waiting for a call")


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


class _ShortcutWitness(threading.local):
    #: While a shortcut is being learned, a list that gets each op, and `None` for anything that
    #: another call might not repeat.
    seen: list[Any] | None = None


witness = _ShortcutWitness()


def unrepeatable() -> None:
    if witness.seen is not None:
        witness.seen.append(None)


def refuse_read(what: str) -> None:
    """Called before any value is read."""
    unrepeatable()
    if (capture := open_capture()) is not None:
        raise UsageError(
            f"{what} needs a value from the workers, but nothing inside {capture.name} has been "
            f"sent yet; read it after that has ended{capture.read_hint()}"
        )
