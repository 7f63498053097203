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


#: For each op, the name or the position of the scalar, and what takes a tensor there.
_FORMS: dict[str, tuple[str | int, Callable[..., Any]]] = {
    "aten._fused_adam_.default": ("lr", _aten._fused_adam_.tensor_lr),
    "aten._fused_adamw_.default": ("lr", _aten._fused_adamw_.tensor_lr),
    "aten._fused_sgd_.default": ("lr", _aten._fused_sgd_.tensor_lr),
    "aten._foreach_add_.List": ("alpha", _add_each),
    "aten._foreach_mul_.Scalar": (1, _aten._foreach_mul_.Tensor),
    "aten._foreach_div_.Scalar": (1, _aten._foreach_div_.Tensor),
    "aten.add_.Tensor": ("alpha", _add),
    "aten.mul_.Tensor": (1, _aten.mul_.Tensor),
}


def movable_scalar(spec: OpSpec, inputs: Sequence[torch.Tensor]) -> int | None:
    """The position of the op's scalar that a `float32` tensor can stand for, if it has one."""
    if spec.name not in _FORMS:
        return None
    where = _FORMS[spec.name][0]
    # Other kernels would round the tensor to their own dtype, and float64 needs more digits.
    dtypes = {tensor.dtype for tensor in inputs}
    if torch.float64 in dtypes or (where != "lr" and dtypes != {torch.float32}):
        return None
    if spec.name == "aten.add_.Tensor" and len(inputs) < 2:
        return None
    scalar = spec.args[where] if isinstance(where, int) else spec.kwargs.get(where)
    return scalar.position if isinstance(scalar, Scalar) else None


def run_with_tensor(
    spec: OpSpec, inputs: Sequence[torch.Tensor], scalars: Sequence[object]
) -> None:
    """`scalars` has the tensor. All these ops work in place."""
    args, kwargs = fill_arguments((spec.args, spec.kwargs), inputs, scalars)
    _FORMS[spec.name][1](*args, **kwargs)
