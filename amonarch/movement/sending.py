"""The pair of commands that copies parts from some ranks to others."""

from __future__ import annotations

from collections.abc import Sequence

from amonarch.handles.capture import Step
from amonarch.handles.handle import Handle, meta_of, place_of, ref_of, wrap
from amonarch.handles.issue import submit
from amonarch.handles.place import Place, laid_out_like
from amonarch.handles.spread import Spread
from amonarch.movement.parts import shape_of
from amonarch.movement.traffic import note_traffic
from amonarch.protocol.commands import Receive, Route, Send
from amonarch.protocol.geometry import Layout


def send(
    handles: Sequence[Handle],
    source: Layout,
    place: Place,
    target: Layout,
    spreads: Sequence[Spread],
) -> list[Handle]:
    """From ranks `source` to ranks `target` of `place`, whose other ranks get zeros."""
    origin = place_of(handles[0])
    route = Route(source, origin.stream_name, target, place.stream_name)
    metas, reads = tuple(meta_of(handle).dense() for handle in handles), [*map(ref_of, handles)]
    results = [
        place.new_ref(meta, spread, laid_out_like(meta, shape_of(handle)))
        for handle, meta, spread in zip(handles, metas, spreads, strict=True)
    ]
    out = Send(tuple(ref.id for ref in reads), metas, route)
    receive = Receive(tuple(ref.id for ref in results), metas, route)
    steps = [Step(origin.lane_on(source), out, reads), Step(place.lane, receive, results=results)]
    submit(place.controller, steps)
    note_traffic(place.controller, out)
    return [wrap(ref) for ref in results]
