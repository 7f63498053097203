"""What a stand-in for a CUDA tensor needs of torch, where there is no GPU."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from amonarch.torch_compat.operators import OpOverload
from amonarch.torch_compat.tensors import TensorBase

_native: Any = torch._C

only_lifts_cpu_tensors = _native._only_lift_cpu_tensors
set_only_lift_cpu_tensors = _native._set_only_lift_cpu_tensors
attention_priorities = _native._get_sdp_priority_order
is_natively_meta = TensorBase.is_meta.__get__

#: Functions to wrap, as their owner and name.
CUDA_START = (torch.cuda, "_lazy_init")
TRUNCATED_NORMAL = (torch.nn.init, "_no_grad_trunc_normal_")
GROUP_BY_DEVICE = (_native, "_group_tensors_by_device_and_dtype")

_CUDA_AUTOCAST = _native.DispatchKeySet(_native.DispatchKey.AutocastCUDA)
#: With the CUDA key, `tensor.data = ` takes a stand-in for a CPU tensor. Meta's key outranks it.
STAND_IN_KEYS = _CUDA_AUTOCAST | _native.DispatchKeySet(_native.DispatchKey.CUDA)


def no_cuda_autocast() -> AbstractContextManager[object]:
    return _native._ExcludeDispatchKeyGuard(_CUDA_AUTOCAST)


def cuda_autocast_ops() -> list[OpOverload]:
    """The aten ops that CUDA autocast treats."""
    names = _native._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    parts = (name[6:].partition(".") for name in names if name.startswith("aten::"))
    return [
        getattr(getattr(torch.ops.aten, op), overload or "default") for op, _, overload in parts
    ]
