"""Ops that read or write at indices."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import torch

from amonarch.handles.spread import Split
from amonarch.sharding.rules.calls import Named, Question, dims_of
from amonarch.sharding.rules.labels import Labels, solve
from amonarch.sharding.rules.strategies import OnParts, Operand, Parts
from amonarch.sharding.rules.table import Recipe, along, broadcast, parts_under, rule

aten = torch.ops.aten
#: The label of the dimension that indices point into.
INDEXED = "indexed"


def splits(plan: OnParts, at: int, dim: int) -> bool:
    return any(isinstance(r, Split) and r.dim == dim for r in plan.inputs[at])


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
    call: Question,
    labels: Labels,
    dim: int,
    look: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    shown: Callable[[torch.Tensor], torch.Tensor],
) -> OnParts | Recipe:
    """Where the table is split along `dim`, each rank gives the entries it has, and zero else.

    `shown` views a tensor of the indices' shape so that it broadcasts to the result.
    """
    table, index = call.inputs
    labels.fills, labels.once = {index: 0, table: None}, [INDEXED]
    labels.reduction = "max" if table.meta.dtype is torch.bool else "sum"
    plan, shape = solve(call, labels), call.result.shape
    if not splits(plan, 0, dim):
        return plan
    names = ("weight", "indices") if call.name == "embedding" else ("self", "index")

    def recipe(parts: Parts, given: Named) -> torch.Tensor:
        whole = given[names[0]]
        part, indices = parts_under(parts, plan, whole, given[names[1]])
        start = parts.offset(parts.join(part, plan.inputs[0], whole.shape), dim)
        local, others = localized(indices, start, part.shape[dim], whole.shape[dim], 0)
        # Adding minus zero changes no value, not even a zero's sign.
        found = look(part, local).masked_fill_(shown(others), -0.0)
        return parts.join(found, plan.outputs[0], shape)

    return recipe


@rule("embedding")
def _embedding(call: Question) -> OnParts | Recipe | None:
    weight, indices = call.inputs
    rows = range(indices.ndim)
    labels = Labels({weight: [INDEXED, "width"], indices: rows}, [[*rows, "width"]])
    return _looked_up(call, labels, 0, aten.embedding.default, lambda mask: mask.unsqueeze(-1))


@rule("embedding_dense_backward")
def _embedding_backward(call: Question) -> Labels:
    gradient, indices = call.inputs
    rows = [None] * indices.ndim if call["scale_grad_by_freq"] else range(indices.ndim)
    inputs = {gradient: [*rows, "width"], indices: rows}
    return Labels(inputs, [[None, "width"]], fills={indices: 0}, linear=[gradient])


def _replacing(ndim: int, dim: int, label: Hashable) -> list[Hashable]:
    return [label if each == dim else each for each in range(ndim)]


@rule("index_select")
def _index_select(call: Question) -> OnParts | Recipe | None:
    x, index = call.inputs
    if not x.ndim:
        return None
    dim = call["dim"] % x.ndim
    result = _replacing(x.ndim, dim, dim if index.ndim else None)
    labels = Labels({x: _replacing(x.ndim, dim, INDEXED), index: [dim]}, [result])
    shape = [-1] + [1] * (x.ndim - dim - 1)
    return _looked_up(
        call, labels, dim, lambda t, i: t.index_select(dim, i), lambda m: m.view(shape)
    )


@rule("gather")
def _gather(call: Question) -> OnParts | Recipe | None:
    x, index = call.inputs
    if x.ndim != index.ndim or not x.ndim:
        return None
    dim = call["dim"] % x.ndim
    dims = [d if d == dim or x.shape[d] == index.shape[d] else None for d in range(x.ndim)]
    labels = Labels({x: [INDEXED if d == dim else d for d in dims], index: dims}, [dims])
    return _looked_up(call, labels, dim, lambda t, i: t.gather(dim, i), lambda mask: mask)


@rule("scatter scatter_add scatter_reduce")
def _scatter(call: Question) -> Labels | None:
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
def _at_index(call: Question) -> Labels | None:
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
    call: Question,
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


def _masks(call: Question) -> list[Operand]:
    return [x for x in call.operands_named("indices") if x.meta.dtype in (torch.bool, torch.uint8)]


@rule("index _unsafe_index")
def _index(call: Question) -> Labels | None:
    indices = call.operands_named("indices")
    if _masks(call) or not indices or not call.first.meta.numel:
        return None
    inputs, result, _ = _advanced(call)
    return Labels(inputs, [result], fills=dict.fromkeys(indices, 0))


@rule("index_put _index_put_impl _unsafe_index_put")
def _index_put(call: Question) -> Labels | None:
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
def _each_against_all(call: Question) -> Labels:
    dims = range(len(call.result.shape))
    return Labels(dict.fromkeys(call.operands_named("self", "elements"), dims), [dims])
