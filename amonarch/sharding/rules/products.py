"""Products of matrices, attention, convolution, and the other ops on batches of images."""

from __future__ import annotations

import dataclasses
import re

import torch.nn.functional as F

from amonarch.handles.spread import part_shape
from amonarch.sharding.rules.calls import Named, OpCall, is_split
from amonarch.sharding.rules.labels import Dims, Labels, solve
from amonarch.sharding.rules.strategies import OnParts, Operand, Parts
from amonarch.sharding.rules.table import Recipe, along, broadcast, on_parts, rule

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
def _product(call: OpCall) -> Labels:
    left, right, result = _PRODUCTS[call.name].split(" ")
    *addends, a, b = call.inputs
    added = {x: broadcast(x, call.result.shape, result) for x in addends}
    return Labels({**added, a: left, b: right}, [result], addends=addends)


_ALIGNMENT = 16
_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")


@rule(" ".join(f"_scaled_dot_product_{k}{end}" for k in _KERNELS for end in ("", "_backward")))
def _attention(call: OpCall) -> OnParts | Recipe | None:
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
    bias, repeats = call["attn_bias"], []
    if bias is not None and bias.ndim == 4:
        repeats = [
            dim for dim in (0, 1) if not (bias.meta.stride[dim] or is_split(bias.spread, [dim]))
        ]
        inputs[bias] = [None if dim in repeats else name for dim, name in enumerate(inputs[bias])]
    if call.name.endswith("_backward"):
        # Dropout's mask is drawn again, from a seed that is only right for the same parts.
        pinned = [call["out"]] if call["dropout_p"] else []
        plan = solve(
            call, Labels(inputs, [r and dims(r.shape) for r in call.results], pinned=pinned)
        )
    else:
        plan = solve(call, Labels(inputs, ["bh", "bh", None]))
    if bias is None:
        return plan
    at = call.operands.index(bias)
    shrinks = any(
        bias.shape[d] > 1 and is_split(plan.inputs[call.operands.index(query)], [d])
        for d in repeats
    )
    as_it_lies = (plan.inputs[at], plan.fills[at]) == (bias.spread, None)
    return plan if as_it_lies and not shrinks else _with_own_bias(call, plan, repeats)


def _with_own_bias(call: OpCall, plan: OnParts, repeats: list[int]) -> Recipe:
    """A GPU's kernels want a bias with aligned rows. Along `repeats` it is held only once."""

    def recipe(parts: Parts, given: Named) -> tuple[object, ...]:
        bias, length = given["attn_bias"], given["attn_bias"].shape[-1]
        for dim in repeats:
            bias = bias.narrow(dim, 0, 1)
        held = dict(on_parts(parts, call, plan, {**given, "attn_bias": bias}))
        bias = F.pad(held["attn_bias"], (0, -length % _ALIGNMENT))[..., :length]
        grown = [dim for dim in repeats if given["attn_bias"].shape[dim] > 1]
        shape = [held["query"].shape[dim] if dim in grown else -1 for dim in range(bias.dim())]
        made = call.op(**{**held, "attn_bias": bias.expand(shape)})
        return tuple(
            parts.join(part, spread, whole.shape) if whole and part is not None else None
            for part, spread, whole in zip(made, plan.outputs, call.results, strict=True)
        )

    return recipe


@rule("_grouped_mm")
def _grouped_product(call: OpCall) -> OnParts | Recipe | None:
    """The experts of a mixture. Offsets divide the rows into groups, and each rank takes a run."""
    a, b = call["self"], call["mat2"]
    if call["bias"] is not None or a.ndim != 2:
        return None

    def planned(rows: str | None) -> OnParts:
        if b.ndim == 2:  # the gradient of the experts' weights
            inputs, result = {a: ["m", rows], b: [rows, "n"]}, [None, "m", "n"]
        else:
            inputs, result = {a: [rows, "k"], b: [None, "k", "n"]}, [rows, "n"]
        unread = dict.fromkeys(inputs)  # padding lies past the last offset
        return solve(call, Labels(inputs, [result], fills=unread, once=["rows"], even=[*"mkn"]))

    plan = planned("rows")
    rows = {"self": 1, "mat2": 0} if b.ndim == 2 else {"self": 0}
    widths = [
        size * a.meta.dtype.itemsize
        for name, x, spread in zip(("self", "mat2"), (a, b), plan.inputs, strict=False)
        for dim, size in enumerate(part_shape(x.shape, spread, call.sizes)[-2:])
        if dim != rows.get(name)
    ]
    if not a.meta.numel or any(width % _ALIGNMENT for width in widths):
        return planned(None)
    if is_split(plan.inputs[0], [rows["self"]]):
        return _on_runs_of_rows(call, plan, rows)
    return plan


def _on_runs_of_rows(call: OpCall, plan: OnParts, rows: dict[str, int]) -> Recipe:
    def recipe(parts: Parts, given: Named) -> object:
        held = dict(on_parts(parts, call, plan, given))
        whole = parts.join(held["self"], plan.inputs[0], given["self"].shape)
        start, length = parts.offset(whole, rows["self"]), held["self"].shape[rows["self"]]
        for name, dim in rows.items():  # so that no stride depends on the number of rows
            held[name] = held[name].transpose(0, dim).contiguous().transpose(0, dim)
        offsets = (held["offs"] - start).clamp_(0, length)
        made = call.op(held["self"], held["mat2"], offsets, None, held["out_dtype"])
        return parts.join(made, plan.outputs[0], call.result.shape)

    return recipe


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
