"""Views, and the ops that join, cut or reorder tensors."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Hashable

import torch

from amonarch.handles.spread import Split, factors_of, part_shape, unfolded
from amonarch.sharding.rules.calls import Named, OpCall, dims_of, is_split
from amonarch.sharding.rules.common import along, broadcast, keeps_sums
from amonarch.sharding.rules.labels import Dims, Factor, Labels
from amonarch.sharding.rules.strategies import Parts
from amonarch.sharding.rules.table import Composition, rule

#: A slice of at most one in so many positions costs less to add up than its tensor to gather.
_FEW = 4


def _rearranging(call: OpCall, labels: Labels) -> Labels:
    alike = all(x.meta.dtype == call.result.dtype for x in call.inputs)
    labels.linear, labels.rearranges = call.inputs if alike else (), True
    return labels


def _permuted(call: OpCall, order: Dims) -> Labels:
    return _rearranging(call, Labels({call.first: range(call.first.ndim)}, [order]))


@rule("alias alias_copy detach detach_copy lift_fresh lift_fresh_copy _lazy_clone")
def _same(call: OpCall) -> Labels:
    return _permuted(call, range(call.first.ndim))


@rule("_conj _conj_copy _neg_view _neg_view_copy view_as_real view_as_real_copy")
def _signed(call: OpCall) -> Labels:
    return Labels(
        {call.first: range(call.first.ndim)}, [range(call.first.ndim)], linear=call.inputs
    )


@rule("view_as_complex view_as_complex_copy")
def _paired(call: OpCall) -> Labels:
    dims = range(call.first.ndim - 1)
    return Labels({call.first: dims}, [dims], linear=call.inputs)


@rule("permute permute_copy")
def _permute(call: OpCall) -> Labels:
    return _permuted(call, [dim % call.first.ndim for dim in call["dims"] if call.first.ndim])


@rule("t t_copy transpose transpose_copy")
def _transpose(call: OpCall) -> Labels:
    order = list(range(call.first.ndim))
    if len(order) > 1:
        a, b = call.arguments.get("dim0", 0), call.arguments.get("dim1", 1)
        order[a], order[b] = order[b], order[a]
    return _permuted(call, order)


@rule("view view_copy _unsafe_view _reshape_copy")
def _view(call: OpCall) -> Labels:
    if call["dtype"] is None:
        labels = _reshaped(call)
        labels.sized_by = "size"
        return labels
    same_width = call["dtype"].itemsize == call.first.meta.dtype.itemsize
    dims = range(call.first.ndim - (not same_width))
    return Labels({call.first: dims}, [dims])


def _reshaped(call: OpCall) -> Labels:
    """A split moves to where the new shape's leading sizes have the same product as the old's."""
    x, shape = call.first, call.result.shape
    sizes, spread = unfolded(x.shape, x.spread)
    split = sorted({r.dim for r in spread if isinstance(r, Split) and x.meta.numel})
    part = part_shape(sizes, spread, call.sizes)
    outside = [1, *itertools.accumulate(shape, operator.mul)]
    starts: list[list[tuple[Hashable, int]]] = [[] for _ in shape]
    placed = set()
    for label in split:
        outer = math.prod(sizes[:label])
        for dim, size in enumerate(shape):
            if size == 1:  # it takes a split that leaves everything on the first rank
                fits = outside[dim] == outer and part[label] == sizes[label] and not starts[dim]
            else:
                within = outside[dim] <= outer < outside[dim + 1]
                fits = within and not (outer % outside[dim] or outside[dim + 1] % outer)
            if fits:
                starts[dim].append((label, outer // outside[dim]))
                placed.add(label)
                break

    def factors(begun: list[tuple[Hashable, int]], size: int) -> list[Factor]:
        edges = itertools.pairwise([(None, 1), *begun, (None, size)])
        found = [Factor(label, end // start) for (label, start), (_, end) in edges]
        return found[1:] if begun and found[0].size == 1 else found

    at = itertools.count()
    old = [
        [Factor(label if (label := next(at)) in placed else None, size) for size in dim]
        for dim in factors_of(x.shape, x.spread)
    ]
    return _rearranging(call, Labels({x: old}, [list(map(factors, starts, shape))]))


@rule("squeeze squeeze_copy")
def _squeeze(call: OpCall) -> Labels:
    """The dimensions are named, since a part may have length 1 where the whole has not."""
    x = call.first
    asked = () if call["dim"] == [] else dims_of(call["dim"], x.ndim)
    dims = sorted(dim for dim in asked if x.shape[dim] == 1)
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    labels = (
        _reshaped(call)
        if is_split(x.spread, dims)
        else _rearranging(
            call, Labels({x: [d if d in kept else None for d in range(x.ndim)]}, [kept])
        )
    )
    labels.op = getattr(call.op.overloadpacket, "dims_out" if call.outs else "dims")
    labels.replaced = {"dim": dims}
    return labels


@rule("unsqueeze unsqueeze_copy stack")
def _new_dimension(call: OpCall) -> Labels:
    ndim = len(call.result.shape)
    return _rearranging(call, along(call, dims_of(call["dim"], ndim), ndim))


@rule("expand expand_copy")
def _expand(call: OpCall) -> Labels:
    dims = broadcast(call.first, call.result.shape)
    result = [dim if dim in dims else None for dim in range(len(call.result.shape))]
    return Labels({call.first: dims}, [result], sized_by="size")


@rule("repeat")
def _repeat(call: OpCall) -> Labels:
    labels = _expand(call)
    labels.sized_by = None
    return labels


@rule("""
    unbind unbind_copy split split_copy split_with_sizes split_with_sizes_copy unsafe_split
    unsafe_split_with_sizes narrow_copy slice_scatter
