"""`torch.autocast("cuda")` for stand-ins, which torch's own kernels would leave as they are.

Torch says which ops it treats. How it treats each is written in C++, so that is repeated here, and
a test compares the two op by op.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable
from typing import TypeGuard

import torch

from amonarch.fake_cuda.kernels import stands_in
from amonarch.torch_compat.cuda import cuda_autocast_ops, no_cuda_autocast
from amonarch.torch_compat.dispatcher import Args, Function, Kwargs, NoFunctionHooks
from amonarch.torch_compat.operators import OpOverload, schema_of
from amonarch.torch_compat.patches import Patch

aten = torch.ops.aten

_IN_LOW_PRECISION = {
    *("mm", "bmm", "mv", "matmul", "linear", "einsum", "chain_matmul", "prelu"),
    *("addmm", "addbmm", "baddbmm", "addmv", "addr", "linalg_multi_dot", "linalg_vecdot"),
    *("conv1d", "conv2d", "conv3d", "conv_tbc", "convolution", "_convolution"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("cudnn_convolution", "cudnn_convolution_transpose"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
    *("_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"),
    *("scaled_dot_product_attention", "_scaled_dot_product_flash_attention"),
}
_IN_WIDEST_INPUT = {
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "tensordot"),
    *("grid_sampler", "index_put", "scatter_add"),
}
#: Torch's own kernels for these only raise an error, or do not look at the device.
_LEFT_TO_TORCH = {"binary_cross_entropy", "_cudnn_rnn", "miopen_rnn"}
_NORM_WITH_DTYPE = {"Scalar": "ScalarOpt_dtype", "ScalarOpt_dim": "ScalarOpt_dim_dtype"}


class _ThreadsCasts(threading.local):
    def __init__(self) -> None:
        #: Each weight is cast once in a region. The entry keeps the weight, and so its id.
        self.casts: dict[Hashable, tuple[torch.Tensor, torch.Tensor]] = {}


_thread = _ThreadsCasts()


def forget_casts() -> None:
    _thread.casts.clear()


def _tensors(values: Args) -> list[torch.Tensor]:
    groups = (value if isinstance(value, list | tuple) else (value,) for value in values)
    return [item for group in groups for item in group if isinstance(item, torch.Tensor)]


def _is_eligible(value: object) -> TypeGuard[torch.Tensor]:
    return stands_in(value) and value.dtype.is_floating_point and value.dtype != torch.float64


def _cast(dtype: torch.dtype, value: object) -> object:
    if not _is_eligible(value) or value.dtype == dtype:
        return value
    weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf
    if not weight or not torch.is_autocast_cache_enabled():
        return value.to(dtype)
    key = (id(value), dtype, torch.is_grad_enabled())
    if key not in _thread.casts:
        _thread.casts[key] = (value, value.to(dtype))
    return _thread.casts[key][1]


def _run_in(dtype: torch.dtype, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    def cast(value: object) -> object:
        if isinstance(value, list | tuple):
            return [_cast(dtype, item) for item in value]
        return _cast(dtype, value)

    return op(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})


def _in_low_precision(op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    return _run_in(torch.get_autocast_dtype("cuda"), op, args, kwargs)


def _in_widest_input(op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    low = torch.get_autocast_dtype("cuda")
    all_low = all(tensor.dtype == low for tensor in _tensors(args) if _is_eligible(tensor))
    return _run_in(low if all_low else torch.float32, op, args, kwargs)


def _with_float_result(op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    names = [argument.name for argument in schema_of(op).arguments]
    at = names.index("dtype")
    given = args[at] if at < len(args) else kwargs.get("dtype")
    if given is None and _is_eligible(args[0]):
        args, kwargs = args[:at], {**kwargs, "dtype": torch.float32}
    return op(*args, **kwargs)


def _norm(op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    tensor = _tensors(args)[0]
    dtype = torch.float32 if _is_eligible(tensor) else tensor.dtype
    # The overloads that take a dtype have no defaults.
    omitted = [argument.default_value for argument in schema_of(op).arguments[len(args) :]]
    with_dtype = getattr(aten.norm, _NORM_WITH_DTYPE[schema_of(op).overload_name])
    return with_dtype(*args, *omitted, dtype=dtype)


def policy_of(op: OpOverload) -> Function | None:
    name = op.overloadpacket.__name__
    # Torch 2.11 has overloads for named dimensions, which a Python kernel cannot pass on.
    if name in _LEFT_TO_TORCH or "name" in schema_of(op).overload_name.lower():
        return None
    if name in _IN_LOW_PRECISION:
        return _in_low_precision
    if name in _IN_WIDEST_INPUT:
        return _in_widest_input
    if name == "norm":
        return _norm
    if any(argument.name == "dtype" for argument in schema_of(op).arguments):
        return _with_float_result
    return functools.partial(_run_in, torch.float32)


def register(patch: Patch) -> None:
    for op in cuda_autocast_ops():
        if (policy := policy_of(op)) is not None:
            patch.override(op, "AutocastCUDA", _kernel(op, policy))


def _kernel(op: OpOverload, policy: Function) -> Function:
    original = torch.library.get_kernel(op, "AutocastCUDA")

    def kernel(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> object:
        if not any(map(stands_in, _tensors(args))):
            return original.call_boxed(keys, *args, **kwargs)
        with NoFunctionHooks(), no_cuda_autocast():
            return policy(op, args, kwargs)

    return kernel
