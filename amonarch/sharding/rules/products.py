"""Products of matrices."""

from __future__ import annotations

from amonarch.handles.spread import part_shape
from amonarch.sharding.rules.calls import Named, OpCall, is_split
from amonarch.sharding.rules.common import broadcast, on_parts
from amonarch.sharding.rules.labels import Labels, solve
from amonarch.sharding.rules.strategies import OnParts, Parts
from amonarch.sharding.rules.table import Composition, rule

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


#: The kernel of a grouped product wants the bytes of each row to be a multiple of this.
_ALIGNMENT = 16


@rule("_grouped_mm")
def _grouped_product(call: OpCall) -> OnParts | Composition | None:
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


def _on_runs_of_rows(call: OpCall, plan: OnParts, rows: dict[str, int]) -> Composition:
    def compose(parts: Parts, given: Named) -> object:
        held = dict(on_parts(parts, call, plan, given))
        whole = parts.join(held["self"], plan.inputs[0], given["self"].shape)
        start, length = parts.offset(whole, rows["self"]), held["self"].shape[rows["self"]]
        for name, dim in rows.items():  # so that no stride depends on the number of rows
            held[name] = held[name].transpose(0, dim).contiguous().transpose(0, dim)
        offsets = (held["offs"] - start).clamp_(0, length)
        made = call.op(held["self"], held["mat2"], offsets, None, held["out_dtype"])
        return parts.join(made, plan.outputs[0], call.result.shape)

    return compose
