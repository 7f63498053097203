"""Values that may yet turn out to have failed.

A stream launches a collective on its device and goes on, before it knows whether its peers' inputs
were good, or whether the kernel will be aborted. So the result is in *doubt*. A doubt passes to all
that is computed from the result, as a failure would, and a value waits for its doubts to be cleared
before it leaves the worker. A doubt that fails stays on those values, as their failure.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence, Sized

import torch

from amonarch.protocol.replies import Failure
from amonarch.worker.overwrites import GoodParts


class Doubt:
    __slots__ = ("__weakref__", "failure", "graph")

    def __init__(self) -> None:
        self.failure: Failure | None = None
        #: The `Context.graph` that launched its collective.
        self.graph: int | None = None


DoubtSet = frozenset[Doubt]
NO_DOUBTS: DoubtSet = frozenset()

# An attribute of a storage, or of a value that is no tensor, since a weak table costs an op five
# times as much. It pairs sets of doubts with the parts that they spare, if any.
_HELD = "amonarch_doubts"
_Held = tuple[tuple[DoubtSet, GoodParts | None], ...]


class Doubts:
    """`mark` must keep `marks` from being empty while a doubt that has failed lives."""

    def __init__(self, mark: Callable[[Doubt, Failure], object], marks: Sized) -> None:
        #: Read this before `marks`. A doubt that fails joins those first, and then leaves this.
        self.pending: set[Doubt] = set()
        self._mark, self._marks = mark, marks
        self._decided = threading.Condition()

    def new(self, count: int) -> list[Doubt]:
        made = [Doubt() for _ in range(count)]
        self.pending.update(made)
        return made

    def decide(self, doubts: Sequence[Doubt], failures: Iterable[Failure | None]) -> None:
        for doubt, failure in zip(doubts, failures, strict=False):
            if failure is not None:
                doubt.failure = failure
                self._mark(doubt, failure)
        with self._decided:
            self.pending.difference_update(doubts)
            self._decided.notify_all()

    def are_decided(self, doubts: Iterable[Doubt]) -> bool:
        return self.pending.isdisjoint(doubts)

    def settle(self, doubts: DoubtSet) -> Failure | None:
        """Waits for them, and gives the earliest that has failed."""
        if not self.are_decided(doubts):
            with self._decided:
                self._decided.wait_for(lambda: self.are_decided(doubts))
        return first_failure(doubts) if self._marks else None

    def about(self, values: Iterable[object]) -> DoubtSet:
        """Those that are pending or have failed."""
        if not (self.pending or self._marks):
            return NO_DOUBTS
        found = NO_DOUBTS
        for value in values:
            is_tensor = isinstance(value, torch.Tensor)
            carrier = value.untyped_storage() if is_tensor else value  # type: ignore[attr-defined]
            for doubts, good in getattr(carrier, _HELD, ()):
                if doubts is not found and (good is None or not good.include(value)):
                    found = found | doubts if found else doubts
        return self._uncleared(found)

    def cast(self, doubts: DoubtSet, values: Iterable[object]) -> None:
        """On values that were made or written from doubtful ones."""
        alone: _Held = ((doubts, None),)
        for value in values if doubts else ():
            carrier = value.untyped_storage() if isinstance(value, torch.Tensor) else value
            held: _Held = getattr(carrier, _HELD, ())
            setattr(carrier, _HELD, self._joined(held, doubts) if held else alone)

    def overwritten(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if held := getattr(storage, _HELD, ()):
            parts = ((old, good or GoodParts()) for old, good in held if self._uncleared(old))
            setattr(storage, _HELD, tuple(part for part in parts if not part[1].add(tensor)))

    def _joined(self, held: _Held, doubts: DoubtSet) -> _Held:
        partial: list[tuple[DoubtSet, GoodParts | None]] = []
        for old, good in held:
            if good is None and old is not doubts and not old <= doubts:
                doubts = self._uncleared(doubts | old)
            elif good is not None and self._uncleared(old):
                partial.append((old, good))
        return (*partial, (doubts, None))

    def _uncleared(self, doubts: DoubtSet) -> DoubtSet:
        if doubts <= self.pending:
            return doubts
        pending = doubts & self.pending
        return pending | {doubt for doubt in doubts if doubt.failure} if self._marks else pending


def first_failure(doubts: Iterable[Doubt]) -> Failure | None:
    return min((doubt.failure for doubt in doubts if doubt.failure), default=None)


def failure_by_doubt(value: object, carrier: object) -> Failure | None:
    held: _Held = getattr(carrier, _HELD, ())
    if not held:
        return None
    spared = (isinstance(value, torch.Tensor) and good and good.include(value) for _, good in held)
    parts = (doubts for (doubts, _), is_spared in zip(held, spared, strict=True) if not is_spared)
    return first_failure(doubt for doubts in parts for doubt in doubts)
