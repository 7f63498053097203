"""Runs the sharding rules' strategies with all ranks in this process, and with spoilt padding.

Redistribution here goes through the whole value, so it shares nothing with the product's.
"""

import functools
import itertools
import math

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from amonarch.dispatch.traits import traits_of
from amonarch.handles.place import laid_out_like
from amonarch.handles.spread import (
    Copies,
    Partial,
    Split,
    factors_of,
    part_region,
    part_shape,
    unfolded,
)
from amonarch.protocol.commands import flatten_returns
from amonarch.protocol.metadata import Meta
from amonarch.sharding.rules.calls import named
from amonarch.sharding.rules.choice import choose
from amonarch.sharding.rules.strategies import Composed, Operand
from amonarch.torch_compat.operators import run_composite

COMBINE = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}


def poison(dtype):
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return True if dtype is torch.bool else torch.iinfo(dtype).max


def share(value, rank):
    """Twice the value, its negative, and zeros: they add up exactly, and only if nothing bends."""
    doubled = value + value
    plain = (value == 0) | ~doubled.isfinite()
    if rank == 0:
        return value.where(plain, doubled)
    return (
        value.where(value == 0, 0)
        if rank > 1
        else value.where(value == 0, (-value).where(~plain, 0))
    )


class Ranks:
    """A mesh, which also serves as the rules' `Parts`. `gathered` lists the ops that gathered."""

    def __init__(self, *sizes):
        self.sizes = sizes
        self.points = list(itertools.product(*map(range, sizes)))
        self.equal = (Copies.EQUAL,) * len(sizes)
        self.gathered = []
        #: For each memory that held a partial sum, the first view of it that was resolved.
        self.resolved = {}

    def cut(self, whole, spread, fill=None):
        shape, plain = unfolded(whole.shape, spread)
        meta = laid_out_like(Meta.of(whole), part_shape(whole.shape, spread, self.sizes))
        parts = []
        for point in self.points:
            value = whole.detach().reshape(shape)
            for relation, at, size in zip(spread, point, self.sizes, strict=True):
                if relation == Partial("sum") and size > 1:
                    value = share(value, at)
            region = part_region(shape, plain, self.sizes, point)
            padding = poison(whole.dtype) if fill is None else fill
            part = torch.full(part_shape(shape, plain, self.sizes), padding, dtype=whole.dtype)
            part[tuple(slice(len(r)) for r in region)] = value[slices(region)]
            parts.append(meta.empty().copy_(part.view(meta.shape)))
        return parts

    def spread(self, whole, spread):
        return Spreadout(self, self.cut(whole, spread), spread, Meta.of(whole))

    def whole(self, tensor):
        shape, plain = unfolded(tensor.shape, tensor.spread)
        pieces = {}
        for point, part in zip(self.points, tensor.parts, strict=True):
            region = part_region(shape, plain, self.sizes, point)
            part = part.reshape(part_shape(shape, plain, self.sizes))
            key = tuple(
                0 if isinstance(r, Split) else at for r, at in zip(plain, point, strict=True)
            )
            piece = pieces.setdefault(key, torch.empty(shape, dtype=tensor.dtype))
            piece[slices(region)] = part[tuple(slice(len(r)) for r in region)]
        values = list(pieces.values())
        for relation, size in zip(plain[::-1], self.sizes[::-1], strict=True):
            if not isinstance(relation, Split):
                combine = COMBINE[relation.reduction] if isinstance(relation, Partial) else last
                groups = [values[at : at + size] for at in range(0, len(values), size)]
                values = [functools.reduce(combine, group) for group in groups]
        return tensor.meta.dense().empty().copy_(values[0].view(tensor.shape))

    def moved(self, tensor, spread, fill):
        if spread == tensor.spread and fill is None:
            return tensor.parts
        pairs = list(zip(tensor.spread, spread, strict=True))
        if any(isinstance(old, Partial) and old != new for old, new in pairs):
            self.resolved.setdefault(tensor.parts[0].untyped_storage().data_ptr(), tensor)
        return self.cut(self.whole(tensor), spread, fill)

    def own(self, parts):
        return Spreadout(self, parts, None, Meta.of(parts[0]))

    def of(self, tensor, spread, fill=None):
        if any(isinstance(a, Split) and a != b for a, b in zip(tensor.spread, spread, strict=True)):
            self.gathered.append("a recipe")
        return self.own(self.moved(tensor, spread, fill))

    def join(self, part, spread, shape):
        assert part.shape == part_shape(shape, spread, self.sizes)
        return Spreadout(self, part.parts, spread, laid_out_like(part.meta, shape))

    def offset(self, tensor, dim):
        shape, plain = unfolded(tensor.shape, tensor.spread)
        dim = sum(map(len, factors_of(tensor.shape, tensor.spread)[:dim]))
        regions = (part_region(shape, plain, self.sizes, point) for point in self.points)
        return self.own([torch.tensor(region[dim].start) for region in regions])

    def on_each(self, op, call, parts):
        """The results on each rank, as one list of parts for each flat result."""
        returned = []
        for rank in range(len(self.points)):
            mine = iter([each[rank] for each in parts])
            args, kwargs = tree_map_only(Spreadout, lambda _: next(mine), call)  # noqa: B023
            returned.append(op(*args, **kwargs))
        return returned[0], list(zip(*map(flatten_returns, returned), strict=True))

    def run(self, op, args, kwargs):
        call = tree_map_only(torch.Tensor, self._adopted, (args, kwargs))
        tensors = [leaf for leaf in tree_leaves(call) if isinstance(leaf, Spreadout)]
        if tensors[0].spread is None:
            example, made = self.on_each(op, call, [tensor.parts for tensor in tensors])
            return rebuilt(example, [self.own(list(parts)) for parts in made])
        try:  # zeros keep the strides, and most kernels accept them
            wholes = tree_map_only(Spreadout, zeros_like, call)
            example = op(*wholes[0], **wholes[1])
        except RuntimeError:
            wholes = tree_map_only(Spreadout, self.whole, call)
            example = op(*wholes[0], **wholes[1])
        metas = [Meta.of(r) if torch.is_tensor(r) else None for r in flatten_returns(example)]
        asked = tree_map_only(Spreadout, lambda t: Operand(t.meta, t.spread, t.parameter), call)
        strategy = choose(op, *asked, metas, self.sizes)
        if isinstance(strategy, Composed):
            return strategy.function(self, *call[0], **call[1])
        if strategy.gathers:
            self.gathered.append(str(op))
        wanted = zip(tensors, strategy.inputs, strategy.fills, strict=True)
        parts = [self.moved(*each) for each in wanted]
        _, made = self.on_each(strategy.op, strategy.arguments(*call), parts)
        bound = named(op, *call)
        written = tree_leaves([bound.get(name) for name in traits_of(op).written(bound)])
        for tensor, used, spread in zip(tensors, parts, strategy.inputs, strict=True):
            if used is not tensor.parts and any(tensor is each for each in written):
                value = self.whole(Spreadout(self, used, spread, tensor.meta))
                for part, new in zip(tensor.parts, self.cut(value, tensor.spread), strict=True):
                    part.copy_(new)
        results = []
        for at, (each, spread, meta) in enumerate(zip(made, strategy.outputs, metas, strict=True)):
            same = [t for t, used in zip(tensors, parts, strict=True) if used[0] is each[0]]
            if meta is None or (same and written):
                results.append(same[0] if same else each[0])
                continue
            opaque = at in traits_of(op).unchecked and spread == self.equal
            assert opaque or each[0].shape == part_shape(meta.shape, spread, self.sizes), op
            results.append(Spreadout(self, list(each), spread, meta))
            results[-1].parameter = tensors[0].parameter and op.is_view
        return rebuilt(example, results)

    def _adopted(self, tensor):
        return tensor if isinstance(tensor, Spreadout) else self.spread(tensor, self.equal)


def zeros_like(tensor):
    meta = tensor.meta
    return torch.zeros(meta.extent, dtype=meta.dtype).as_strided(meta.shape, meta.stride)


def last(_, value):
    return value


def slices(region):
    return tuple(slice(each.start, each.stop) for each in region)


def rebuilt(example, flat):
    flat = iter(flat)

    def build(like):
        return type(like)([*map(build, like)]) if isinstance(like, tuple | list) else next(flat)

    return build(example)


class Spreadout(torch.Tensor):
    """A global tensor, or with no `spread` a value of each rank's own."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    parameter = False

    def __new__(cls, ranks, parts, spread, meta):
        self = torch.Tensor._make_wrapper_subclass(cls, meta.shape, meta.stride, dtype=meta.dtype)
        self.ranks, self.parts, self.spread, self.meta = ranks, parts, spread, meta
        return self

    def __repr__(self):
        return f"Spreadout({self.meta}, {self.spread})"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if traits_of(op).composite:
            return run_composite(op, args, kwargs or {})
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        return first.ranks.run(op, args, kwargs or {})
