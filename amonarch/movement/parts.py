"""The padded part that each rank holds of a global tensor, and ops on it that nobody sees."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from amonarch.errors import UsageError
from amonarch.handles.aliases import seen_as
from amonarch.handles.capture import Step
from amonarch.handles.handle import Handle, meta_of, place_of, ref_of, spread_of, wrap
from amonarch.handles.issue import submit
from amonarch.handles.place import Place, Signature, laid_out_like
from amonarch.handles.spread import (
    Copies,
    Partial,
    Split,
    Spread,
    is_folded,
    is_global,
    part_shape,
    unfolded,
)
from amonarch.protocol.commands import Coordinate
from amonarch.protocol.geometry import Layout
from amonarch.protocol.metadata import Meta
from amonarch.torch_compat.dispatcher import NoFunctionHooks
from amonarch.torch_compat.operators import OpOverload

aten = torch.ops.aten


def run(op: OpOverload, *args: object, **kwargs: object) -> Handle:
    """Issues an op past autograd, autocast, `torch.func` and users' modes."""
    first = kwargs.get("out", args[0])
    kind = type(first[0] if isinstance(first, list) else first)
    assert issubclass(kind, Handle)
    with NoFunctionHooks():
        result: Handle = kind.__torch_dispatch__(op, (), args, kwargs)
    return result


def shape_of(handle: Handle) -> tuple[int, ...]:
    """The whole's."""
    shape: tuple[int, ...] = ref_of(handle).signature.whole.shape
    return shape


def refuse_global(handles: Sequence[object], names: Sequence[str], remedy: str) -> None:
    """For code that would take a rank's part for the whole."""
    for handle, name in zip(handles, names, strict=True):
        signature = ref_of(handle).signature if isinstance(handle, Handle) else None
        if signature is not None and signature.sharded and is_global(signature.spread):
            raise UsageError(f"{name} is a global tensor, {spread_text(signature)}. {remedy}")


def spread_text(signature: Signature) -> str:
    pairs = zip(signature.place.layout.names, signature.spread, strict=True)
    return "with " + " and ".join(
        f"dimension {r.dim} split along {name!r}"
        if isinstance(r, Split)
        else f"a {r.reduction} pending along {name!r}"
        for name, r in pairs
        if isinstance(r, Split | Partial)
    )


def own_spread(spread: Spread) -> Spread:
    """That of the parts, taken as whole values."""
    return tuple([r if isinstance(r, Copies) else Copies.DIFFER for r in spread])


def part_of(handle: Handle) -> Handle:
    """The same memory as a plain handle, padding included."""
    if not ref_of(handle).signature.sharded:
        return handle
    return seen_as(handle, own_spread(spread_of(handle)))


def whole_of(part: Handle, spread: Spread, shape: Sequence[int]) -> Handle:
    """The same memory as a part of a tensor of `shape`."""
    return seen_as(part, spread, laid_out_like(meta_of(part), shape))


def viewed(part: Handle, shape: Sequence[int]) -> Handle:
    return part if meta_of(part).shape == tuple(shape) else run(aten.view.default, part, [*shape])


def coordinate(place: Place, layout: Layout, dims: tuple[str, ...]) -> Handle:
    """Each rank's index along `dims` of `layout`, which has its mesh, as a 0-d host tensor."""
    spread = spread_over(place.layout, layout, dims)
    ref = place.new_ref(Meta((), (), torch.int64, "cpu"), spread)
    submit(place.controller, [Step(place.lane, Coordinate((ref.id,), layout, dims), results=[ref])])
    handle: Handle = wrap(ref)
    return handle


def spread_over(mesh: Layout, layout: Layout, dims: tuple[str, ...]) -> Spread:
    """That on `mesh` of a value which depends on just the coordinates along `dims` of `layout`."""
    if mesh == layout:
        return tuple([Copies.DIFFER if name in dims else Copies.EQUAL for name in mesh.names])
    return tuple(
        Copies.DIFFER if moves_along(mesh, axis, layout) & set(dims) else Copies.EQUAL
        for axis in range(len(mesh.names))
    )


@functools.lru_cache(maxsize=1024)
def moves_along(mesh: Layout, axis: int, layout: Layout) -> frozenset[str]:
    """The dimensions of `layout` whose coordinates change, anywhere, along an axis of `mesh`."""
    name, changed = mesh.names[axis], set[str]()
    starts = [layout.coords(rank) for rank in mesh.slice({name: 0}).ranks]
    for at in range(1, mesh.sizes[axis]):
        for start, rank in zip(starts, mesh.slice({name: at}).ranks, strict=True):
            changed.update(dim for dim, coord in layout.coords(rank).items() if coord != start[dim])
    return frozenset(changed)


def advanced(indices: Handle, axis: int, step: int) -> Handle:
    """`indices`, plus `step` for each rank before this one along the mesh's `axis`."""
    place = place_of(indices)
    at = coordinate(place, place.layout, (place.layout.names[axis],))
    return run(aten.add.Tensor, indices, at, alpha=step)


def counting(beside: Handle, length: int) -> Handle:
    """`arange(length)` on the device of a plain handle."""
    out = run(aten.new_empty.default, beside, [length], dtype=torch.int64)
    return run(aten.arange.out, length, out=out)


def _cuts(
    shape: Sequence[int], spread: Spread, sizes: Sequence[int], dim: int
) -> list[tuple[int, int, int]]:
    """For each mesh axis that splits `dim`: the axis, the length that it cuts, and a chunk's."""
    cuts, length = [], shape[dim]
    for axis, split in enumerate(spread):
        if isinstance(split, Split) and split.dim == dim:
            cuts.append((axis, length, length := split.length or -(-length // sizes[axis])))
    return cuts


def part_offset(handle: Handle, dim: int) -> Handle:
    """Where each rank's part begins along `dim`, as a 0-d tensor on the handle's device."""
    spread, sizes = spread_of(handle), place_of(handle).layout.sizes
    assert not any(isinstance(r, Split) and r.dim == dim and r.factors for r in spread)
    offset = run(aten.new_zeros.default, part_of(handle), [], dtype=torch.int64)
    for axis, _, chunk in _cuts(shape_of(handle), spread, sizes, dim):
        offset = advanced(offset, axis, chunk)
    return offset


def is_padded(handle: Handle) -> bool:
    spread, sizes = spread_of(handle), place_of(handle).layout.sizes
    count = math.prod(size for r, size in zip(spread, sizes, strict=True) if isinstance(r, Split))
    return count * meta_of(handle).numel != math.prod(shape_of(handle))


def mask_padding(handle: Handle, value: complex) -> Handle:
    """A copy whose padding is `value`; or the handle itself, if it has no padding."""
    if not is_padded(handle):
        return handle
    sizes = place_of(handle).layout.sizes
    shape, spread = unfolded(shape_of(handle), spread_of(handle))
    part = viewed(part_of(handle), held := part_shape(shape, spread, sizes))
    for dim in range(len(shape)):
        cuts, index = _cuts(shape, spread, sizes, dim), None
        while any(chunk * sizes[axis] != length for axis, length, chunk in cuts):
            axis, length, chunk = cuts.pop()
            index = advanced(counting(part, held[dim]) if index is None else index, axis, chunk)
            if chunk * sizes[axis] != length:
                mask = viewed(run(aten.ge.Scalar, index, length), [-1, *[1] * len(held[dim + 1 :])])
                part = run(aten.masked_fill.Scalar, part, mask, value)
    if is_folded(spread_of(handle)):
        part = viewed(part, meta_of(handle).shape)
    return whole_of(part, spread_of(handle), shape_of(handle))
