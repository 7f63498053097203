"""Losses. A mean is over the whole, so no rank can take it alone."""

from __future__ import annotations

import torch

from amonarch.handles.spread import is_global
from amonarch.sharding.rules.calls import Named, OpCall, is_split
from amonarch.sharding.rules.common import on_parts
from amonarch.sharding.rules.indexing import INDEXED, localized
from amonarch.sharding.rules.labels import Dims, Labels, solve
from amonarch.sharding.rules.pointwise import elementwise
from amonarch.sharding.rules.strategies import Operand, Parts
from amonarch.sharding.rules.table import Composition, rule

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)
#: Stands for `ignore_index` among a part's targets, where that number may be a class's place.
_IGNORED = -(1 << 31)

_ELEMENTWISE = (
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "soft_margin_loss",
    "binary_cross_entropy",
)


@rule("binary_cross_entropy_with_logits")
@rule(" ".join(f"{name} {name}_backward" for name in _ELEMENTWISE))
def _elementwise_loss(call: OpCall) -> Labels | Composition | None:
    backward, reduction = call.name.endswith("_backward"), call["reduction"]
    if not call["self"].meta.numel or call["self"].shape != call["target"].shape:
        return None
    if reduction == _NONE or (backward and reduction == _SUM):
        return elementwise(call)
    op, outs = getattr(aten, call.name).default, call.out_names

    def compose(parts: Parts, given: Named) -> torch.Tensor:
        plain = {name: value for name, value in given.items() if name not in outs}
        each = op(**{**plain, "reduction": _SUM if backward else _NONE})
        if backward:
            return each / each.numel()
        return each.mean() if reduction == _MEAN else each.sum()

    return compose


@rule("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def _negative_log_likelihood(call: OpCall) -> Labels | Composition | None:
    """A rank ignores the targets that are padding, and those whose class is another rank's."""
    x, target, reduction = call["self"], call["target"], call["reduction"]
    if x.ndim < 2 or not x.meta.numel or target.meta.dtype is not torch.int64:
        return None
    backward, rows = call.name.endswith("_backward"), list(range(target.ndim))
    dims = [0, INDEXED, *rows[1:]]
    inputs: dict[Operand, Dims] = {x: dims, target: rows}
    inputs |= {w: [INDEXED] for w in call.operands_named("weight")}
    if backward:
        inputs[call["grad_output"]] = rows
    results = [dims] if backward else [rows, None] if reduction == _NONE else [()]
    fills = {**dict.fromkeys(call.inputs), target: call["ignore_index"]}
    plan = solve(call, labels := Labels(inputs, results, fills=fills, once=[INDEXED]))
    by_class = is_split(plan.inputs[call.operands.index(x)], [1])
    if not by_class and (backward or reduction != _MEAN or not is_global(plan.outputs[0])):
        return labels
    op, shape = getattr(aten, call.name).default, call.result.shape
    whole, spread = call.whole, plan.inputs[call.operands.index(x)]

    def compose(parts: Parts, given: Named) -> object:
        held = dict(on_parts(parts, call, plan, given))
        ignored, _ = held.pop("ignore_index"), held.pop("reduction")
        if by_class:
            start = parts.offset(parts.join(held["self"], spread, x.shape), 1)
            local, _ = localized(held["target"], start, held["self"].shape[1], x.shape[1], _IGNORED)
            held["target"] = local.masked_fill_(held["target"] == ignored, _IGNORED)
            ignored = _IGNORED
        if backward:
            gradient = op(**held, reduction=reduction, ignore_index=ignored)
            return parts.join(gradient, plan.outputs[0], shape)
        if reduction == _NONE:
            losses, unused = op(**held, reduction=_NONE, ignore_index=ignored)
            return parts.join(losses, plan.outputs[0], shape), parts.join(unused, whole, ())
        # Half precision could hold the mean, but neither the sum nor the count.
        if x.meta.dtype.itemsize < 4:
            losses, _ = op(**held, reduction=_NONE, ignore_index=ignored)
            counted, weight = held["target"] != ignored, held["weight"]
            weights = (
                counted if weight is None else weight[held["target"] * counted].where(counted, 0)
            )
            sums = [losses.sum(dtype=torch.float32), weights.sum(dtype=torch.float32)]
        else:
            sums = op(**held, reduction=_SUM, ignore_index=ignored)
        total, weight = parts.of(parts.join(torch.stack(sums), plan.outputs[0], (2,)), whole)
        loss = total / weight if reduction == _MEAN else total.clone()
        return parts.join(loss, whole, ()), parts.join(weight.clone(), whole, ())

    return compose
