"""Some backward formulas make tensors from nothing. These belong where the forward ran."""

from __future__ import annotations

from typing import Any

from amonarch.handles import scope
from amonarch.handles.handle import Handle, place_of
from amonarch.handles.mesh import place_on
from amonarch.handles.place import Place
from amonarch.torch_compat.private import running_autograd_node

_KEY = "amonarch.place"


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
