"""Which values have failed. A mark belongs to a storage, so it covers every alias."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable
from typing import TypeVar, overload

import torch

from amonarch.protocol.metadata import Meta
from amonarch.protocol.replies import Failure
from amonarch.shipping.opaque import OpaqueRef
from amonarch.worker.doubts import Doubts, failure_by_doubt
from amonarch.worker.functions.holdings import tensors_held_by
from amonarch.worker.overwrites import GoodParts

T = TypeVar("T")


class Missing:
    """Stands for a failed value that is not a tensor."""


class _FailureMark:
    """A failure, and the parts of the storage that have been overwritten since.

    With a `base`, the storage only stands for a view of that one, which a function failed to make.
    """

    def __init__(self, failure: Failure, watcher: weakref.ref[object]) -> None:
        self.failure = failure
        self.watcher = watcher
        self.base: weakref.ref[object] | None = None
        self.good = GoodParts()


class Poison:
    """`marks` is empty almost always, and then ops skip every check."""

    def __init__(self) -> None:
        self.marks: dict[int, _FailureMark] = {}
        self.doubts = Doubts(self.mark, self.marks)
        #: The storages that users' functions were given, and may have kept.
        self._exposed: weakref.WeakValueDictionary[int, torch.UntypedStorage]
        self._exposed = weakref.WeakValueDictionary()
        #: Those that had more users after a function than before it.
        self.retained = weakref.WeakSet[torch.UntypedStorage]()

    def expose(self, tensor: torch.Tensor) -> None:
        """Notes that a user's function gets `tensor`, which an `OpaqueRef` may then keep."""
        storage = tensor.untyped_storage()
        if id(storage) not in self._exposed:
            self._exposed[id(storage)] = storage

    def kept_by(self, value: object) -> list[torch.Tensor]:
        """The tensors in an `OpaqueRef` whose memory is also a handle's."""
        held = tensors_held_by(value) if isinstance(value, OpaqueRef) and self._exposed else ()
        return [tensor for tensor in held if id(carrier_of(tensor)) in self._exposed]

    def failure_of(self, value: object) -> Failure | None:
        if not self.marks:
            return None
        mark = self.marks.get(id(carrier := carrier_of(value)))
        if mark is None:
            suspect = isinstance(value, OpaqueRef) and any(
                key in self._exposed for key in list(self.marks)
            )
            failure = self.first(self.kept_by(value)) if suspect else None
        else:
            is_spared = isinstance(value, torch.Tensor) and mark.good.include(value)
            failure = None if is_spared else mark.failure
        late = failure_by_doubt(value, carrier)
        return min(failure, late) if failure and late else failure or late

    def first(self, values: Iterable[object]) -> Failure | None:
        """The earliest cause among `values`."""
        if not self.marks:
            return None
        return min(filter(None, map(self.failure_of, values)), default=None)

    def mark(self, value: T, failure: Failure) -> T:
        """Notes that a write to `value`, or the making of it, has failed."""
        carrier: object = carrier_of(value)
        key, marks = id(carrier), self.marks
        if (mark := marks.get(key)) is not None and mark.base is not None:
            mark.failure = min(failure, mark.failure)
            if (base := mark.base()) is not None:
                self.mark(base, mark.failure)
            return value
        earlier = self.failure_of(value)
        watcher: weakref.ref[object] = weakref.ref(carrier, lambda _: marks.pop(key, None))
        marks[key] = _FailureMark(min(failure, earlier or failure), watcher)
        return value

    def failed_view(self, meta: Meta, base: torch.Tensor, failure: Failure) -> torch.Tensor:
        """A filler for a view of `base`, which stays good until a write misses it."""
        filler, storage = self.filler(meta, failure), carrier_of(base)
        outer = self.marks.get(id(storage))
        self.marks[id(carrier_of(filler))].base = (outer and outer.base) or weakref.ref(storage)
        return filler

    def is_failed_view(self, value: object) -> bool:
        mark = self.marks.get(id(carrier_of(value)))
        return mark is not None and mark.base is not None

    def heal(self, tensor: torch.Tensor) -> None:
        """Notes that every element of `tensor` was overwritten with good values."""
        self.doubts.overwritten(tensor)
        storage = tensor.untyped_storage()
        mark = self.marks.get(id(storage))
        if mark is not None and mark.base is not None:
            self.mark(tensor, mark.failure)
        elif mark is not None and not tensor.is_meta and mark.good.add(tensor):
            del self.marks[id(storage)]

    @overload
    def filler(self, meta: Meta, failure: Failure) -> torch.Tensor: ...
    @overload
    def filler(self, meta: None, failure: Failure) -> Missing: ...
    def filler(self, meta: Meta | None, failure: Failure) -> torch.Tensor | Missing:
        """A failed result. A tensor gets real memory, so that it can be overwritten later."""
        if meta is None:
            return self.mark(Missing(), failure)
        with contextlib.suppress(Exception):
            return self.mark(meta.empty(), failure)
        return self.mark(meta.empty("meta"), failure)


def carrier_of(value: T | torch.Tensor) -> T | torch.UntypedStorage:
    # Torch keeps one Python object for a storage as long as the storage lives.
    return value.untyped_storage() if isinstance(value, torch.Tensor) else value
