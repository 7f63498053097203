"""Convolution, and the other ops on batches of images."""

from __future__ import annotations

import dataclasses
import re

from amonarch.handles.spread import part_shape
from amonarch.sharding.rules.calls import OpCall
from amonarch.sharding.rules.common import along
from amonarch.sharding.rules.labels import Dims, Labels, solve
from amonarch.sharding.rules.strategies import OnParts, Operand
from amonarch.sharding.rules.table import rule


@rule("convolution _convolution convolution_backward")
def _convolution(call: OpCall) -> OnParts:
    """The batch can be split, and so can the channels that come out, unless they are in groups."""
    out = "o" if call["groups"] == 1 else None
    batch, made = ["n"], ["n", out]
    weight = [None, out] if call["transposed"] else [out]
    inputs: dict[Operand, Dims] = {call["input"]: batch, call["weight"]: weight}
    if call.name != "convolution_backward":
        return solve(call, Labels(inputs | {x: [out] for x in call.operands_named("bias")}, [made]))
    plan = solve(call, Labels({**inputs, call["grad_output"]: made}, [batch, weight, [out]]))
    if not call["bias_sizes"] or not call["output_mask"][2]:
        return plan
    channels = part_shape(call["bias_sizes"], plan.outputs[2], call.sizes)
    return dataclasses.replace(plan, replaced={"bias_sizes": list(channels)})


_IMAGE_OPS = [
    *(f"{kind}_pool{n}d" for kind in ("avg", "_adaptive_avg", "adaptive_max") for n in (2, 3)),
    *(f"max_pool{n}d_with_indices" for n in (2, 3)),
    *(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)),
    *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
]


@rule("max_unpool2d max_unpool3d")
@rule(" ".join(f"{name} {name}_backward" for name in _IMAGE_OPS))
def _each_image(call: OpCall) -> Labels:
    ndim, spatial = call.first.ndim, int(re.findall(r"(\d)d", call.name)[0])
    labels = along(call, range(ndim - spatial, ndim), ndim)
    labels.sized_by = "input_size" if call["input_size"] else None
    return labels


@rule("pixel_shuffle pixel_unshuffle")
def _shuffle(call: OpCall) -> Labels:
    return along(call, range(call.first.ndim - 3, call.first.ndim), call.first.ndim)


@rule("im2col col2im channel_shuffle")
def _each_row(call: OpCall) -> Labels | None:
    batched = call.first.ndim > (2 if call.name != "im2col" else 3)
    return Labels({call.first: "n"}, ["n"]) if batched else None
