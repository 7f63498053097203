"""Torch's fused kernels for scaled dot-product attention."""

from __future__ import annotations

import torch.nn.functional as F

from amonarch.sharding.rules.calls import Named, OpCall, is_split
from amonarch.sharding.rules.common import on_parts
from amonarch.sharding.rules.labels import Labels, solve
from amonarch.sharding.rules.strategies import OnParts, Parts
from amonarch.sharding.rules.table import Composition, rule

#: A GPU's kernels want each row of a bias to start at a multiple of this many elements.
_BIAS_ALIGNMENT = 16
_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")


@rule(" ".join(f"_scaled_dot_product_{k}{end}" for k in _KERNELS for end in ("", "_backward")))
def _attention(call: OpCall) -> Labels | OnParts | Composition | None:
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
        labels = Labels(inputs, [r and dims(r.shape) for r in call.results], pinned=pinned)
    else:
        labels = Labels(inputs, ["bh", "bh", None])
    if bias is None:
        return labels
    plan, at = solve(call, labels), call.operands.index(bias)
    shrinks = any(
        bias.shape[d] > 1 and is_split(plan.inputs[call.operands.index(query)], [d])
        for d in repeats
    )
    as_it_lies = (plan.inputs[at], plan.fills[at]) == (bias.spread, None)
    return plan if as_it_lies and not shrinks else _with_own_bias(call, plan, repeats)


def _with_own_bias(call: OpCall, plan: OnParts, repeats: list[int]) -> Composition:
    """A GPU's kernels want a bias with aligned rows. Along `repeats` it is held only once."""

    def compose(parts: Parts, given: Named) -> tuple[object, ...]:
        bias, length = given["attn_bias"], given["attn_bias"].shape[-1]
        for dim in repeats:
            bias = bias.narrow(dim, 0, 1)
        held = dict(on_parts(parts, call, plan, {**given, "attn_bias": bias}))
        bias = F.pad(held["attn_bias"], (0, -length % _BIAS_ALIGNMENT))[..., :length]
        grown = [dim for dim in repeats if given["attn_bias"].shape[dim] > 1]
        shape = [held["query"].shape[dim] if dim in grown else -1 for dim in range(bias.dim())]
        made = call.op(**{**held, "attn_bias": bias.expand(shape)})
        return tuple(
            parts.join(part, spread, whole.shape) if whole and part is not None else None
            for part, spread, whole in zip(made, plan.outputs, call.results, strict=True)
        )

    return compose
