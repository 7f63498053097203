"""Gradients on their way to their parameters' spreads, many to a collective.

A gradient's tensor is made at once and filled later. Until then its storage is `pending`, so
whatever reads it first has the sums finished, and nobody can see one that is not.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from amonarch.controller.sites import caller
from amonarch.handles import scope
from amonarch.handles.aliases import respread
from amonarch.handles.handle import Handle, meta_of, place_of, ref_of, spread_of
from amonarch.handles.place import Place
from amonarch.handles.refs import Storage
from amonarch.movement.errands import Errand
from amonarch.movement.parts import run
from amonarch.movement.redistribution import redistribute

aten = torch.ops.aten

#: A bucket holds a quarter of what went before it, within these bounds. So a small model needs one
#: collective, a large one has few, and the last bucket, which overlaps nothing, is a small share.
SMALLEST_BYTES, LARGEST_BYTES = 4 << 20, 25 << 20
#: How many may be on the second stream. Then backward waits for the oldest, which bounds memory.
IN_FLIGHT = 2


@dataclass
class _Bucket:
    """Each source is written to its target, which is then added to its total, if it has one."""

    place: Place
    sources: list[Handle] = field(default_factory=list)
    targets: list[Handle] = field(default_factory=list)
    totals: list[Handle | None] = field(default_factory=list)
    nbytes: int = 0
    errand: Errand | None = None


class Buckets:
    """Those of one backward pass, and of the passes that it starts in its turn."""

    def __init__(self) -> None:
        self._filling: dict[Place, _Bucket] = {}
        self._sent: deque[_Bucket] = deque()
        self._sent_bytes = 0
        self._waiting: set[Storage] = set()
        #: The ids of the refs that are yet to be written.
        self._unwritten: set[int] = set()
        self._busy = False
        #: With a limit, no bucket waits to grow past it, and only one may pass it in flight.
        self.limit: float = math.inf

    def add(self, source: Handle, like: Handle, total: Handle | None = None) -> Handle:
        """A tensor laid out as `like` is, which will have the value of `source`.

        That is also added to `total`, which has the same spread.
        """
        if total is not None and ref_of(total).id in self._unwritten:
            self.finish()
        place = place_of(like)
        target = run(aten.empty_like.default, like, dtype=source.dtype)
        respread(target, spread_of(like))
        for handle in (source, target) if total is None else (source, target, total):
            storage = ref_of(handle).shared_storage()
            if storage not in self._waiting:
                if storage.pending is not None:  # a pipe's message
                    storage.pending()
                self._waiting.add(storage)
                storage.update(pending=self.finish)
        self._unwritten.add(ref_of(target if total is None else total).id)
        bucket = self._filling.get(place) or self._filling.setdefault(place, _Bucket(place))
        bucket.sources.append(source)
        bucket.targets.append(target)
        bucket.totals.append(total)
        bucket.nbytes += meta_of(source).nbytes
        usual = min(max(SMALLEST_BYTES, self._sent_bytes // 4), LARGEST_BYTES)
        if bucket.nbytes >= min(usual, self.limit):
            with self._working():
                self._send(bucket)
        return target

    def finish(self) -> None:
        """Issues all that is left. Nothing could overlap the last buckets, so no second stream."""
        if self._busy or not self._waiting:
            return
        with self._working():
            self._release()
            for bucket in [*self._filling.values()]:
                _forget_dropped(bucket)
                with scope.changed(stream=bucket.place.stream_name):
                    redistribute(bucket.sources, [*map(spread_of, bucket.targets)], bucket.targets)
                self._sent.append(self._filling.pop(bucket.place))
            while self._sent:
                self._land()

    def _send(self, bucket: _Bucket) -> None:
        _forget_dropped(bucket)
        stream = f"{bucket.place.stream_name}.gradients"
        if bucket.sources:
            bucket.errand = Errand(bucket.sources, bucket.targets, stream)
        bucket.sources = []
        self._sent.append(self._filling.pop(bucket.place))
        self._sent_bytes += bucket.nbytes
        while len(self._sent) > (IN_FLIGHT if self._are_light() else 1):
            self._land()

    def _are_light(self) -> bool:
        return sum(bucket.nbytes for bucket in self._sent) <= self.limit

    def _land(self) -> None:
        bucket = self._sent[0]
        if bucket.errand is not None:
            bucket.errand.join()
        pairs = zip(bucket.totals, bucket.targets, strict=True)
        added = [(total, new) for total, new in pairs if total is not None and _is_live(total)]
        if added:
            with scope.changed(stream=bucket.place.stream_name):
                run(aten._foreach_add_.List, *map(list, zip(*added, strict=True)))
        self._sent.popleft()

    def _release(self) -> None:
        for storage in self._waiting:
            storage.update(pending=None)
        self._waiting.clear()
        self._unwritten.clear()

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """If this is cut short, as by Ctrl-C, unfinished gradients must not be used."""
        self._busy = True
        try:
            with torch.no_grad():
                yield
        except BaseException:
            self._release()
            why = "backward stopped before this gradient was summed; call zero_grad(). It ran at:"
            for bucket in (*self._filling.values(), *self._sent):
                for handle in (*bucket.targets, *bucket.totals):
                    if handle is not None:
                        ref_of(handle).shared_storage().update(dropped=(why, caller()))
            self._filling.clear()
            self._sent.clear()
            raise
        finally:
            self._busy = False


def _is_live(handle: Handle) -> bool:
    return not ref_of(handle).shared_storage().dropped


def _forget_dropped(bucket: _Bucket) -> None:
    """A hook may have dropped a `.grad`."""
    live = [*map(_is_live, bucket.targets)]
    bucket.sources = [*itertools.compress(bucket.sources, live)]
    bucket.targets = [*itertools.compress(bucket.targets, live)]
    bucket.totals = [*itertools.compress(bucket.totals, live)]
