"""Products of matrices, attention, convolution, and the other ops on batches of images."""

from __future__ import annotations

import dataclasses
import re

from amonarch.handles.spread import part_shape
from amonarch.sharding.rules.calls import Question
from amonarch.sharding.rules.labels import Labels, solve
from amonarch.sharding.rules.strategies import OnParts
from amonarch.sharding.rules.table import along, broadcast, rule

# An op that has one operand more adds it, the first, to the product.
_PRODUCTS = {
    **dict.fromkeys(("mm", "addmm"), "mk kn mn"),
    **dict.fromkeys(("bmm", "baddbmm"), "bmk bkn bmn"),
    **dict.fromkeys(("mv", "addmv"), "mk k m"),
    **dict.fromkeys(("dot", "vdot"), "k k "),
    "addbmm": "bmk bkn mn",
    "addr": "m n mn",
}


@rule(" ".join(_PRODUCTS))
def _product(call: Question) -> Labels:
    left, right, result = _PRODUCTS[call.name].split(" ")
    *addends, a, b = call.inputs
    added = {x: broadcast(x, call.result.shape, result) for x in addends}
    return Labels({**added, a: left, b: right}, [result], addends=addends)


_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")


@rule(" ".join(f"_scaled_dot_product_{k}{end}" for k in _KERNELS for end in ("", "_backward")))
def _attention(call: Question) -> Labels | None:
    """Rows and heads are independent. Several query heads may share a key head, or all one."""
    query = call["query"]
    if query.ndim != 4 or call["return_debug_mask"] or call["q_descale"] is not None:
        return None

    def dims(shape: tuple[int, ...]) -> list[str | None]:
        """Of a tensor that is broadcast to four dimensions."""
        leading = zip("bh"[4 - len(shape) :], shape, query.shape[4 - len(shape) :], strict=False)
        return [label if size > 1 or full == 1 else None for label, size, full in leading]

    inputs = {
        x: dims(x.shape) for x in call.operands_named("key", "value", "attn_mask", "attn_bias")
    }
    like_query = call.operands_named("query", "out", "grad_out", "grad_out_", "logsumexp")
    inputs |= {x: ["b", "h"] for x in like_query}
    if call.name.endswith("_backward"):
        # Dropout's mask is drawn again, from a seed that is only right for the same parts.
        pinned = [call["out"]] if call["dropout_p"] else []
        return Labels(inputs, [r and dims(r.shape) for r in call.results], pinned=pinned)
    return Labels(inputs, ["bh", "bh", None])


@rule("convolution _convolution convolution_backward")
def _convolution(call: Question) -> OnParts:
    """The batch can be split, and so can the channels that come out, unless they are in groups."""
    out = "o" if call["groups"] == 1 else None
    batch, made = ["n"], ["n", out]
    weight = [None, out] if call["transposed"] else [out]
    inputs = {call["input"]: batch, call["weight"]: weight}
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
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "max_unpool2d", "max_unpool3d"),
]


@rule(" ".join(f"{name} {name}_backward" for name in _IMAGE_OPS))
def _each_image(call: Question) -> Labels:
    ndim, spatial = call.first.ndim, int(re.findall(r"(\d)d", call.name)[0])
    labels = along(call, range(ndim - spatial, ndim), ndim)
    labels.sized_by = "input_size" if call["input_size"] else None
    return labels


@rule("pixel_shuffle pixel_unshuffle")
def _shuffle(call: Question) -> Labels:
    return along(call, range(call.first.ndim - 3, call.first.ndim), call.first.ndim)


@rule("im2col col2im channel_shuffle")
def _each_row(call: Question) -> Labels | None:
    batched = call.first.ndim > (2 if call.name != "im2col" else 3)
    return Labels({call.first: "n"}, ["n"]) if batched else None
