"""DTensor's rules, for ops that have none here. Each answer of DTensor's becomes one label.

Some of its rules are wrong, so an op is listed only once the conformance run has checked it. Most
of these refuse a singular matrix or a NaN, so uneven parts are gathered.
"""

from __future__ import annotations

from collections.abc import Hashable

from amonarch.handles.spread import Split
from amonarch.sharding.rules.calls import OpCall
from amonarch.sharding.rules.labels import Labels
from amonarch.sharding.rules.strategies import Operand
from amonarch.sharding.rules.table import rule
from amonarch.torch_compat.dtensor import TensorArgument, split_with
from amonarch.torch_compat.task_modes import undisturbed


@rule("""
    cholesky cholesky_inverse linalg_cholesky_ex linalg_inv_ex linalg_lu linalg_lu_factor_ex
    linalg_lu_solve linalg_pinv lu_unpack
    grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward
""")
def _borrowed(call: OpCall) -> Labels | None:
    positional = call.operands == [arg for arg in call.args if isinstance(arg, Operand)]
    if not positional or not all(x.meta.numel for x in call.operands):
        return None
    tensors = [*call.operands, *call.results]
    dims: list[list[Hashable]] = [[None] * len(x.shape) if x else [] for x in tensors]
    for at, operand in enumerate(call.operands):
        for relation, ranks in zip(operand.spread, call.sizes, strict=True):
            if not isinstance(relation, Split) or operand.shape[relation.dim] % ranks:
                continue
            answer = _ask(call, operand, relation.dim, ranks) or ([], [])
            split = [*answer[0], *answer[1]]
            if len(split) != len(tensors) or split[at] != relation.dim:
                continue
            every = zip(dims, tensors, split, strict=True)
            places = [(each, x, dim) for each, x, dim in every if x and dim is not None]
            size = operand.shape[relation.dim]
            # A result that is not split would be taken for a partial sum.
            if all(dim is not None for dim in answer[1]) and all(
                each[dim] is None and x.shape[dim] == size for each, x, dim in places
            ):
                for each, _, dim in places:
                    each[dim] = f"{at} {relation.dim}"
    return Labels(
        dict(zip(call.operands, dims, strict=False)), dims[len(call.operands) :], pads=False
    )


def _ask(
    call: OpCall, split: Operand, dim: int, ranks: int
) -> tuple[list[int | None], list[int | None]] | None:
    args = [
        TensorArgument(x.shape, x.meta.stride, x.meta.dtype, dim if x is split else None)
        if isinstance(x, Operand)
        else x
        for x in call.args
    ]
    with undisturbed():
        return split_with(call.op, args, call.kwargs, ranks)
