"""`shard`, `local` and `assemble`: the ways into global tensors, and out to each rank's own."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

import torch
from torch import nn

from amonarch.dispatch.special_ops import point_at
from amonarch.errors import UsageError, WrongMesh
from amonarch.handles import scope
from amonarch.handles.aliases import respread
from amonarch.handles.handle import Handle, mark_replica, place_of, ref_of, spread_of
from amonarch.handles.issue import check_access, common_place
from amonarch.handles.mesh import Mesh, layout_of, place_on
from amonarch.handles.selections import Selection, leaf_names
from amonarch.handles.spread import (
    Copies,
    Partial,
    Relation,
    Split,
    Spread,
    is_folded,
    is_global,
    is_own,
)
from amonarch.movement.linear import Tensors, check_tensors, handle_in
from amonarch.movement.parts import is_padded, run, shape_of, spread_text
from amonarch.movement.resharding import as_parts, as_whole, by_key, reshard, resolved, spread_in
from amonarch.movement.upload import NOT_COPIED, Mover, entries_of, upload_tree
from amonarch.sharding.gradients import follow_backward, gradient_spread
from amonarch.shipping import trees
from amonarch.torch_compat.dispatcher import NoFunctionHooks

T = TypeVar("T")
aten = torch.ops.aten

_RELATIONS: dict[str, Relation] = {"partial": Partial(), "equal": Copies.EQUAL}


def shard(
    tree: T, mesh: Mesh, split: Mapping[str, int | None] | None = None, **dims: int | None
) -> T:
    """A copy of `tree` with global tensors on `mesh` in place of its tensors. `dp=0` splits tensor
    dimension 0 along the mesh's `dp`, whatever its size.

    Each rank is sent only its part. Along the other mesh dimensions, every rank has the same.
    Tensors with no dimensions, and leaves that are not tensors, stay whole. Modules are changed in
    place.

    A remote tensor is split anew, on its own mesh or another, and gradients flow back to it. As
    with `Tensor.to`, the result shares its memory if nothing has to move.
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(f"shard() needs a mesh as its second argument, not {mesh!r}")
    given = _named("shard()", split, dims)
    for name in given:
        layout_of(mesh).axis(name)
    splits = {
        name: Split(_tensor_dim(name, given[name], f"such as {name}=0"))
        for name in mesh.names
        if given.get(name) is not None
    }
    _refuse_selection(tree, "shard()")
    follow_backward()
    return upload_tree(tree, _Sharder(place_on(mesh, scope.current().stream), splits))


class _Sharder(Mover):
    name = "shard()"

    def check_remote(self, tensor: torch.Tensor) -> None:
        handle, name = handle_in(tensor), f"a tensor of shape {tuple(tensor.shape)}"
        origin = common_place([handle], [name])
        check_access([handle], [name])
        self.check_dims(tensor)
        if origin.world is not self.place.world:
            raise WrongMesh(
                f"{name} belongs to other workers than {self.place.mesh}; move it through the "
                "controller, as in shard(await fetch(tensor), mesh, ...)"
            )
        for dim, relation in zip(origin.layout.names, spread_of(handle), strict=True):
            if is_own(relation):
                raise UsageError(
                    f"shard() splits one value, and {name} is each rank's own along {dim!r}. "
                    f"Say how the ranks' values make one, with assemble(tensor, {dim}=0), "
                    f"{dim}='partial' or {dim}='equal'"
                )

    def move_remote(self, tensors: list[torch.Tensor], in_modules: set[int]) -> Sequence[Handle]:
        return cast(list[Handle], _converted(tensors, in_modules, self._resharded))

    def _resharded(self, tensors: Tensors) -> Tensors:
        def move(spread: Spread, group: Tensors) -> Tensors:
            place = place_on(self.place.mesh, place_of(handle_in(group[0])).stream_name)
            return reshard(group, lambda _: spread, place)

        return by_key(tensors, [self.spread_for(tensor) for tensor in tensors], move)


def local(tree: T) -> T:
    """A copy of `tree` with each rank's part of each tensor, as a handle of that rank's own.

    A part shares its tensor's memory, and gradients flow through. Modules are changed in place:
    their parameters and buffers become each rank's own, and may then be trained apart.
    """

    def check(handle: Handle, name: str) -> None:
        if is_padded(handle) or is_folded(spread_of(handle)):
            why = (
                "its parts differ in size, and a handle has one shape on all ranks. Pad or trim it "
                "to a multiple of the ranks, or gather it with shard(tensor, mesh)"
                if is_padded(handle)
                else "a view has left its parts interleaved. Split it anew with shard() first"
            )
            raise UsageError(
                f"local() cannot take {name}, of shape {shape_of(handle)} and "
                f"{spread_text(ref_of(handle).signature)}: {why}"
            )

    tensors, in_modules, rebuild = _taken_apart(tree, "local()", check)
    parts = _converted(tensors, in_modules, lambda group: as_parts(resolved(group)))
    for handle in parts:
        if isinstance(handle, Handle) and id(handle) in in_modules:
            mark_replica(handle, False)
            own = (Copies.UNKNOWN if r is Copies.EQUAL else r for r in spread_of(handle))
            respread(handle, place_of(handle).plain(tuple(own)))
    return cast(T, rebuild(parts))


