"""Ops that read or write at indices."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import torch

from amonarch.handles.spread import Partial, Split, Spread
from amonarch.sharding.rules.calls import Named, OpCall, dims_of, is_split
from amonarch.sharding.rules.common import along, broadcast, on_parts
from amonarch.sharding.rules.labels import Labels, solve
from amonarch.sharding.rules.strategies import Operand, Parts
from amonarch.sharding.rules.table import Composition, rule

aten = torch.ops.aten
#: The label of the dimension that indices point into.
INDEXED = "indexed"


def localized(
    index: torch.Tensor, start: torch.Tensor, length: int, size: int, absent: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices into a part, with `absent` for those of other ranks, and where those are.

    One that is outside the whole stays as it is, so that the kernel still reports it.
    """
    index = index.to(start.device, torch.int64)
    local = index - start
    valid = (index >= 0) & (index < size)
    others = valid & ((local < 0) | (local >= length))
    return torch.where(valid, local, index).masked_fill_(others, absent), others


def _checked(call: OpCall, index: torch.Tensor, dim: int) -> torch.Tensor:
    """The same positions, counted from the start. It fails if one is outside the whole.

    The op's own kernel sees only a part, and would quote that part's size. So the indices first
    look up zeros in a stand-in of the whole's length, which takes no memory.
    """
    size, ones = call.first.shape[dim], [1] * dim
    zeros, flat = index.new_zeros(()).expand(*ones, size), index.long().reshape(-1)
    if call["indices"] is not None or call.name == "index_fill":  # which may count from the end
        found = aten.index.Tensor(zeros, [*[None] * dim, flat])
        return (index.long() + found.view(index.shape)) % size
    if call.name.startswith("index_"):
        return index + zeros.index_select(dim, flat).view(index.shape)
    return index + zeros.gather(dim, flat.view(*ones, flat.numel())).view(index.shape)


def _dealt(call: OpCall, spread: Spread, dim: int | None) -> Spread:
    """Rows that are picked from a split batch are a split batch, along the result's `dim`.

    If they were summed whole, every rank would go on to do the work of all.
    """
    if dim is None or call.first.parameter or is_split(spread, [dim]):
        return spread
    return tuple(
        Split(dim) if isinstance(now, Partial) and 1 < ranks <= call.result.shape[dim] else now
        for now, ranks in zip(spread, call.sizes, strict=True)
    )


def _looked_up(
    call: OpCall,
    labels: Labels,
    dim: int,
    look: Callable[[Named, Callable[[torch.Tensor], torch.Tensor]], torch.Tensor],
    trailing: int,
    rows: int | None = None,
) -> Labels | Composition:
    """Where the table is split along `dim`, each rank gives the entries it has, and zero else.

    `look` runs the op on parts, given a function that makes the indices into `dim` the rank's own.
    In the result, `trailing` dimensions come after those of the indices. If there are any, the
    indices pick whole rows, and `rows` may name the result's dimension that counts them.
    """
    table, shape = call.first, call.result.shape
    labels.fills, labels.once = {**dict.fromkeys(call.inputs, 0), table: None}, [INDEXED]
    labels.reduction = "max" if table.meta.dtype is torch.bool else "sum"
    plan = solve(call, labels)
    if not is_split(plan.inputs[0], [dim]):
        return labels
    name = "weight" if call.name == "embedding" else "self"
    dealt = _dealt(call, plan.outputs[0], rows if trailing else None)

    def compose(parts: Parts, given: Named) -> torch.Tensor:
        held, masks = on_parts(parts, call, plan, given), []
        start = parts.offset(parts.join(held[name], plan.inputs[0], table.shape), dim)

        def own(index: torch.Tensor) -> torch.Tensor:
            if call.name != "embedding":  # whose error quotes no size
                index = _checked(call, index, dim)
            local, others = localized(index, start, held[name].shape[dim], table.shape[dim], 0)
            masks.append(others.view((*others.shape, *[1] * trailing)))
            return local

        # Adding minus zero changes no value, not even a zero's sign.
        found = look(held, own).masked_fill_(masks[0], -0.0)
        result = parts.join(found, plan.outputs[0], shape)
        if dealt == plan.outputs[0]:
            return result
        return parts.join(parts.of(result, dealt), dealt, shape)

    return compose


