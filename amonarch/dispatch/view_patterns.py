"""Carries the plan of a view over to other sizes.

A view's strides follow from its input's, and its sizes may be products of those. So, unlike the
results in `patterns.py`, it has no outline: it is worked out here for each call. That is trusted
only for calls like one for which torch gave the same answer, and so found the arguments valid.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from amonarch.dispatch.traits import Traits, traits_of
from amonarch.handles.place import Signature
from amonarch.handles.spread import Split
from amonarch.protocol.metadata import Meta
from amonarch.torch_compat.settings import current_settings

aten = torch.ops.aten

#: A size and a stride for each dimension.
Dims = list[tuple[int, int]]


class ViewPattern(NamedTuple):
    """Calls with equal keys are sharded alike. `part` and `whole` are this call's result."""

    key: tuple[Hashable, ...]
    part: Meta
    whole: Meta


def pattern_of_view(traits: Traits, base: Signature, args: Sequence[Any]) -> ViewPattern | None:
    """`args` follow the tensor. `None` if torch has to be asked."""
    constants: Hashable
    if traits in _RESHAPES:
        if (reshaped := _reshaped(base, *args)) is None:
            return None
        constants, part, whole = reshaped
    elif (change := _CHANGES.get(traits)) is not None:
        if traits is _EXPAND:
            constants, args = len(args[0]), [_with_kept_sizes(base.whole.shape, *args)]
        else:
            pairs = zip(args, traits.varies_at[1:], strict=False)
            constants = (*[(*v,) if type(v) is list else v for v, varies in pairs if not varies],)
        try:
            part = whole = _changed(base.meta, change, args)
            if base.whole != base.meta:
                whole = _changed(base.whole, change, args)
        except (IndexError, ValueError):
            return None
    else:
        return None
    numbers, shape = {0: 0, 1: 1}, base.whole.shape
    sizes = [n if n < 0 else numbers.setdefault(n, len(numbers)) for n in (*shape, *whole.shape)]
    # Where the parts of one tensor are even, so are those of another in this proportion.
    shares = [own and size / own for own, size in zip(base.meta.shape, shape, strict=True)]
    kind = base.spread, base.whole is base.meta, base.meta[2:], base.whole[2:], len(shape)
    return ViewPattern((traits, current_settings(), kind, constants, *sizes, *shares), part, whole)


def _reshaped(base: Signature, size: Sequence[int]) -> tuple[Hashable, Meta, Meta] | None:
    """For a contiguous tensor whose splits each go to one dimension: those, and the view."""
    old, shape = base.whole, [*size]
    count = math.prod(old.shape)
    if -1 in shape and (rest := -math.prod(shape)) > 0:
        shape[shape.index(-1)] = count // rest
    if math.prod(shape) != count or min(shape, default=1) < 1:
        return None
    if any(meta != _contiguous(meta, meta.shape) for meta in {base.meta, old}):
        return None
    part, targets = shape.copy(), []
    for split, ranks in zip(base.spread, base.place.layout.sizes, strict=True):
        if type(split) is Split:
            at, outside = 0, math.prod(old.shape[: split.dim])
            while at < len(shape) and (outside > 1 or shape[at] == 1):
                outside, left = divmod(outside, shape[at])
                if left:
                    return None
                at += 1
            if at == len(shape) or part[at] % ranks:
                return None
            part[at] //= ranks
            targets.append(at)
    whole = _contiguous(old, shape)
    is_same = part == shape and old[2:] == base.meta[2:]
    return (*targets,), whole if is_same else _contiguous(base.meta, part), whole


def _contiguous(like: Meta, shape: Sequence[int]) -> Meta:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return Meta((*shape,), (*reversed(strides),), *like[2:])


def _changed(meta: Meta, change: Callable[..., Dims], args: Sequence[Any]) -> Meta:
    dims = change([*zip(meta.shape, meta.stride, strict=True)], *args)
    shape, stride = zip(*dims, strict=True) if dims else ((), ())
    return Meta(shape, stride, *meta[2:])


def _transposed(dims: Dims, first: int = 0, second: int = -1) -> Dims:
    dims[first], dims[second] = dims[second], dims[first]
    return dims


def _permuted(dims: Dims, order: Sequence[int]) -> Dims:
    return [dims[dim] for dim in order]


def _unsqueezed(dims: Dims, dim: int) -> Dims:
    dim %= len(dims) + 1
    dims.insert(dim, (1, math.prod(dims[dim]) if dim < len(dims) else 1))
    return dims


def _selected(dims: Dims, dim: int, _: int) -> Dims:
    del dims[dim]
    return dims


def _sliced(dims: Dims, dim: int, start: int, end: int, step: int) -> Dims:
    size, stride = dims[dim]
    dims[dim] = len(range(size)[start:end:step]), stride * step
    return dims


def _with_kept_sizes(shape: Sequence[int], size: Sequence[int]) -> list[int]:
    """-1 for each size that stays, so that the list serves a part as well as the whole."""
    new = len(size) - len(shape)
    return [-1 if at >= new and n == shape[at - new] else n for at, n in enumerate(size)]


def _expanded(dims: Dims, size: Sequence[int]) -> Dims:
    for at in range(-1, -len(size) - 1, -1):
        if -at > len(dims):
            dims.insert(0, (size[at], math.prod(dims[0]) if dims and size[at] == 1 else 0))
        elif size[at] != -1:
            dims[at] = size[at], 0
    return dims


_RESHAPES = traits_of(aten.view.default), traits_of(aten._unsafe_view.default)
_EXPAND = traits_of(aten.expand.default)
_CHANGES: dict[Traits, Callable[..., Dims]] = {
    traits_of(aten.t.default): _transposed,
    traits_of(aten.transpose.int): _transposed,
    traits_of(aten.permute.default): _permuted,
    traits_of(aten.unsqueeze.default): _unsqueezed,
    traits_of(aten.select.int): _selected,
    traits_of(aten.slice.Tensor): _sliced,
    _EXPAND: _expanded,
}
