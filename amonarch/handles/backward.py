"""Where an op of backward belongs: at which line, and, if it has no operands, at which place.

It also tells a node that stands for a whole graph which of its results' gradients are wanted.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from amonarch.controller.sites import Site, caller
from amonarch.handles import scope
from amonarch.handles.handle import Handle, place_of
from amonarch.handles.mesh import place_on
from amonarch.handles.place import Place
from amonarch.torch_compat.autograd import ENGINE_CODE, running_autograd_node

#: A node of autograd's graph, and the position of one of its forward's results.
Edge = tuple[Any, int]

_KEY = "amonarch.place"


#: The frame that runs autograd's engine, and the user's line above it.
_engine_site: list[tuple[FrameType | None, Any]] = [(None, None)]


def caller_in_backward(skip: int) -> Site:
    """As `caller`, which would climb the same dozen frames for each op."""
    frame, (known, site) = sys._getframe(skip), _engine_site[0]
    if frame is not known:
        site = caller(skip + 1)
        if frame.f_code is ENGINE_CODE:
            _engine_site[0] = frame, site
    return site  # type: ignore[no-any-return]


def forget_engine() -> None:
    """Its frame holds the graph's roots."""
    _engine_site[0] = None, None


def edges_below(edges: Iterable[Edge]) -> Iterator[Edge]:
    """These, and all that their gradients flow into."""
    pending, visited = [*edges], set()
    while pending:
        yield (edge := pending.pop())
        if (node := edge[0]) is not None and node not in visited:
            visited.add(node)
            pending += node.next_functions


def note_watcher(handle: Handle) -> None:
    """A hook, or `retain_grad`, will look at its gradient. A node that cares has `watched`."""
    getattr(handle.grad_fn, "watched", set[int]()).add(handle.output_nr)


def check_wanted(roots: Iterable[Handle], wanted: Iterable[Handle]) -> None:
    """A node with `check_whole` refuses to give a part of a gradient for all of it."""
    starts = [(root.grad_fn, root.output_nr) for root in roots]
    for handle in wanted:
        if (check := getattr(node := handle.grad_fn, "check_whole", None)) is not None:
            check(handle.output_nr, {at for below, at in edges_below(starts) if below is node})


def mark_crossing(node: Any, place: Place) -> None:
    """Notes that an autograd node's results are at another place than its inputs."""
    node.metadata[_KEY] = place


def place_in_backward() -> Place | None:
    place, active = _place_of_running_node(), scope.current()
    if place is None:
        return None
    mesh = (scope.active_mesh() if active.backward_chose_mesh else None) or place.mesh
    return place_on(mesh, active.stream if active.backward_chose_stream else place.stream_name)


def _place_of_running_node() -> Place | None:
    """The running node's place: that of the nearest leaf or crossing below it."""
    node = running_autograd_node()
    visited: list[Any] = []
    unvisited = [] if node is None else [node]
    while unvisited:
        node = unvisited.pop()
        leaf = getattr(node, "variable", None)
        place: Place | None = (
            place_of(leaf) if isinstance(leaf, Handle) else node.metadata.get(_KEY)
        )
        if place is not None:
            for above in visited:
                above.metadata[_KEY] = place
            return place
        visited.append(node)
        unvisited += [below for below, _ in reversed(node.next_functions) if below is not None]
    return None
