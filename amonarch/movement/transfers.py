"""`to_mesh` and `slice_mesh`: copies between meshes and streams."""

from __future__ import annotations

import functools
from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeVar, overload

from amonarch.errors import UsageError, WrongMesh
from amonarch.handles.handle import Handle, place_of, spread_of
from amonarch.handles.issue import check_access, common_place
from amonarch.handles.mesh import Mesh, layout_of, place_on, world_of
from amonarch.handles.place import Place
from amonarch.handles.selections import Selection, Tree, by_place, flatten, leaf_names, spans
from amonarch.handles.spread import Copies, Split, Spread, is_global, is_own
from amonarch.handles.streams import NamedStream
from amonarch.movement.collectives import reduce
from amonarch.movement.fetch import ready
from amonarch.movement.linear import LinearMap, Tensors, check_tensors, handle_in
from amonarch.movement.redistribution import plain_splits, settled
from amonarch.movement.resharding import as_summands, by_spread, reshard, spread_in
from amonarch.movement.sending import send
from amonarch.protocol.geometry import Layout, check_route

T = TypeVar("T")


class MeshSlice(Selection[Tree]):
    """Tensors on a part of their mesh: send them with `to_mesh`, fetch them, or await them."""

    def to_mesh(self, mesh: Mesh, stream: NamedStream | None = None) -> Tree:
        """Sends the slice's values to `mesh`. See `amonarch.to_mesh`."""
        return to_mesh(self, mesh, stream)

    def slice_mesh(
        self, shard: Mapping[str, int | slice] | None = None, /, **coords: int | slice
    ) -> MeshSlice[Tree]:
        """Narrows the slice further."""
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
        for handle, name in zip(handles, names, strict=True):
            _check_splits(handle, name, layout, layout_of(mesh))
        check_route(layout, layout_of(mesh))
    for (place, layout), positions in groups.items():
        target = place_on(mesh, place.stream_name if stream is None else stream.name)
        moved = by_spread([leaves[at] for at in positions], functools.partial(_go, layout, target))
        for position, handle in zip(positions, moved, strict=True):
            leaves[position] = handle
    return rebuild(leaves)


def _check_splits(handle: Handle, name: str, source: Layout, target: Layout) -> None:
    """Every part must arrive, and in its place."""
    layout, spread = place_of(handle).layout, spread_of(handle)
    if not is_global(spread):
        return
    for dim, relation in zip(layout.names, spread, strict=True):
        if isinstance(relation, Split) and not spans(layout, source, dim):
            raise UsageError(
                f"{name} is a global tensor that is split along {dim!r}, so this slice of its mesh "
                "has only some of it. Move the whole with shard(tensor, mesh), or take the parts "
                "with local() before you slice"
            )
        if isinstance(relation, Split) and not (
            dim in target.names and target.size([dim]) == layout.size([dim])
        ):
            raise UsageError(
                f"{name} is a global tensor that is split along {dim}={layout.size([dim])}, and "
                f"the target mesh ({target}) has no such dimension; say how it is to lie there, "
                "with shard(tensor, mesh, ...)"
            )
        if is_own(relation):
            raise UsageError(
                f"{name} is a global tensor, but each rank's own along {dim!r}. Say how those "
                "values relate with assemble(), or move the parts that local() gives"
            )


def _go(source: Layout, place: Place, tensors: Tensors) -> Tensors:
    if not is_global(spread_in(tensors[0])):
        return move(tensors, source, place, place.layout)
    origin = place_of(handle_in(tensors[0]))

    def aim(spread: Spread) -> Spread:
        by_name = dict(zip(origin.layout.names, settled(spread), strict=True))
        return plain_splits(tuple(by_name.get(name, Copies.EQUAL) for name in place.layout.names))

    moved = reshard(tensors, aim, place)
    return [tensor.clone() for tensor in moved] if place is origin else moved


def move(tensors: Tensors, source: Layout, place: Place, target: Layout) -> Sequence[Any]:
    """From ranks `source` to ranks `target` of `place`, whose other ranks get zeros."""
    origin = place_of(handle_in(tensors[0]))

    def issue(handles: Sequence[Handle]) -> Tensors:
        spreads = [_arriving(spread_of(h), origin.layout, source, place, target) for h in handles]
        return send(handles, source, place, target, spreads)

    return LinearMap(issue, functools.partial(_send_back, source, origin, target), place)(tensors)


def _arriving(
    spread: Spread, origin: Layout, source: Layout, place: Place, target: Layout
) -> Spread:
    by_name = dict(zip(origin.names, spread, strict=True))
    filled = dict(zip(target.names, target.sizes, strict=True))
    return tuple(
        Copies.DIFFER
        if filled.get(name) != size
        else by_name[name]
        if name in source.names
        else Copies.EQUAL
        for name, size in zip(place.layout.names, place.layout.sizes, strict=True)
    )


def _send_back(source: Layout, origin: Place, target: Layout, grads: Tensors) -> Tensors:
    broadcast = [name for name in target.names if name not in source.names]
    if not (source == target == origin.layout):  # only its own mesh can hold it as it is
        grads = as_summands(grads, broadcast)
    if target.size(broadcast) > 1:
        grads = reduce(grads, broadcast)
    return move(grads, target.slice(dict.fromkeys(broadcast, 0)), origin, source)