def assemble(tree: T, split: Mapping[str, int | str] | None = None, /, **dims: int | str) -> T:
    """Makes global tensors of the ranks' own values, in a copy of `tree`.

    `dp=0` joins the values along tensor dimension 0, and `dp="partial"` sums them. `dp="equal"`
    says that they are the same, which is not checked. A dimension that is left out stays as it is,
    and if ranks have their own values along it, `fetch` checks that they agree.

    Gradients flow through. Modules are changed in place.
    """
    asked: dict[str, Relation] = {}
    for name, how in _named("assemble()", split, dims).items():
        named = _RELATIONS.get(how) if isinstance(how, str) else None
        asked[name] = named or Split(_tensor_dim(name, how, "'partial' or 'equal'"))
    if not asked:
        raise TypeError(
            "assemble() needs to know how the ranks' values make one, as in assemble(tensor, dp=0) "
            "or assemble(tensor, dp='partial')"
        )

    def check(handle: Handle, name: str) -> None:
        layout, spread = place_of(handle).layout, spread_of(handle)
        for dim, relation in asked.items():
            now = spread[layout.axis(dim)]
            if not isinstance(now, Copies) or (is_global(spread) and isinstance(relation, Split)):
                raise UsageError(
                    f"{name} is a global tensor already, {spread_text(ref_of(handle).signature)}. "
                    "Split it anew with shard(), or assemble its local() parts in one call"
                )

    def relations(tensor: torch.Tensor) -> tuple[tuple[int, Relation], ...]:
        found, rank = [], tensor.dim()
        for name, relation in asked.items():
            if isinstance(relation, Split) and not -rank <= relation.dim < rank:
                raise IndexError(
                    f"a tensor of shape {tuple(tensor.shape)} has no dimension {relation.dim} to "
                    f"join along {name}; add one with unsqueeze(), or sum with {name}='partial'"
                )
            relation = Split(relation.dim % rank) if isinstance(relation, Split) else relation
            found.append((place_of(handle_in(tensor)).layout.axis(name), relation))
        return tuple(found)

    def join(group: Tensors) -> Tensors:
        return by_key(group, [*map(relations, group)], lambda key, some: as_whole(some, dict(key)))

    tensors, in_modules, rebuild = _taken_apart(tree, "assemble()", check)
    follow_backward()
    return cast(T, rebuild(_converted(tensors, in_modules, join)))


def _named(what: str, dims: Mapping[str, T] | None, more: dict[str, T]) -> dict[str, T]:
    if dims is not None and not isinstance(dims, Mapping):
        raise TypeError(
            f"{what} takes a tensor dimension for each mesh dimension, as in dp=0 or "
            f"{{'dp': 0}}, not {dims!r}"
        )
    return {**(dims or {}), **more}


def _tensor_dim(name: str, value: object, others: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        kind = ValueError if isinstance(value, str) else TypeError
        raise kind(f"{name}={value!r} is not valid; give a tensor dimension, {others}")
    return operator.index(value)


def _refuse_selection(tree: object, what: str) -> None:
    if isinstance(tree, Selection):
        raise UsageError(f"{what} cannot take a slice of a mesh; send it with to_mesh() first")


def _taken_apart(
    tree: object, what: str, check: Callable[[Handle, str], None]
) -> tuple[list[torch.Tensor], set[int], Callable[[Tensors], object]]:
    """The checked tensors, the ids of those that modules hold, and the way back to a tree."""
    _refuse_selection(tree, what)
    held = [
        table[name] for table, name in entries_of(trees.find(tree, nn.Module, closed=NOT_COPIED))
    ]
    in_modules = set(map(id, trees.find(held, torch.Tensor, closed=NOT_COPIED)))
    tensors, skeleton = trees.extract((tree, held), torch.Tensor, closed=NOT_COPIED)
    trees.refuse_iterators(tree, skeleton)
    check_tensors(tensors, what)
    for tensor, name in zip(tensors, leaf_names(range(len(tensors)), len(tensors)), strict=True):
        common_place([handle_in(tensor)], [name])
        check_access([handle_in(tensor)], [name])
        check(handle_in(tensor), name)
    return tensors, in_modules, lambda new: skeleton.fill(new)[0]


def _converted(
    tensors: Tensors, in_modules: set[int], convert: Callable[[Tensors], Tensors]
) -> Tensors:
    """Those that modules hold stay the same objects, so ties, hooks and optimizers are kept."""
    others = iter(convert([tensor for tensor in tensors if id(tensor) not in in_modules]))
    for tensor in tensors:  # one by one, so that a model is never in memory twice
        if id(tensor) in in_modules:
            _convert_in_place(cast(Handle, tensor), convert)
    return [tensor if id(tensor) in in_modules else next(others) for tensor in tensors]


def _convert_in_place(handle: Handle, convert: Callable[[Tensors], Tensors]) -> None:
    grad = handle.grad if handle.is_leaf else None
    if grad is not None and spread_in(grad) != spread_of(handle):
        (grad,) = reshard([grad], functools.partial(gradient_spread, spread_of(handle)))
    with torch.no_grad():
        value, *grads = convert([handle.detach(), *([] if grad is None else [grad])])
    if ref_of(cast(Handle, value)) is not ref_of(handle):
        with NoFunctionHooks():
            handle.grad = None
            if handle.requires_grad and value.shape != handle.shape:
                # An old graph keeps the leaf's node, which torch renews only for another dtype.
                other = torch.float32 if handle.dtype is torch.float64 else torch.float64
                point_at(handle, run(aten.new_empty.default, value, [0], dtype=other))
            point_at(handle, cast(Handle, value))
            handle.grad = grads[0] if grads else None
