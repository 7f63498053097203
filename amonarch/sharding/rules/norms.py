"""Softmax, and the layers that normalize."""

from __future__ import annotations

import dataclasses
import math

import torch

from amonarch.handles.spread import part_shape
from amonarch.sharding.rules.calls import Named, OpCall, dims_of, is_split
from amonarch.sharding.rules.common import along, precise
from amonarch.sharding.rules.labels import Labels, solve
from amonarch.sharding.rules.strategies import OnParts, Parts
from amonarch.sharding.rules.table import Composition, rule

aten = torch.ops.aten


@rule("_softmax _log_softmax _safe_softmax")
def _softmax(call: OpCall) -> Labels | Composition:
    dims, name = dims_of(call["dim"], call.first.ndim), call.name
    if not is_split(call.first.spread, dims) or not call.first.meta.numel:
        return along(call, dims, call.first.ndim)

    def compose(parts: Parts, given: Named) -> torch.Tensor:
        x = given["self"]
        x = precise(x.to(given.get("dtype") or x.dtype))
        top = x.amax(given["dim"], keepdim=True)
        shifted = x - top
        powers = shifted.exp()
        total = powers.sum(given["dim"], keepdim=True)
        if name == "_log_softmax":
            return shifted.sub_(total.log())
        powers.div_(total)
        return powers.masked_fill_(top == -math.inf, 0) if name == "_safe_softmax" else powers

    return compose


@rule("_softmax_backward_data _log_softmax_backward_data")
def _softmax_backward(call: OpCall) -> Labels | Composition:
    dims, of_log = dims_of(call["dim"], call.first.ndim), "log" in call.name
    if not any(is_split(x.spread, dims) for x in call.inputs) or not call.first.meta.numel:
        return along(call, dims, call.first.ndim)

    def compose(parts: Parts, given: Named) -> torch.Tensor:
        gradient, output = precise(given["grad_output"]), precise(given["output"])
        if of_log:
            total = gradient.sum(given["dim"], keepdim=True)
            return torch.addcmul(gradient, output.exp(), total, value=-1)
        return output * (gradient - (gradient * output).sum(given["dim"], keepdim=True))

    return compose


@rule("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward")
def _layer_norm(call: OpCall) -> Labels:
    rows = range(call["input"].ndim - len(call["normalized_shape"]))
    inputs = dict.fromkeys(call.operands_named("input", "grad_out", "mean", "rstd"), rows)
    return Labels(inputs, [rows, ()] if call.name.endswith("_backward") else [rows])


@rule("native_group_norm native_group_norm_backward")
def _group_norm(call: OpCall) -> OnParts:
    inputs = dict.fromkeys(call.operands_named("input", "grad_out", "mean", "rstd"), "n")
    plan = solve(call, Labels(inputs, ["n", ()] if call.name.endswith("_backward") else ["n"]))
    rows = part_shape(call.first.shape, plan.inputs[0], call.sizes)[0]
    return dataclasses.replace(plan, replaced={"N": rows})


_PER_CHANNEL = (
    "weight",
    "bias",
    "running_mean",
    "running_var",
    "save_mean",
    "save_invstd",
    "save_var",
)


def _by_channel(call: OpCall, others: bool) -> Labels:
    """With `others`, the dimensions that the statistics are taken over can be split too."""
    x = call["input"]
    dims = range(x.ndim) if others else [None, 1]
    inputs = dict.fromkeys(call.operands_named("input", "grad_out", "grad_output"), dims)
    inputs |= {each: [1] for each in call.operands_named(*_PER_CHANNEL) if each.meta.numel}
    per_channel = [[1] if r and r.shape == x.shape[1:2] else None for r in call.results[1:3]]
    return Labels(inputs, [dims, *per_channel, None])


def _crosses_ranks(call: OpCall) -> bool:
    x = call["input"]
    tensors = call.operands_named("input", "grad_out", "grad_output")
    return bool(x.meta.numel) and any(is_split(t.spread, {*range(x.ndim)} - {1}) for t in tensors)


def _channel_view(x: torch.Tensor) -> tuple[list[int], list[int], int]:
    """The dimensions of the statistics, the shape in which they broadcast, and their count."""
    return [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2), x.numel() // x.shape[1]


@rule("""
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    cudnn_batch_norm _batch_norm_with_update _batch_norm_no_update
""")
def _batch_norm(call: OpCall) -> Labels | Composition:
    training = call["training"] or call.name == "_batch_norm_with_update"
    if not (training and _crosses_ranks(call)):
        return _by_channel(call, others=not training)
    reserves = [result.shape for result in call.results[3:] if result]

    def compose(parts: Parts, given: Named) -> tuple[torch.Tensor, ...]:
        x, weight, bias = precise(given["input"]), given["weight"], given["bias"]
        momentum = given.get("momentum", given.get("exponential_average_factor"))
        dims, shape, count = _channel_view(x)
        mean = x.mean(dims)
        centred = x - mean.view(shape)
        variance = centred.square().mean(dims)
        inverse = (variance + given.get("eps", given.get("epsilon"))).rsqrt()
        output = centred.mul_((inverse if weight is None else inverse * weight).view(shape))
        unbiased = count / (count - 1) if count > 1 else math.nan
        for name, value in (("running_mean", mean), ("running_var", variance * unbiased)):
            if (running := given.get(name)) is not None:
                running.copy_(precise(running) * (1 - momentum) + value * momentum)
        output = output if bias is None else output.add_(bias.view(shape))
        return output, mean, inverse, *map(mean.new_empty, reserves)

    return compose


@rule("native_batch_norm_backward cudnn_batch_norm_backward batch_norm_backward")
def _batch_norm_backward(call: OpCall) -> Labels | Composition:
    training = call.arguments.get("train", call.arguments.get("update", True))
    if not (training and _crosses_ranks(call)):
        return _by_channel(call, others=not training)

    def compose(parts: Parts, given: Named) -> tuple[torch.Tensor, ...]:
        x, weight = precise(given["input"]), given["weight"]
        gradient = precise(given.get("grad_out", given.get("grad_output")))
        inverse = given.get("save_invstd", given.get("save_var"))  # cuDNN's "var" is the same
        dims, shape, count = _channel_view(x)
        normal = (x - given["save_mean"].view(shape)).mul_(inverse.view(shape))
        # Stacked, the two sums take one collective.
        sums = torch.stack([(gradient * normal).sum(dims), gradient.sum(dims)])
        sums = parts.join(parts.of(sums, call.whole), call.whole, sums.shape)
        slope, level = (sums / count).view(2, *shape)
        scale = inverse if weight is None else inverse * weight
        result = torch.addcmul(gradient - level, normal, slope, value=-1).mul_(scale.view(shape))
        return result, sums[0].clone(), sums[1].clone()

    return compose
