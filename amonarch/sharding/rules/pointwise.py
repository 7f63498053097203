"""Ops that treat each element alone, one tensor at a time or in lists, and those that fill one."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import torch

from amonarch.handles.spread import Copies, Partial, Split
from amonarch.sharding.rules.calls import OpCall, operands_in
from amonarch.sharding.rules.common import broadcast, keeps_sums
from amonarch.sharding.rules.labels import Labels, solve_each
from amonarch.sharding.rules.strategies import OnParts, Operand
from amonarch.sharding.rules.table import Rule, rule

# Padding could make these raise, or loop for long. All of them accept a 1 there.
_CHECK_VALUES = {
    *("bernoulli", "normal", "poisson", "binomial", "_standard_gamma", "_standard_gamma_grad"),
    *("binary_cross_entropy", "mvlgamma"),
}
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}


def rule_for(call: OpCall) -> Rule | None:
    """For the ops that are known by a tag or a prefix."""
    if not _is_tagged(call.name.removeprefix("_foreach_")):
        return None
    if call.name.startswith("_foreach_"):
        return in_lists
    return elementwise if any(call.results) else None


@functools.cache
def _is_tagged(name: str) -> bool:
    """Any overload will do, since torch leaves the tag off some variants of an op."""
    ops = getattr(torch.ops.aten, name, None) if name else None
    overloads = ops.overloads() if ops is not None and name not in ("max", "min") else ()
    return any(torch.Tag.pointwise in getattr(ops, each).tags for each in overloads)


def _broadcasting(operands: Sequence[Operand], shape: Sequence[int]) -> Labels:
    return Labels({x: broadcast(x, shape) for x in operands}, [range(len(shape))])


@rule("""
    _to_copy copy fill zero complex polar floor_divide __irshift__ hardswish hardswish_backward
    elu_backward hardshrink_backward hardsigmoid_backward hardtanh_backward leaky_relu_backward
    mish_backward softplus_backward softshrink_backward rrelu_with_noise_backward _prelu_kernel
    _prelu_kernel_backward _add_relu _masked_scale native_dropout _fused_dropout bernoulli normal
    normal_functional uniform random exponential cauchy geometric log_normal poisson binomial
    _standard_gamma _standard_gamma_grad leaky_relu
""")
def elementwise(call: OpCall) -> Labels:
    labels = _broadcasting(call.inputs, call.result.shape)
    if call.name in _CHECK_VALUES or "polynomial" in call.name:
        labels.fills = dict.fromkeys(call.inputs, 1)
    elif call.name in _DIVISIONS and not call.inputs[-1].meta.dtype.is_floating_point:
        labels.fills = dict.fromkeys(call.operands_named("other"), 1)
    if _is_linear(call):
        labels.linear = keeps_sums(call.inputs, call.result)
        labels.scales = call.name in ("mul", "div") or "alpha" in call.kwargs
    return labels


def _is_linear(call: OpCall) -> bool:
    if call.name in ("add", "sub", "copy"):
        return len(call.inputs) == 2
    if call.name in ("mul", "div"):
        by_number = call.inputs == [call["self"]]
        return by_number and call["rounding_mode"] is None
    return call.name in ("clone", "neg", "_to_copy", "zero")


@rule("log_sigmoid_forward log_sigmoid_backward")
def _log_sigmoid(call: OpCall) -> Labels:
    """Its buffer has the input's shape on the CPU, and is empty on a GPU."""
    shape = call["self"].shape
    labels = _broadcasting([x for x in call.inputs if x.shape == shape], shape)
    labels.results = [labels.results[0] if r and r.shape == shape else None for r in call.results]
    return labels


@rule("empty_like zeros_like ones_like full_like rand_like randn_like randint_like")
def _like(call: OpCall) -> Labels | None:
    if call.outs:
        return None
    return Labels(
        {call.first: range(call.first.ndim)}, [range(call.first.ndim)], unread=[call.first]
    )


@rule("new_empty new_zeros new_ones new_full new_empty_strided")
def _new(call: OpCall) -> Labels | None:
    """Any spread would be right. That of the dimensions which look alike is the likeliest use."""
    old, new = call.first.shape, call.result.shape
    if call.outs:
        return None
    alike = [a == b for a, b in zip(old, new, strict=False)]
    if len(old) != len(new):
        alike = list(itertools.takewhile(bool, alike))
    dims = [dim if same and call.result.is_dense else None for dim, same in enumerate(alike)]
    return Labels({call.first: dims}, [dims], unread=[call.first], sized_by="size")


@rule("_foreach_copy _foreach_zero _fused_adam _fused_adamw _fused_sgd _fused_adagrad")
def in_lists(call: OpCall) -> OnParts | None:
    lists = [each for value in call.arguments.values() if isinstance(value, list | tuple)
             if (each := operands_in(value))]  # fmt: skip
    if call.outs or len([r for r in call.results if r]) not in (0, len(lists[0])):
        return None
    groups = []
    for operands in zip(*lists, strict=True):
        shapes = {x.shape for x in operands if x.shape}
        shape = torch.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
        groups.append(_broadcasting(operands, shape))
    return solve_each(call, groups)


@rule("_amp_foreach_non_finite_check_and_unscale")
def _unscale(call: OpCall) -> OnParts | None:
    """Each rank looks at its parts, and all learn whether any found an infinity."""
    if not call.written or call.outs or not call["self"]:
        return None
    groups = [_broadcasting([gradient], gradient.shape) for gradient in call["self"]]
    for labels in groups:
        labels.fills = dict.fromkeys(labels.inputs, 0)
    plan = solve_each(call, groups)
    found = tuple(
        Partial("max") if any(isinstance(r, Split) for r in relations) else Copies.EQUAL
        for relations in zip(*plan.inputs, strict=True)
    )
    wanted = zip(call.operands, plan.inputs, strict=True)
    inputs = tuple(found if x is call["found_inf"] else spread for x, spread in wanted)
    return dataclasses.replace(plan, inputs=inputs)
