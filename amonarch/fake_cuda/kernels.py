"""Composite ops for stand-ins. Those that pick a fused kernel pick as on an A100 or H100."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch.backends import cuda as backends
from torch.nn.attention import SDPBackend

from amonarch.torch_compat.cuda import attention_priorities, is_natively_meta
from amonarch.torch_compat.dispatcher import Args, Function, Kwargs, NoFunctionHooks
from amonarch.torch_compat.operators import OpOverload, run_composite
from amonarch.torch_compat.patches import Patch

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_WIDEST_HEAD = 256
_ALIGNMENT = 8  # elements


def stands_in(value: object) -> TypeGuard[torch.Tensor]:
    """Whether this is a tensor that says `cuda` to Python alone."""
    if not isinstance(value, torch.Tensor):
        return False
    with NoFunctionHooks():
        return value.device.type == "cuda" and is_natively_meta(value)


def dropout(x: torch.Tensor, p: float, train: bool) -> object:
    if train and 0 < p < 1 and x.numel():
        return aten.native_dropout.default(x, p, train)[0]
    return run_composite(aten.dropout.default, (x, p, train), {})


def truncated_normal(
    tensor: torch.Tensor,
    mean: float,
    std: float,
    a: float,
    b: float,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """By the inverse distribution function. Torch's own draws until it reads that all is well."""
    low, high = (math.erf((bound - mean) / (std * math.sqrt(2))) for bound in (a, b))
    in_tail = high - low < 0.01
    dtype = torch.float64 if in_tail else torch.promote_types(tensor.dtype, torch.float32)
    edge = 1 - torch.finfo(dtype).eps  # erfinv(1) is infinite
    with torch.no_grad():
        draws = tensor if tensor.dtype == dtype else torch.empty_like(tensor, dtype=dtype)
        draws.uniform_(low, high, generator=generator).clamp_(-edge, edge).erfinv_()
        draws.mul_(std * math.sqrt(2)).add_(mean).clamp_(a, b)
        return tensor if draws is tensor else tensor.copy_(draws)


class _AttentionCall(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def inputs(self) -> tuple[torch.Tensor, ...]:
        return self.query, self.key, self.value

    @property
    def needs_statistics(self) -> bool:
        tensors = (*self.inputs, self.attn_mask)
        return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)

    def is_regular(self, *, grouped: bool) -> bool:
        """What every fused kernel asks for. Some take fewer heads of keys than of queries."""
        q, k, v = self.inputs
        alike = all(
            t.dim() == 4 and t.numel() and t.stride(-1) == 1 and t.dtype == q.dtype and stands_in(t)
            for t in self.inputs
        )
        if not alike or k.shape[:3] != v.shape[:3] or q.shape[::3] != k.shape[::3]:
            return False
        if self.attn_mask is not None and self.is_causal:
            return False
        heads, key_heads = q.shape[1], k.shape[1]
        return heads == key_heads or (grouped and self.enable_gqa and heads % key_heads == 0)

    def bias(self) -> torch.Tensor | None:
        """The mask as numbers to add, in rows that start at aligned addresses."""
        mask, (q, k, _) = self.attn_mask, self.inputs
        if mask is None:
            return None
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -math.inf)
        if mask.stride(-1) != 1 or any(step % _ALIGNMENT for step in mask.stride()[:-1]):
            columns = mask.shape[-1]
            mask = F.pad(mask.contiguous(), (0, -columns % _ALIGNMENT))[..., :columns]
        return mask.expand(*q.shape[:3], k.shape[2])

    def takes_mask(self) -> bool:
        mask = self.attn_mask
        return mask is None or (
            mask.dtype in (torch.bool, self.query.dtype)
            and mask.dim() >= 2
            and mask.shape[-1] == self.key.shape[2]
            and stands_in(mask)
        )


def _flash(call: _AttentionCall) -> object:
    q, k, v = call.inputs
    if not (backends.flash_sdp_enabled() and call.is_regular(grouped=True)):
        return None
    width = q.shape[-1]
    if q.dtype not in _HALVES or width != v.shape[-1] or width > _WIDEST_HEAD:
        return None
    if call.attn_mask is not None or (call.is_causal and q.shape[2] != k.shape[2]):
        return None
    padding = -width % _ALIGNMENT
    inputs = [F.pad(t, (0, padding)) if padding else t for t in call.inputs]
    scale = 1 / math.sqrt(width) if call.scale is None else call.scale
    op = aten._scaled_dot_product_flash_attention.default
    mixed = op(*inputs, call.dropout_p, call.is_causal, scale=scale)[0]
    return mixed[..., :width] if padding else mixed


def _efficient(call: _AttentionCall) -> object:
    q, _, v = call.inputs
    if not (backends.mem_efficient_sdp_enabled() and call.is_regular(grouped=False)):
        return None
    alignment = _ALIGNMENT if q.dtype in _HALVES else _ALIGNMENT // 2
    if q.dtype not in (*_HALVES, torch.float32) or not call.takes_mask():
        return None
    if q.shape[-1] % alignment or v.shape[-1] % alignment:
        return None
    return _with_bias(aten._scaled_dot_product_efficient_attention.default, call)


def _cudnn(call: _AttentionCall) -> object:
    q, _, v = call.inputs
    if not (backends.cudnn_sdp_enabled() and call.is_regular(grouped=True) and call.takes_mask()):
        return None
    widths = (q.shape[-1], v.shape[-1])
    if q.dtype not in _HALVES or any(n % _ALIGNMENT or n > _WIDEST_HEAD // 2 for n in widths):
        return None
    return _with_bias(aten._scaled_dot_product_cudnn_attention.default, call)


def _with_bias(op: OpOverload, call: _AttentionCall) -> object:
    options = (call.needs_statistics, call.dropout_p, call.is_causal)
    return op(*call.inputs, call.bias(), *options, scale=call.scale)[0]


def _unfused(call: _AttentionCall) -> object:
    if not backends.math_sdp_enabled():
        return None
    named = {"scale": call.scale, "enable_gqa": call.enable_gqa}
    return run_composite(aten.scaled_dot_product_attention.default, call[:6], named)


_KERNELS = {
    SDPBackend.FLASH_ATTENTION.value: _flash,
    SDPBackend.EFFICIENT_ATTENTION.value: _efficient,
    SDPBackend.CUDNN_ATTENTION.value: _cudnn,
    SDPBackend.MATH.value: _unfused,
}


def attention(*args: Any, **kwargs: Any) -> object:
    call = _AttentionCall(*args, **kwargs)
    for backend in attention_priorities():
        if backend in _KERNELS and (mixed := _KERNELS[backend](call)) is not None:
            return mixed
    raise RuntimeError(
        "No available kernel: none of the enabled attention backends takes these arguments; "
        "allow SDPBackend.MATH in sdpa_kernel()"
    )


_CHOOSERS: dict[OpOverload, Function] = {
    aten.dropout.default: dropout,
    aten.scaled_dot_product_attention.default: attention,
}
CHOICES = {id(op): choose for op, choose in _CHOOSERS.items()}


def register(patch: Patch, key: str) -> None:
    """`key` is an autograd key: a composite op runs there, and autograd sees what it calls."""
    for op in _CHOOSERS:
        patch.override(op, key, lambda _, *args, _op=op, **kwargs: decompose(_op, args, kwargs))


def decompose(op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    """Runs a composite op as the ops that its device would."""
    with NoFunctionHooks():
        if id(op) in CHOICES and stands_in(args[0]):
            return CHOICES[id(op)](*args, **kwargs)
        return run_composite(op, args, kwargs)
