"""Some backward formulas make tensors from nothing. These belong where the forward ran."""

from __future__ import annotations

from typing import Any

from amonarch.protocol.torch_private import running_autograd_node
from amonarch.tensors.place import Handle, Place, place_of

_KEY = "amonarch.place"


def mark_crossing(node: Any, place: Place) -> None:
    """Notes that an autograd node's results are at another place than its inputs."""
    node.metadata[_KEY] = place


def place_in_backward() -> Place | None:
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