""")
def _cut(call: OpCall) -> Labels | None:
    if not any(call.results):
        return None
    ndim = call.first.ndim
    return _rearranging(call, along(call, dims_of(call["dim"], ndim), ndim))


@rule("select select_copy slice slice_copy")
def _slice(call: OpCall) -> Labels | Composition | None:
    """Looks up a few positions of a split dimension. A loop would otherwise gather it each time."""
    x, dim, shape = call.first, call["dim"], call.result.shape
    if shape == x.shape and call["step"] == 1:  # such bounds take everything of a part too
        return _same(call)
    few = "select" in call.name or 0 < _FEW * shape[dim] <= x.shape[dim]
    if not (few and x.meta.numel and is_split(x.spread, [dim % x.ndim])):
        return _cut(call)

    def compose(parts: Parts, given: Named) -> torch.Tensor:
        tensor: torch.Tensor = given["self"]
        every = range(x.shape[dim])
        if "index" in given:
            index = torch.full((1,), every[given["index"]], device=tensor.device)
            return tensor.index_select(dim, index).squeeze(dim)
        taken = every[given["start"] : given["end"] : given["step"]]
        index = torch.arange(taken.start, taken.stop, taken.step, device=tensor.device)
        return tensor.index_select(dim, index)

    return compose


@rule("select_scatter")
def _select_scatter(call: OpCall) -> Labels | Composition | None:
    x, dim = call.first, call["dim"] % call.first.ndim
    if not is_split(x.spread, [dim]):
        return _cut(call)

    def compose(parts: Parts, given: Named) -> torch.Tensor:
        tensor, size = given["self"], x.shape[dim]
        chosen = torch.arange(size, device=tensor.device) == given["index"] % size
        values = given["src"].to(tensor.dtype).unsqueeze(dim)
        return torch.where(chosen.view(-1, *[1] * (x.ndim - dim - 1)), values, tensor)

    return compose


@rule("select_backward slice_backward")
def _uncut(call: OpCall) -> Labels:
    ndim = len(call.result.shape)
    whole = call.result.shape == call.first.shape and call["step"] == 1
    labels = along(call, () if whole else dims_of(call["dim"], ndim), ndim)
    labels.linear, labels.sized_by = call.inputs, "input_sizes"
    return labels


@rule("cat")
def _cat(call: OpCall) -> Labels:
    ndim = len(call.result.shape)
    joined = [x for x in call.inputs if x.shape != (0,)]  # torch skips these, whatever the shape
    labels = along(call, dims_of(call["dim"], ndim), ndim, joined)
    labels.linear = keeps_sums(joined, call.result)
    return labels


@rule("flip roll rot90")
def _reorder(call: OpCall) -> Labels:
    ndim = call.first.ndim
    return _rearranging(call, along(call, dims_of(call["dims"], ndim), ndim))


@rule("tril triu")
def _triangle(call: OpCall) -> Labels:
    return along(call, dims_of((-2, -1), call.first.ndim), call.first.ndim)


@rule("constant_pad_nd")
def _pad(call: OpCall) -> Labels:
    ndim = call.first.ndim
    return along(call, {ndim - 1 - at // 2 for at, n in enumerate(call["pad"]) if n}, ndim)


@rule("unfold unfold_copy")
def _unfold(call: OpCall) -> Labels:
    cut = dims_of(call["dimension"], call.first.ndim)
    dims = [None if dim in cut else dim for dim in range(call.first.ndim)]
    return Labels({call.first: dims}, [dims])


@rule("unfold_backward")
def _fold(call: OpCall) -> Labels:
    ndim = len(call.result.shape)
    dims = [None if dim in dims_of(call["dim"], ndim) else dim for dim in range(ndim)]
    return Labels({call.first: dims}, [dims], sized_by="input_sizes")


@rule("diagonal diagonal_copy diagonal_scatter diagonal_backward diag_embed")
def _diagonal(call: OpCall) -> Labels:
    """The diagonal's own dimension comes after the others."""
    ndim = max(len(call.result.shape), *(x.ndim for x in call.inputs))
    square = dims_of((call["dim1"], call["dim2"]), ndim)
    full = [None if dim in square else dim for dim in range(ndim)]
    dims: dict[int, Dims] = {ndim: full, ndim - 1: [dim for dim in full if dim is not None]}
    return Labels(
        {x: dims[x.ndim] for x in call.inputs},
        [dims[len(call.result.shape)]],
        sized_by="input_sizes" if call["input_sizes"] else None,
    )
