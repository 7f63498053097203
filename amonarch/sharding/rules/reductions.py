"""Reductions, scans and sorts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from amonarch.handles.spread import Copies, Partial, Split, Spread, is_global
from amonarch.sharding.rules.calls import Named, OpCall, dims_of, is_split
from amonarch.sharding.rules.common import along, keeps_sums, precise
from amonarch.sharding.rules.labels import Labels, solve
from amonarch.sharding.rules.strategies import Parts
from amonarch.sharding.rules.table import Composition, Rule, rule

aten = torch.ops.aten

_REDUCTIONS = {
    **dict.fromkeys(("sum", "nansum", "count_nonzero"), "sum"),
    **dict.fromkeys(("amax", "max", "any", "_is_any_true"), "max"),
    **dict.fromkeys(("amin", "min", "all", "_is_all_true"), "min"),
    "prod": "prod",
}


def _dims(call: OpCall) -> set[int]:
    if call["dim"] == [] and call.name in ("any", "all"):
        return set()
    return dims_of(call["dim"], call.first.ndim)


def _extreme(reduction: str, dtype: torch.dtype) -> float:
    """The padding that changes no maximum, or no minimum."""
    if dtype.is_floating_point:
        return -math.inf if reduction == "max" else math.inf
    if dtype is torch.bool:
        return reduction == "min"
    return torch.iinfo(dtype).min if reduction == "max" else torch.iinfo(dtype).max


@rule("""
    cumsum cumprod cummax cummin logcumsumexp _logcumsumexp sort topk kthvalue median nanmedian
    mode norm glu glu_backward _fft_c2c _fft_c2r _fft_r2c
