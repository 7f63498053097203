"""Redistribution on a second stream, while the tensors' own goes on with other work."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from amonarch.handles import scope
from amonarch.handles.capture import Step
from amonarch.handles.handle import (
    Handle,
    offset_of,
    ref_of,
    shown_offset_of,
    spread_of,
    wrap,
)
from amonarch.handles.issue import submit
from amonarch.handles.mesh import place_on
from amonarch.handles.refs import Ref
from amonarch.movement.redistribution import redistribute
from amonarch.protocol.commands import Attach, FirstUse, Lend, Reclaim, Used


class Errand:
    """Has `stream` write each source into its target, in that one's spread. They share a place.

    It is one loan of them all, with none of a borrow's checks. Until `join`, the caller must keep
    their own stream from touching the targets and from writing the sources.
    """

    def __init__(self, sources: Sequence[Handle], targets: Sequence[Handle], stream: str) -> None:
        handles = [*sources, *targets]
        with self.lending([*map(ref_of, sources)], [*map(ref_of, targets)], stream) as lent:
            there = [*map(wrap, lent, map(offset_of, handles), map(shown_offset_of, handles))]
            redistribute(there[: len(sources)], [*map(spread_of, targets)], there[len(sources) :])

    @contextlib.contextmanager
    def lending(
        self, sources: Sequence[Ref], targets: Sequence[Ref], stream: str
    ) -> Iterator[list[Ref]]:
        """The block runs on `stream`, and gets its refs to the sources and then the targets."""
        self._place = place = sources[0].signature.place
        side, controller = place_on(place.mesh, stream), place.controller
        self._offer = offer = Ref(controller.new_id(), place.release, None)
        end, owned = Ref(controller.new_id(), side.release, None), [*sources, *targets]
        lent = [side.ref_for(ref.signature.on(side)) for ref in owned]
        lend = Lend(tuple([ref.id for ref in owned]), (offer.id,))
        use = FirstUse((end.id,), tuple([ref.id for ref in lent]))
        steps = [
            Step(place.lane, lend, owned, owned[len(sources) :], [offer]),
            Step(side.lane, Attach((end.id,), offer.id), results=[end]),
            Step(side.lane, use, [end], results=lent),
        ]
        submit(controller, steps)
        with scope.changed(stream=stream):
            yield lent
        submit(controller, [Step(side.lane, Used((end.id,)), [end])])

    def join(self) -> None:
        """The tensors' own stream waits until the targets are written."""
        place, offer = self._place, self._offer
        submit(place.controller, [Step(place.lane, Reclaim((offer.id,), 1), [offer])])
