"""`to_mesh` and `slice_mesh`: copies between meshes and streams."""

from __future__ import annotations

import functools
from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeVar, overload

from amonarch.errors import WrongMesh
from amonarch.handles.capture import Step
from amonarch.handles.handle import Handle, meta_of, place_of, ref_of, wrap
from amonarch.handles.issue import check_access, common_place, submit
from amonarch.handles.mesh import Mesh, layout_of, place_on, world_of
from amonarch.handles.place import Place
from amonarch.handles.selections import Selection, Tree, by_place, flatten, leaf_names
from amonarch.handles.streams import NamedStream
from amonarch.movement.collectives import check_tensors, reduce
from amonarch.movement.fetch import ready
from amonarch.movement.linear import LinearMap, Tensors, handle_in
from amonarch.protocol.commands import Receive, Route, Send
from amonarch.protocol.geometry import Layout, check_route

T = TypeVar("T")


class MeshSlice(Selection[Tree]):
    """Tensors on a part of their mesh: send them with `to_mesh`, fetch them, or await them."""

    def to_mesh(self, mesh: Mesh, stream: NamedStream | None = None) -> Tree:
        return to_mesh(self, mesh, stream)

    def slice_mesh(
        self, shard: Mapping[str, int | slice] | None = None, /, **coords: int | slice
    ) -> MeshSlice[Tree]:
        return slice_mesh(self, shard, **coords)

    def __await__(self) -> Generator[object, None, MeshSlice[Tree]]:
        return ready(self).__await__()


@overload
def slice_mesh(
    tree: Selection[T], shard: Mapping[str, int | slice] | None = None, /, **coords: int | slice
) -> MeshSlice[T]: ...
@overload
def slice_mesh(
    tree: T, shard: Mapping[str, int | slice] | None = None, /, **coords: int | slice
) -> MeshSlice[T]: ...
def slice_mesh(
    tree: object, shard: Mapping[str, int | slice] | None = None, /, **coords: int | slice
) -> MeshSlice:
    """Narrows a tree's tensors to a slice of their mesh. Nothing moves until `to_mesh`."""
    selection = MeshSlice(tree, {**(shard or {}), **coords})
    flatten(selection, wrapped=True)  # checks the coordinates
    return selection


@overload
def to_mesh(tree: Selection[T], mesh: Mesh, stream: NamedStream | None = None) -> T: ...
@overload
def to_mesh(tree: T, mesh: Mesh, stream: NamedStream | None = None) -> T: ...
def to_mesh(tree: object, mesh: Mesh, stream: NamedStream | None = None) -> object:
    """Copies a tree's tensors to `mesh`, matching dimensions by name.

    They are broadcast along the dimensions that only `mesh` has, and arrive on `stream`, or else
    on the one that they leave from.
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(f"to_mesh() needs a mesh, not {mesh!r}")
    if stream is not None and not isinstance(stream, NamedStream):
        raise TypeError(f"to_mesh() takes a Stream, not {stream!r}; write Stream({stream!r})")
    leaves, layouts, rebuild = flatten(tree, wrapped=True)
    check_tensors(leaves, "to_mesh()")
    groups = by_place([handle_in(leaf) for leaf in leaves], layouts)
    for (place, layout), positions in groups.items():
        handles = [handle_in(leaves[at]) for at in positions]
        names = leaf_names(positions, len(leaves))
        common_place(handles, names)
        check_access(handles, names)
        if place.world is not world_of(mesh):
            raise WrongMesh(
                f"{names[0]} belongs to other workers than the target; move it through the "
                "controller, with fetch_shard() and distribute()"
            )
        check_route(layout, layout_of(mesh))
    for (place, layout), positions in groups.items():
        target = place_on(mesh, place.stream_name if stream is None else stream.name)
        moved = move([leaves[at] for at in positions], layout, target, target.layout)
        for position, handle in zip(positions, moved, strict=True):
            leaves[position] = handle
    return rebuild(leaves)


def move(tensors: Tensors, source: Layout, place: Place, target: Layout) -> Sequence[Any]:
    """From ranks `source` to ranks `target` of `place`, whose other ranks get zeros."""
    send_back = functools.partial(_send_back, source, place_of(handle_in(tensors[0])), target)
    return LinearMap(functools.partial(_send, source, place, target), send_back, place)(tensors)


def _send(source: Layout, place: Place, target: Layout, handles: Sequence[Handle]) -> Tensors:
    origin = place_of(handles[0])
    route = Route(source, origin.stream_name, target, place.stream_name)
    metas = tuple(meta_of(handle).dense() for handle in handles)
    reads, results = [ref_of(handle) for handle in handles], [place.new_ref(meta) for meta in metas]
    send = Send(tuple(ref.id for ref in reads), metas, route)
    receive = Receive(tuple(ref.id for ref in results), metas, route)
    steps = [Step(origin.lane_on(source), send, reads), Step(place.lane, receive, results=results)]
    submit(place.controller, steps)
    return [wrap(ref) for ref in results]


def _send_back(source: Layout, origin: Place, target: Layout, grads: Tensors) -> Tensors:
    broadcast = [name for name in target.names if name not in source.names]
    if target.size(broadcast) > 1:
        grads = reduce(grads, broadcast)
    return move(grads, target.slice(dict.fromkeys(broadcast, 0)), origin, source)
