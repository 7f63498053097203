"""Replacements for those of torch's fake kernels that disagree with the real ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from amonarch.torch_compat.operators import OpOverload

aten = torch.ops.aten
_CPU_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_DROPOUT_AT = 8
_HALF = torch.bfloat16


def _cpu_attention(*args: object, **kwargs: object) -> object:
    """Torch 2.11 says that the statistics of float64 inputs are float32."""
    mixed, statistics = _CPU_ATTENTION(*args, **kwargs)
    return mixed, statistics.double() if mixed.dtype is torch.float64 else statistics


def _efficient_attention(*args: object, **kwargs: object) -> object:
    """Dropout's seed and offset are on the host, where the backward kernel reads them."""
    mixed, statistics, seed, offset, *lengths = aten._efficient_attention_forward(*args, **kwargs)
    if args[_DROPOUT_AT]:
        seed, offset = (torch.empty((), dtype=torch.int64, device="cpu") for _ in range(2))
    return mixed, statistics, seed, offset, *lengths


def _efficient_attention_backward(
    _: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor | None,
    *rest: object,
    **options: object,
) -> object:
    """Torch's lacks the parameter `out`, and so takes each later argument for another."""
    bias_requires_grad = rest[-1]
    inputs = query, key, value, bias if bias_requires_grad else None
    return tuple(None if given is None else given.new_empty(given.shape) for given in inputs)


def _multilabel_margin_loss(scores: torch.Tensor, *args: object) -> object:
    """The loss of a single row is a scalar, whatever the reduction."""
    loss, is_target = aten.multilabel_margin_loss_forward.default(scores, *args)
    return loss if scores.dim() > 1 else loss.new_empty(()), is_target


def _grouped_product(a: torch.Tensor, b: torch.Tensor, *args: object, **kwargs: object) -> object:
    """Torch's takes only bfloat16. It is asked about matrices whose rows have as many bytes."""
    if a.dtype != b.dtype or a.dtype not in (torch.float16, torch.float32) or any(args[2:]):
        return aten._grouped_mm.default(a, b, *args, **kwargs)
    width = a.element_size() // 2
    narrow = (
        x.new_empty_strided(x.shape, [n * width if n > 1 else n for n in x.stride()], dtype=_HALF)
        for x in (a, b)
    )
    return a.new_empty(aten._grouped_mm.default(*narrow, *args, **kwargs).shape)


def _normalization(op: OpOverload, values: torch.Tensor, *args: object) -> object:
    """On the CPU, the statistics have the weights' dtype, which under autocast is the wider."""
    normalized, *statistics = op(values, *args)
    weight = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
    if weight is not None and values.device.type == "cpu":
        statistics = [statistic.to(weight.dtype) for statistic in statistics]
    return normalized, *statistics


def _group_norm_backward(grad: torch.Tensor, values: torch.Tensor, *args: object) -> object:
    """Torch's widens the values' gradient to the weights' dtype."""
    of_values, *others = aten.native_group_norm_backward.default(grad, values, *args)
    return None if of_values is None else of_values.to(values.dtype), *others


def _log_sigmoid(values: torch.Tensor) -> object:
    """On the CPU, the result and the buffer are contiguous. Workers do not check the buffer."""
    is_on_cpu = values.device.type == "cpu"
    return aten.log_sigmoid_forward.default(values.contiguous() if is_on_cpu else values)


def _split(values: torch.Tensor, size: int, dim: int = 0) -> object:
    """Torch 2.11's finds no pieces in an empty dimension, which has one."""
    if size > 0 and values.size(dim) == 0:
        return aten.split_with_sizes.default(values, [0], dim)
    return aten.split.Tensor(values, size, dim)


_REPLACEMENTS: dict[OpOverload, Callable[..., object]] = {
    _CPU_ATTENTION: _cpu_attention,
    aten._efficient_attention_forward.default: _efficient_attention,
    aten._efficient_attention_backward.default: _efficient_attention_backward,
    aten._grouped_mm.default: _grouped_product,
    aten.log_sigmoid_forward.default: _log_sigmoid,
    aten.multilabel_margin_loss_forward.default: _multilabel_margin_loss,
    aten.native_group_norm_backward.default: _group_norm_backward,
    aten.split.Tensor: _split,
    **{
        op: functools.partial(_normalization, op)
        for op in (
            *(aten.native_layer_norm.default, aten.native_group_norm.default),
            *(aten.native_batch_norm.default, aten._native_batch_norm_legit.default),
            aten._native_batch_norm_legit.no_stats,
        )
    },
}


def fake_kernel_of(op: OpOverload) -> Callable[..., Any]:
    """What to call on fake tensors for this op."""
    return _REPLACEMENTS.get(op, op)
