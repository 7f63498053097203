"""Changes of spread that autograd follows: within a mesh, between meshes, and to and from parts.

The value of a global tensor stays the same wherever it lies, so its gradient only has to go back.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch

from amonarch.errors import UsageError
from amonarch.handles.aliases import seen_as
from amonarch.handles.handle import Handle, meta_of, place_of, rebind, ref_of, spread_of
from amonarch.handles.issue import check_access
from amonarch.handles.place import Place
from amonarch.handles.spread import Copies, Partial, Relation, Split, Spread, is_global, is_own
from amonarch.movement.linear import LinearMap, Tensors, handle_in
from amonarch.movement.parts import own_spread, part_of, refuse_global, run, shape_of, whole_of
from amonarch.movement.redistribution import redistribute, settled
from amonarch.movement.sending import send
from amonarch.movement.settling import settle_in_place
from amonarch.torch_compat.autograd import running_backward_id
from amonarch.torch_compat.dispatcher import NoFunctionHooks

aten = torch.ops.aten
K = TypeVar("K")

#: Gives the spread that a tensor is to have, from the one that it has.
Aim = Callable[[Spread], Spread]


def spread_in(tensor: torch.Tensor) -> Spread:
    return spread_of(handle_in(tensor))


def by_key(
    tensors: Tensors, keys: Sequence[K], function: Callable[[K, Tensors], Tensors]
) -> list[torch.Tensor]:
    """Applies `function` to each group of tensors that have one key."""
    groups: dict[K, list[int]] = {}
    for at, key in enumerate(keys):
        groups.setdefault(key, []).append(at)
    results = list(tensors)
    for key, positions in groups.items():
        group = function(key, [tensors[at] for at in positions])
        for at, result in zip(positions, group, strict=True):
            results[at] = result
    return results


def by_spread(tensors: Tensors, function: Callable[[Tensors], Tensors]) -> list[torch.Tensor]:
    keys = [(place_of(handle_in(tensor)), spread_in(tensor)) for tensor in tensors]
    return by_key(tensors, keys, lambda _, group: function(group))


def reshard(tensors: Tensors, aim: Aim, place: Place | None = None) -> list[torch.Tensor]:
    """The same values, with other spreads and perhaps at another place."""
    return by_spread(tensors, functools.partial(_reshard, aim, place))


def resolved(tensors: Tensors) -> list[torch.Tensor]:
    """With no reduction pending: the tensors themselves, wherever their memory may be written."""
    handles = [*map(handle_in, tensors)]
    settle_in_place(handles, [settled(spread_of(handle)) for handle in handles])
    return reshard(tensors, settled)


def make_whole(handles: list[Any], names: Sequence[str], writes: Collection[int], how: str) -> None:
    """For code on the workers: resolves partial tensors in the list, and refuses split ones."""
    tensors = {
        at: handle
        for at, handle in enumerate(handles)
        if isinstance(handle, Handle) and ref_of(handle).signature.sharded
    }
    if not tensors:
        return
    split = [at for at, h in tensors.items() if any(isinstance(r, Split) for r in spread_of(h))]
    refuse_global([handles[at] for at in split], [names[at] for at in split], how)
    check_access([*tensors.values()], [names[at] for at in tensors])
    for at, whole in zip(tensors, resolved([*tensors.values()]), strict=True):
        if at in writes:  # a write to a copy would be lost
            refuse_global([handles[at]], [names[at]], "It cannot be written here; pass a clone()")
        handles[at] = whole


def _reshard(aim: Aim, place: Place | None, tensors: Tensors) -> Tensors:
    origin, before = place_of(handle_in(tensors[0])), spread_in(tensors[0])
    place = place or origin
    is_plain = all(isinstance(tensor, Handle) for tensor in tensors)
    if place is origin and is_plain and place.plain(aim(before)) == before:
        return tensors
    # A leaf's gradient is left to the buckets that sum it while backward goes on.
    to_leaves = place is origin and is_plain and all(tensor.is_leaf for tensor in tensors)

    def issue(handles: Sequence[Handle]) -> Tensors:
        nonlocal before
        before = spread_of(handles[0])  # under `vmap`, the dimensions have been moved
        if place is not origin:
            return _carry(handles, place, aim(before))
        moved = redistribute(handles, [aim(before)] * len(handles))
        return [_alias(old, new) for old, new in zip(handles, moved, strict=True)]

    def back(spread: Spread) -> Spread:
        if place is not origin:
            return tuple(Copies.EQUAL if is_own(r) else r for r in settled(before))
        pairs = zip(spread, settled(before), strict=True)
        return tuple(now if is_own(now) or is_own(then) else then for now, then in pairs)

    def adjoint(grads: Tensors) -> Tensors:
        whole = [at for at, r in enumerate(before) if not isinstance(r, Copies)]
        whole = whole if place is origin else [*range(len(place.layout.names))]
        grads = by_spread(grads, functools.partial(_summed_where_own, whole))
        return grads if to_leaves else reshard(grads, back, origin)

    return LinearMap(issue, adjoint, None if place is origin else place)(tensors)


def _summed_where_own(axes: Collection[int], grads: Tensors) -> Tensors:
    """Code for each rank has used a gathered value, whose gradient is the sum of the ranks'."""
    spread, names = spread_in(grads[0]), place_of(handle_in(grads[0])).layout.names
    summed = [axis for axis in axes if is_own(spread[axis])]
    for axis in summed:
        if not _is_summand(spread[axis], names[axis]):
            raise UsageError(
                f"the gradient of a global tensor is each rank's own along {names[axis]!r}, and "
                "nothing says whether ranks have the same one or summands. Return it from backward "
                f"through assemble(grad, {names[axis]}='equal') or {names[axis]}='partial'"
            )
    return as_whole(grads, dict.fromkeys(summed, Partial())) if summed else grads