def _written_at(call: OpCall, labels: Labels, dim: int, adds: bool = False) -> Composition | None:
    """Where the target is split along `dim`, each rank makes the writes that fall in its part.

    The others go to a spare position after the part's end. `labels` leave `dim` and the list of
    writes whole. If the op `adds`, the ranks can instead add up their own writes to the whole
    target, which is left to the caller where that moves less.
    """
    x = call.first
    if call.outs or not x.meta.numel or not is_split(x.spread, [dim]):
        return None
    split = [each for each in call.inputs[1:] if is_split(each.spread, range(each.ndim))]
    if adds and sum(each.meta.nbytes for each in split) >= x.meta.nbytes:
        return None
    dims = [INDEXED if at == dim else label for at, label in enumerate(labels.inputs[x])]
    fills = dict.fromkeys(call.operands_named("index", "indices"), 0)
    plan = solve(call, Labels({**labels.inputs, x: dims}, [dims], fills=fills, once=[INDEXED]))
    if not is_split(plan.inputs[0], [dim]):
        return None

    def compose(parts: Parts, given: Named) -> torch.Tensor:
        held = dict(on_parts(parts, call, plan, given))
        part, length = held["self"], held["self"].shape[dim]
        start = parts.offset(parts.join(part, plan.inputs[0], x.shape), dim)

        def own(index: torch.Tensor) -> torch.Tensor:
            return localized(_checked(call, index, dim), start, length, x.shape[dim], length)[0]

        if "indices" in held:
            held["indices"] = [own(i) if at == dim else i for at, i in enumerate(held["indices"])]
        else:
            held["index"] = own(held["index"])
        held["self"] = torch.cat([part, part.narrow(dim, 0, 1)], dim)
        result = parts.join(call.op(**held).narrow(dim, 0, length), plan.outputs[0], x.shape)
        return given["self"].copy_(result) if call.written else result

    return compose


@rule("embedding")
def _embedding(call: OpCall) -> Labels | Composition | None:
    weight, indices = call.inputs
    rows = range(indices.ndim)
    labels = Labels({weight: [INDEXED, "width"], indices: rows}, [[*rows, "width"]])
    return _looked_up(
        call, labels, 0, lambda a, own: aten.embedding(a["weight"], own(a["indices"])), 1
    )


@rule("embedding_dense_backward")
def _embedding_backward(call: OpCall) -> Labels:
    gradient, indices = call.inputs
    rows = [None] * indices.ndim if call["scale_grad_by_freq"] else range(indices.ndim)
    inputs = {gradient: [*rows, "width"], indices: rows}
    return Labels(inputs, [[None, "width"]], fills={indices: 0}, linear=[gradient])


def _replacing(ndim: int, dim: int, label: Hashable) -> list[Hashable]:
    return [label if each == dim else each for each in range(ndim)]


@rule("index_select")
def _index_select(call: OpCall) -> Labels | Composition | None:
    x, index = call.inputs
    if not x.ndim:
        return None
    dim = call["dim"] % x.ndim
    result = _replacing(x.ndim, dim, dim if index.ndim else None)
    labels = Labels({x: _replacing(x.ndim, dim, INDEXED), index: [dim]}, [result])
    return _looked_up(
        call,
        labels,
        dim,
        lambda a, own: a["self"].index_select(dim, own(a["index"])),
        x.ndim - dim - 1,
        dim,
    )


@rule("gather")
def _gather(call: OpCall) -> Labels | Composition | None:
    x, index = call.inputs
    if x.ndim != index.ndim or not x.ndim:
        return None
    dim = call["dim"] % x.ndim
    dims = [d if d == dim or x.shape[d] == index.shape[d] else None for d in range(x.ndim)]
    labels = Labels({x: [INDEXED if d == dim else d for d in dims], index: dims}, [dims])
    return _looked_up(call, labels, dim, lambda a, own: a["self"].gather(dim, own(a["index"])), 0)


@rule("scatter scatter_add scatter_reduce")
def _scatter(call: OpCall) -> Labels | Composition | None:
    x, index, ndim = call.first, call["index"], call.first.ndim
    if any(each.ndim != ndim for each in call.inputs):
        return None
    dims = dims_of(call["dim"], ndim)
    labels = along(call, dims, ndim)
    adds = call.name == "scatter_add" and index.shape == call["src"].shape and _adds(x)
    if ndim and (written := _written_at(call, labels, call["dim"] % ndim, adds)):
        return written
    if adds:
        given = [d if d in dims else label for d, label in enumerate(labels.inputs[index])]
        labels.inputs, labels.addends = {**labels.inputs, index: given, call["src"]: given}, [x]
    return labels


