"""Ops that read or write at indices."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import torch

from amonarch.sharding.rules.calls import Named, OpCall, dims_of, is_split
from amonarch.sharding.rules.labels import Labels, solve
from amonarch.sharding.rules.strategies import OnParts, Operand, Parts
from amonarch.sharding.rules.table import Recipe, along, broadcast, on_parts, rule

aten = torch.ops.aten
#: The label of the dimension that indices point into.
INDEXED = "indexed"


def localized(
    index: torch.Tensor, start: torch.Tensor, length: int, size: int, absent: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices into a part, with `absent` for those of other ranks, and where those are.

    One that is outside the whole stays as it is, so that the kernel still reports it.
    """
    index = index.long()
    local = index - start
    valid = (index >= 0) & (index < size)
    others = valid & ((local < 0) | (local >= length))
    return torch.where(valid, local, index).masked_fill_(others, absent), others


def _looked_up(
    call: OpCall,
    labels: Labels,
    dim: int,
    look: Callable[[Named, Callable[[torch.Tensor], torch.Tensor]], torch.Tensor],
    trailing: int,
) -> OnParts | Recipe:
    """Where the table is split along `dim`, each rank gives the entries it has, and zero else.

    `look` runs the op on parts, given a function that makes the indices into `dim` the rank's own.
    In the result, `trailing` dimensions come after those of the indices.
    """
    table, shape = call.first, call.result.shape
    labels.fills, labels.once = {**dict.fromkeys(call.inputs, 0), table: None}, [INDEXED]
    labels.reduction = "max" if table.meta.dtype is torch.bool else "sum"
    plan = solve(call, labels)
    if not is_split(plan.inputs[0], [dim]):
        return plan
    name = "weight" if call.name == "embedding" else "self"

    def recipe(parts: Parts, given: Named) -> torch.Tensor:
        held, masks = on_parts(parts, call, plan, given), []
        start = parts.offset(parts.join(held[name], plan.inputs[0], table.shape), dim)

        def own(index: torch.Tensor) -> torch.Tensor:
            local, others = localized(index, start, held[name].shape[dim], table.shape[dim], 0)
            masks.append(others.view((*others.shape, *[1] * trailing)))
            return local

        # Adding minus zero changes no value, not even a zero's sign.
        found = look(held, own).masked_fill_(masks[0], -0.0)
        return parts.join(found, plan.outputs[0], shape)

    return recipe


@rule("embedding")
def _embedding(call: OpCall) -> OnParts | Recipe | None:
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
def _index_select(call: OpCall) -> OnParts | Recipe | None:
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
    )


@rule("gather")
def _gather(call: OpCall) -> OnParts | Recipe | None:
    x, index = call.inputs
    if x.ndim != index.ndim or not x.ndim:
        return None
    dim = call["dim"] % x.ndim
    dims = [d if d == dim or x.shape[d] == index.shape[d] else None for d in range(x.ndim)]
    labels = Labels({x: [INDEXED if d == dim else d for d in dims], index: dims}, [dims])
    return _looked_up(call, labels, dim, lambda a, own: a["self"].gather(dim, own(a["index"])), 0)


@rule("scatter scatter_add scatter_reduce")
def _scatter(call: OpCall) -> Labels | None:
    x, index, ndim = call.first, call["index"], call.first.ndim
    if any(each.ndim != ndim for each in call.inputs):
        return None
    dims = dims_of(call["dim"], ndim)
    labels = along(call, dims, ndim)
    if call.name == "scatter_add" and index.shape == call["src"].shape and _adds(x):
        given = [d if d in dims else label for d, label in enumerate(labels.inputs[index])]
        labels.inputs, labels.addends = {**labels.inputs, index: given, call["src"]: given}, [x]
    return labels


def _adds(x: Operand) -> bool:
    return x.meta.dtype is not torch.bool and x.meta.numel > 0


@rule("index_add index_copy index_reduce index_fill")
def _at_index(call: OpCall) -> Labels | None:
    x, index, sources = call.first, call["index"], call.operands_named("source")
    if not x.ndim or any(source.ndim != x.ndim for source in sources):
        return None
    dim = call["dim"] % x.ndim
    labels = along(call, [dim], x.ndim, [x, *sources])
    if call.name == "index_add" and index.ndim and _adds(x):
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
def _index(call: OpCall) -> Labels | OnParts | Recipe | None:
    x, indices = call.first, call.operands_named("indices")
    if _masks(call) or not indices or not x.meta.numel:
        return None
    inputs, result, _ = _advanced(call)
    split = [dim for dim in range(x.ndim) if inputs[x][dim] is None and is_split(x.spread, [dim])]
    if not split:
        return Labels(inputs, [result], fills=dict.fromkeys(indices, 0))
    dim, size = split[0], x.shape[split[0]]
    inputs[x] = [INDEXED if at == dim else label for at, label in enumerate(inputs[x])]
    picked = [at + 1 for at, label in enumerate(result) if isinstance(label, str)]

    def look(held: Named, own: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        every = list(held["indices"])
        from_end = (every[dim] < 0) & (every[dim] >= -size)
        every[dim] = own(every[dim].add(from_end, alpha=size))
        found: torch.Tensor = aten.index.Tensor(held["self"], every)
        return found

    return _looked_up(
        call, Labels(inputs, [result]), dim, look, len(result) - max(picked, default=len(result))
    )


@rule("index_put _index_put_impl _unsafe_index_put")
def _index_put(call: OpCall) -> Labels | None:
    x, indices, values = call.first, call.operands_named("indices"), call["values"]
    if not indices or not x.meta.numel or not isinstance(values, Operand):
        return None
    if _masks(call):
        if len(call["indices"]) > 1 or values.ndim:
            return None
        return Labels({x: range(x.ndim), indices[0]: range(indices[0].ndim)}, [range(x.ndim)])
    inputs, selected, shape = _advanced(call)
    inputs[values] = given = broadcast(values, shape, selected)
    # Indices can be split only for a sum, in which the padding's values are zero.
    summed = {label for label in given if call["accumulate"] and _adds(x)} | {*inputs[x]}
    inputs = {t: [label if label in summed else None for label in d] for t, d in inputs.items()}
    return Labels(inputs, [inputs[x]], fills=dict.fromkeys(indices, 0), addends=[x])


@rule("bucketize isin")
def _each_against_all(call: OpCall) -> Labels:
    dims = range(len(call.result.shape))
    return Labels(dict.fromkeys(call.operands_named("self", "elements"), dims), [dims])