def _carry(handles: Sequence[Handle], place: Place, target: Spread) -> Tensors:
    """Where a dimension of each mesh has the same size, parts go straight to their owners."""
    origin, spread = place_of(handles[0]).layout, spread_of(handles[0])
    names, sizes = place.layout.names, place.layout.sizes
    matched: dict[int, int] = {}
    floors: dict[int, int] = {}  # splits of one tensor dimension must keep their order
    for axis, wanted in enumerate(target):
        if isinstance(wanted, Split):
            free = range(floors.get(wanted.dim, 0), len(spread))
            fitting = [at for at in free if origin.sizes[at] == sizes[axis] and at not in matched]
            best = min(fitting, key=lambda at: spread[at] != wanted, default=len(spread))
            floors[wanted.dim] = best + 1
            if fitting:
                matched[best] = axis
    leaving = tuple(
        target[matched[at]] if at in matched else Copies.EQUAL for at in range(len(spread))
    )
    arriving = tuple(r if at in matched.values() else Copies.EQUAL for at, r in enumerate(target))
    source = origin.slice({name: 0 for at, name in enumerate(origin.names) if at not in matched})
    source = source._replace(names=tuple(names[matched[at]] for at in sorted(matched)))
    count = len(handles)
    parts = redistribute(handles, [leaving] * count)
    parts = send(parts, source, place, place.layout, [arriving] * count)
    return redistribute(parts, [target] * count)


def _alias(original: Handle, other: Handle) -> Handle:
    """`other`. If it has the memory of `original`, autograd is told so."""
    ours, theirs = ref_of(original), ref_of(other)
    if ours is not theirs and (ours.storage is None or ours.storage is not theirs.storage):
        return other
    with NoFunctionHooks():
        alias = aten.alias.default(original) if original.requires_grad else original.detach()
    assert isinstance(alias, Handle)
    rebind(alias, other, noted=False)
    return alias


class _Assembled(threading.local):
    """The mesh dimensions along which the running backward has come through `as_whole`."""

    backward = -1
    names: frozenset[str] = frozenset()


_assembled = _Assembled()


def _is_summand(relation: Relation, name: str) -> bool:
    """Ranks that were only handed a gradient by a remote function may all have the same."""
    crossed = _assembled.backward == running_backward_id() and name in _assembled.names
    return relation is Copies.DIFFER or (relation is Copies.UNKNOWN and crossed)


