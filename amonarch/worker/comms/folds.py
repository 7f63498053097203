"""The arithmetic of a reduction, for every dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

OPERATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
_TOP_BIT = torch.iinfo(torch.int64).min


@functools.cache
def working_dtype(dtype: torch.dtype, reduction: str) -> torch.dtype:
    """Torch stores some dtypes without computing in them, and others would round too early."""
    if dtype.is_complex:
        return torch.complex64 if dtype is torch.complex32 else dtype
    if dtype.is_floating_point:
        return torch.float32 if dtype.itemsize < 4 else dtype
    if reduction == "avg":
        return torch.float64
    return torch.int64 if dtype in (torch.uint16, torch.uint32, torch.uint64) else dtype


def is_repeatable(dtype: torch.dtype, reduction: str) -> bool:
    """Whether any CPU gives the same bits. Kernels differ in `min(0.0, -0.0)` and in products."""
    return reduction in ("sum", "avg") or not (dtype.is_floating_point or dtype.is_complex)


def fold(terms: Sequence[torch.Tensor], reduction: str, out: torch.Tensor) -> None:
    """Combines two or more terms in order, and rounds to the dtype of `out` once."""
    operation, dtype = OPERATIONS[reduction], terms[0].dtype
    working = working_dtype(dtype, reduction)
    if working is dtype:
        total = operation(terms[0], terms[1], out=out)
        for term in terms[2:]:
            operation(total, term, out=total)
    elif dtype is torch.uint64 and reduction in ("min", "max"):
        # As signed numbers with the top bit flipped, they keep their order.
        total = functools.reduce(operation, (term.long() ^ _TOP_BIT for term in terms)) ^ _TOP_BIT
    else:
        total, widened = terms[0].to(working), torch.empty_like(terms[0], dtype=working)
        for term in terms[1:]:
            operation(total, widened.copy_(term), out=total)
    if reduction == "avg":
        divide(total, len(terms))
    if total is not out:
        out.copy_(total)


def divide(total: torch.Tensor, count: int) -> None:
    (torch.view_as_real(total) if total.is_complex() else total).div_(count)
