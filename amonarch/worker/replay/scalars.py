"""Optimizers' ops with the learning rate in a tensor, which a graph reads anew at each replay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from amonarch.protocol.commands import OpSpec, Scalar, fill_arguments

_aten = torch.ops.aten


def _add_each(tensors: list[torch.Tensor], others: list[torch.Tensor], alpha: torch.Tensor) -> None:
    _aten._foreach_add_.List(tensors, _aten._foreach_mul.Tensor(others, alpha))


def _add(tensor: torch.Tensor, other: torch.Tensor, alpha: torch.Tensor) -> None:
    tensor.addcmul_(other, alpha)


def _divide_each(tensors: list[torch.Tensor], divisors: list[torch.Tensor]) -> None:
    for tensor, divisor in zip(tensors, divisors, strict=True):
        tensor.div_(divisor)


def _add_quotients(*lists: list[torch.Tensor]) -> None:
    """One at a time, or the quotients would take as much memory as the model."""
    for tensor, numerator, denominator, factor in zip(*lists, strict=True):
        tensor.addcmul_(numerator / denominator, factor)


#: For each op, the name or the position of the scalar or the list, and what takes tensors there.
_FORMS: dict[str, tuple[str | int, Callable[..., Any]]] = {
    "aten._fused_adam_.default": ("lr", _aten._fused_adam_.tensor_lr),
    "aten._fused_adamw_.default": ("lr", _aten._fused_adamw_.tensor_lr),
    "aten._fused_sgd_.default": ("lr", _aten._fused_sgd_.tensor_lr),
    "aten._foreach_add_.List": ("alpha", _add_each),
    "aten._foreach_mul_.Scalar": (1, _aten._foreach_mul_.Tensor),
    "aten._foreach_div_.Scalar": (1, _aten._foreach_div_.Tensor),
    "aten._foreach_div_.ScalarList": (1, _divide_each),
    "aten._foreach_addcdiv_.ScalarList": (3, _add_quotients),
    "aten.add_.Tensor": ("alpha", _add),
    "aten.mul_.Tensor": (1, _aten.mul_.Tensor),
}


def movable_scalars(spec: OpSpec, inputs: Sequence[torch.Tensor]) -> set[int]:
    """The positions of the op's scalars that `float32` tensors can stand for, all or none."""
    if spec.name not in _FORMS:
        return set()
    where = _FORMS[spec.name][0]
    # Other kernels would round the tensor to their own dtype, and float64 needs more digits.
    dtypes = {tensor.dtype for tensor in inputs}
    if torch.float64 in dtypes or (where != "lr" and dtypes != {torch.float32}):
        return set()
    if spec.name == "aten.add_.Tensor" and len(inputs) < 2:
        return set()
    given = spec.args[where] if isinstance(where, int) else spec.kwargs.get(where)
    listed = given if isinstance(given, list) else [given]
    scalars = [each for each in listed if isinstance(each, Scalar)]
    return {each.position for each in scalars} if len(scalars) == len(listed) else set()


def run_with_tensors(
    spec: OpSpec, inputs: Sequence[torch.Tensor], scalars: Sequence[object]
) -> None:
    """`scalars` has the tensors. All these ops work in place."""
    args, kwargs = fill_arguments((spec.args, spec.kwargs), inputs, scalars)
    _FORMS[spec.name][1](*args, **kwargs)