def as_parts(tensors: Tensors, apart: Collection[int] = ()) -> list[torch.Tensor]:
    """Each rank's part or summand as a plain handle. Splits must be even.

    Along the mesh's axes `apart`, equal copies count as each rank's own from here on.
    """
    return by_spread(tensors, functools.partial(_as_parts, apart))


def _as_parts(apart: Collection[int], tensors: Tensors) -> Tensors:
    before, names = spread_in(tensors[0]), place_of(handle_in(tensors[0])).layout.names

    def issue(handles: Sequence[Handle]) -> Tensors:
        nonlocal before
        before = spread_of(handles[0])
        own = tuple(Copies.DIFFER if at in apart else r for at, r in enumerate(own_spread(before)))
        parts = [part_of(handle) for handle in handles]
        if own != own_spread(before) or Partial() in before:
            parts = [seen_as(run(aten.clone.default, part), own) for part in parts]
        return [*map(_alias, handles, parts)]

    def adjoint(grads: Tensors) -> Tensors:
        relations: dict[int, Relation] = {}
        for axis, (then, now) in enumerate(zip(before, spread_in(grads[0]), strict=True)):
            if isinstance(then, Split):
                relations[axis] = then
            elif then is Copies.EQUAL and _is_summand(now, names[axis]):
                relations[axis] = Partial()
        return as_whole(grads, relations) if relations else grads

    return LinearMap(issue, lambda grads: by_spread(gathered(grads), adjoint))(tensors)


def as_whole(tensors: Tensors, relations: Mapping[int, Relation]) -> list[torch.Tensor]:
    """The ranks' values, taken to relate by `relations` along those axes of their mesh."""
    return by_spread(tensors, functools.partial(_as_whole, relations))


def _as_whole(relations: Mapping[int, Relation], tensors: Tensors) -> Tensors:
    layout = place_of(handle_in(tensors[0])).layout
    joined = [axis for axis, relation in relations.items() if relation is not Copies.EQUAL]

    def whole(handle: Handle) -> Handle:
        before, shape, part = spread_of(handle), [*shape_of(handle)], part_of(handle)
        for axis, relation in relations.items():
            if isinstance(relation, Split):
                shape[relation.dim] *= layout.sizes[axis]
        # Sums are made in place, and a write to equal copies must be the same on every rank.
        shares = all(isinstance(r, Split) and is_own(before[at]) for at, r in relations.items())
        if not (shares and meta_of(part).is_dense) or Partial() in before:
            part = run(aten.clone.default, part)
        spread = tuple(relations.get(axis, relation) for axis, relation in enumerate(before))
        result = whole_of(part, spread, shape)
        ref_of(result).shared_storage().terms = False  # a partial's are in a clone of our own
        return _alias(handle, result)

    def wanted(spread: Spread) -> Spread:
        """Each part has its own part of the gradient, and each summand has all of it."""
        asked = settled(tuple(relations.get(axis, Copies.EQUAL) for axis in range(len(spread))))
        return tuple(now if is_own(now) else then for now, then in zip(spread, asked, strict=True))

    def adjoint(grads: Tensors) -> Tensors:
        grads = by_spread(grads, functools.partial(_summed_where_own, joined))
        if _assembled.backward != running_backward_id():
            _assembled.backward, _assembled.names = running_backward_id(), frozenset()
        _assembled.names |= {layout.names[axis] for axis in joined}
        return as_parts(reshard(grads, wanted), joined)

    return LinearMap(lambda handles: [*map(whole, handles)], adjoint)(tensors)


def gathered(grads: Tensors) -> list[torch.Tensor]:
    """Plain handles of the whole values, for the backward of code that is written for each rank."""
    return reshard(grads, lambda spread: tuple(r if is_own(r) else Copies.EQUAL for r in spread))


def as_summands(grads: Tensors, dims: Sequence[str]) -> Tensors:
    """Plain handles for a backward that sums over `dims`. A global gradient must count once."""
    if not any(is_global(spread_in(grad)) for grad in grads):
        return grads
    names = place_of(handle_in(grads[0])).layout.names

    def aim(spread: Spread) -> Spread:
        return tuple(
            r if isinstance(r, Copies) else Partial() if name in dims else Copies.EQUAL
            for name, r in zip(names, spread, strict=True)
        )

    return as_parts(reshard(grads, aim))