""")
def _along(call: OpCall) -> Labels:
    return along(call, _dims(call), call.first.ndim)


@rule("multinomial")
def _multinomial(call: OpCall) -> Labels:
    labels = along(call, [call.first.ndim - 1], call.first.ndim)
    labels.fills = {call.first: 1}
    return labels


def _reducing(call: OpCall, reduction: str) -> Labels:
    labels = _along(call)
    labels.inputs, labels.reduction = {call.first: range(call.first.ndim)}, reduction
    if reduction in ("sum", "prod") or "any" in call.name or "all" in call.name:
        labels.neutral = int(reduction in ("prod", "min"))
    else:
        labels.neutral = _extreme(reduction, call.first.meta.dtype)
    return labels


@rule(" ".join(_REDUCTIONS))
def _reduce(call: OpCall) -> Labels | Composition | None:
    if len(call.inputs) > 1:
        return None
    if len(call.results) > 1:
        return _position(call)
    reduction = _REDUCTIONS[call.name]
    if not call.first.meta.numel or (
        call.result.dtype is torch.bool and reduction in ("sum", "prod")
    ):
        return _along(call)
    labels = _reducing(call, reduction)
    if call.name == "sum":
        labels.linear = keeps_sums(call.inputs, call.result)
    return labels


@rule("argmax argmin")
def _position(call: OpCall) -> Labels | Composition:
    """Each rank finds its best. The first of those that equal the best of all wins."""
    x, dims = call.first, _dims(call)
    if len(dims) != 1 or not is_split(x.spread, dims) or not x.meta.numel:
        return _along(call)
    (dim,), reduction, shape = dims, call.name.removeprefix("arg"), call.result.shape
    labels = _reducing(call, reduction)
    labels.once = dims
    plan = solve(call, labels)
    if plan.inputs[0] != x.spread:
        return _along(call)
    spread, both = plan.outputs[0], len(call.results) > 1
    resolved = tuple(Copies.EQUAL if isinstance(r, Partial) else r for r in spread)
    first = tuple(Partial("min") if isinstance(r, Partial) else r for r in spread)

    def compose(parts: Parts, given: Named) -> object:
        part = parts.of(given["self"], plan.inputs[0], plan.fills[0])
        values, indices = getattr(part, reduction)(dim, given["keepdim"])
        best = parts.join(values.clone(), spread, shape)
        target = parts.of(best, resolved)
        lost = (values != target) & (values == values)
        indices = (indices + parts.offset(given["self"], dim)).masked_fill(lost, x.shape[dim])
        position = parts.join(indices, first, shape)
        return (best, position) if both else position

    return compose


def _across_ranks(function: Callable[[torch.Tensor, list[int], Named], object]) -> Rule:
    """The rule of a reduction that is made of simpler ones where it crosses a split."""

    def its_rule(call: OpCall) -> Labels | Composition:
        dims = sorted(_dims(call))
        if not is_split(call.first.spread, dims) or not call.first.meta.numel:
            labels = _along(call)
            if call.name == "mean":
                labels.linear = keeps_sums(call.inputs, call.result)
            return labels

        def compose(parts: Parts, given: Named) -> object:
            x = given["self"]
            x = x if given.get("dtype") is None else x.to(given["dtype"])
            return function(x, dims, {"keepdim": False, **given})

        return compose

    return its_rule


def _count(x: torch.Tensor, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


@rule("mean")
@_across_ranks
def _mean(x: torch.Tensor, dims: list[int], given: Named) -> torch.Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return x.sum(dims, given["keepdim"], dtype=wide) / _count(x, dims)


def _moments(x: torch.Tensor, dims: list[int], given: Named) -> tuple[torch.Tensor, torch.Tensor]:
    x, correction = precise(x), 1 if given.get("correction") is None else given["correction"]
    mean = x.mean(dims, keepdim=True)
    squares = (x - mean).abs().square().sum(dims, given["keepdim"])
    return squares / max(_count(x, dims) - correction, 0), mean.view(squares.shape)


def _deviation(x: torch.Tensor, dims: list[int], given: Named) -> tuple[torch.Tensor, torch.Tensor]:
    variance, mean = _moments(x, dims, given)
    return variance.sqrt(), mean


rule("var_mean")(_across_ranks(_moments))
rule("std_mean")(_across_ranks(_deviation))
rule("var")(_across_ranks(lambda *call: _moments(*call)[0]))
rule("std")(_across_ranks(lambda *call: _deviation(*call)[0]))


@rule("aminmax")
@_across_ranks
def _aminmax(x: torch.Tensor, dims: list[int], given: Named) -> object:
    return x.amin(dims, given["keepdim"]), x.amax(dims, given["keepdim"])


@rule("logsumexp")
@_across_ranks
def _logsumexp(x: torch.Tensor, dims: list[int], given: Named) -> torch.Tensor:
    x = precise(x)
    top = x.real.amax(dims, keepdim=True).nan_to_num(0, 0, 0)
    total = (x - top).exp().sum(dims, given["keepdim"])
    return total.log() + top.view(total.shape)


@rule("linalg_vector_norm")
@_across_ranks
def _vector_norm(x: torch.Tensor, dims: list[int], given: Named) -> torch.Tensor:
    x, order, keep = precise(x).abs(), given["ord"], given["keepdim"]
    if math.isinf(order):
        return x.amax(dims, keep) if order > 0 else x.amin(dims, keep)
    return (x != 0).sum(dims, keep) if order == 0 else x.pow(order).sum(dims, keep).pow(1 / order)


@rule("_foreach_norm")
def _norms(call: OpCall) -> Composition | None:
    """One collective serves all the tensors that are split along the same mesh dimensions."""
    if not any(is_global(x.spread) for x in call.inputs):
        return None
    groups: dict[tuple[tuple[bool, ...], torch.dtype, str], list[tuple[int, Spread]]] = {}
    for at, x in enumerate(call.inputs):
        spread = tuple(r if isinstance(r, Split) else Copies.EQUAL for r in x.spread)
        split = tuple(isinstance(relation, Split) for relation in spread)
        groups.setdefault((split, x.meta.dtype, x.meta.device), []).append((at, spread))

    def compose(parts: Parts, given: Named) -> list[torch.Tensor]:
        tensors, order, norms = given["self"], given["ord"], dict[int, torch.Tensor]()
        reduction = "sum" if math.isfinite(order) else "max" if order > 0 else "min"
        power = order if math.isfinite(order) and order else 1
        for (split, dtype, _), members in groups.items():
            held = [parts.of(tensors[at], s, math.inf if order < 0 else 0) for at, s in members]
            wide = torch.promote_types(given.get("dtype") or dtype, torch.float32)
            each = torch.stack(aten._foreach_norm.Scalar(held, order, wide))
            pending = tuple(Partial(reduction) if s else Copies.EQUAL for s in split)
            total = parts.join(each.pow(power), pending, each.shape).pow(1 / power)
            total = total.to((given.get("dtype") or dtype).to_real())
            norms.update(zip((at for at, _ in members), total.unbind(), strict=True))
        return [norms[at] for at in range(len(tensors))]

    return compose