def _adds(x: Operand) -> bool:
    return x.meta.dtype is not torch.bool and x.meta.numel > 0


@rule("index_add index_copy index_reduce index_fill")
def _at_index(call: OpCall) -> Labels | Composition | None:
    x, index, sources = call.first, call["index"], call.operands_named("source")
    if not x.ndim or any(source.ndim != x.ndim for source in sources):
        return None
    dim = call["dim"] % x.ndim
    labels = along(call, [dim], x.ndim, [x, *sources])
    adds = call.name == "index_add" and index.ndim > 0 and _adds(x)
    if written := _written_at(call, labels, dim, adds):
        return written
    if adds:
        labels.inputs = {**labels.inputs, index: [dim], sources[0]: range(x.ndim)}
        labels.addends = [x]
    return labels


def _advanced(
    call: OpCall,
) -> tuple[dict[Operand, Sequence[Hashable]], list[Hashable], list[int]]:
    """The labels of a tensor and its integer indices; those of what they select, and its shape."""
    x, indices = call.first, call["indices"]
    used = [dim for dim, index in enumerate(indices) if index is not None]
    shape = torch.broadcast_shapes(*(indices[dim].shape for dim in used))
    picked = [f"picked {dim}" for dim in range(len(shape))]
    inputs: dict[Operand, Sequence[Hashable]] = {
        indices[dim]: broadcast(indices[dim], shape, picked) for dim in used
    }
    inputs[x] = [None if dim in used else dim for dim in range(x.ndim)]
    kept = [dim for dim in range(x.ndim) if dim not in used]
    at = used[0] if used[-1] - used[0] == len(used) - 1 else 0
    sizes = [x.shape[dim] for dim in kept]
    return inputs, [*kept[:at], *picked, *kept[at:]], [*sizes[:at], *shape, *sizes[at:]]


def _masks(call: OpCall) -> list[Operand]:
    return [x for x in call.operands_named("indices") if x.meta.dtype in (torch.bool, torch.uint8)]


@rule("index _unsafe_index")
def _index(call: OpCall) -> Labels | Composition | None:
    x, indices = call.first, call.operands_named("indices")
    if _masks(call) or not indices or not x.meta.numel:
        return None
    inputs, result, _ = _advanced(call)
    split = [dim for dim in range(x.ndim) if inputs[x][dim] is None and is_split(x.spread, [dim])]
    if not split:
        return Labels(inputs, [result], fills=dict.fromkeys(indices, 0))
    dim = split[0]
    inputs[x] = [INDEXED if at == dim else label for at, label in enumerate(inputs[x])]
    picked = [at + 1 for at, label in enumerate(result) if isinstance(label, str)]

    def look(held: Named, own: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        every = list(held["indices"])
        every[dim] = own(every[dim])
        found: torch.Tensor = aten.index.Tensor(held["self"], every)
        return found

    trailing, rows = len(result) - max(picked, default=len(result)), min(picked, default=0) - 1
    return _looked_up(call, Labels(inputs, [result]), dim, look, trailing, rows)


@rule("index_put _index_put_impl _unsafe_index_put")
def _index_put(call: OpCall) -> Labels | Composition | None:
    x, indices, values = call.first, call.operands_named("indices"), call["values"]
    if not indices or not x.meta.numel or not isinstance(values, Operand):
        return None
    if _masks(call):
        if len(call["indices"]) > 1 or values.ndim:
            return None
        return Labels({x: range(x.ndim), indices[0]: range(indices[0].ndim)}, [range(x.ndim)])
    inputs, selected, shape = _advanced(call)
    inputs[values] = given = broadcast(values, shape, selected)
    adds = call["accumulate"] and _adds(x)

    def splitting(some: set[Hashable]) -> Labels:
        dims = {t: [label if label in some else None for label in d] for t, d in inputs.items()}
        return Labels(dims, [dims[x]], fills=dict.fromkeys(indices, 0), addends=[x])

    split = [dim for dim in range(x.ndim) if inputs[x][dim] is None and is_split(x.spread, [dim])]
    if split and (written := _written_at(call, splitting({*inputs[x]}), split[0], adds)):
        return written
    # Indices can be split only for a sum, in which the padding's values are zero.
    return splitting({*inputs[x], *(given if adds else ())})


@rule("bucketize isin")
def _each_against_all(call: OpCall) -> Labels:
    dims = range(len(call.result.shape))
    return Labels(dict.fromkeys(call.operands_named("self", "elements"), dims), [dims])
