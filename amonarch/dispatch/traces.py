"""The ops that one call turned into, and how to issue them again without making that call.

Only its results get handles. The values between them exist on the workers alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from amonarch.dispatch.plan import Plan
from amonarch.handles.handle import Handle, offset_of, ref_of, shown_offset_of
from amonarch.handles.issuers import Issuer, IssuerForm, Made, issuer
from amonarch.handles.place import Place
from amonarch.protocol.commands import flatten_returns

_LONGEST = 32


class SeenOp(NamedTuple):
    """It has ids and not handles, which would keep every temporary of a call in memory."""

    plan: Plan
    operands: list[int]
    scalars: list[object]
    results: list[int]


def ids_of(values: object) -> list[int]:
    return [ref_of(value).id for value in flatten_returns(values) if isinstance(value, Handle)]


class _Several(NamedTuple):
    """Puts results back in their tuple or list."""

    kind: Callable[[list[Handle | None]], object]
    positions: list[int | None]

    def returned(self, made: list[Handle], _: object) -> object:
        return self.kind([None if at is None else made[at] for at in self.positions])


def repeat(
    place: Place, seen: Sequence[SeenOp], inputs: Sequence[int], result: object
) -> Issuer | None:
    """`None` unless the ops only compute new tensors from `inputs`, which are all different."""
    numbers = {ref: at for at, ref in enumerate(inputs)}
    if len(numbers) < len(inputs) or len(seen) > _LONGEST:
        return None
    # For each value, the one that first had its memory, and its size.
    roots, sizes, ops = [*range(len(inputs))], [0] * len(inputs), []
    for plan, operands, scalars, returned in seen:
        if plan.place is not place or not plan.is_plain or not numbers.keys() >= {*operands}:
            return None
        reads = tuple(numbers[ref] for ref in operands)
        if any(roots[reads[at]] < len(inputs) for at in plan.writes):
            return None
        new = [ref for ref in returned if ref not in numbers]
        for ref, made in zip(new, plan.outputs, strict=True):
            numbers[ref] = len(roots)
            roots.append(len(roots) if made.source is None else roots[reads[made.source]])
            sizes.append(made.signature.meta.nbytes)
        ops.append((reads, len(new), len(scalars)))

    results: list[Any] = [*result] if isinstance(result, tuple | list) else [result]
    handed: dict[int, Made] = {}
    for item in results:
        if item is None:
            continue
        if not isinstance(item, Handle) or (value := numbers.get(ref_of(item).id)) is None:
            return None
        root, signature = roots[value], ref_of(item).signature
        # A view of all of a tensor that nobody else holds is as good as a new tensor.
        is_own = root >= len(inputs) and all(root != roots[other] for other in handed)
        is_all = signature.meta.nbytes == sizes[root] and signature.meta.is_dense
        if not (is_own and is_all) or offset_of(item) or shown_offset_of(item):
            return None
        handed[value] = Made(signature)
    if not handed:
        return None

    order = sorted(handed)
    at = [None if item is None else order.index(numbers[ref_of(item).id]) for item in results]
    only = order[0] if isinstance(result, Handle) else None
    return issuer(
        place,
        IssuerForm(len(inputs), tuple(ops), tuple((value, None) for value in order), only),
        _Several(type(result), at),
        [op.plan.definition for op in seen if op.plan.definition is not None],
        [handed[value] for value in order],
        [scalar for op in seen for scalar in op.scalars],
    )
