"""What tensors, their storages and generators keep to themselves."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._subclasses import fake_tensor as fake_tensor

from amonarch.torch_compat.dispatcher import NoFunctionHooks, no_dispatch_modes, usual_dispatch_keys

_native: Any = torch._C

make_wrapper: Any = torch.Tensor._make_wrapper_subclass
TensorBase: Any = _native.TensorBase
set_conj = _native._set_conj
set_neg = _native._set_neg


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that share a storage, even an empty or shape-only one."""
    return tensor.untyped_storage()._cdata


def generator_key(generator: Any) -> int:
    """Dispatch hands out new Python objects for one generator."""
    return int(generator._cdata)


def tensors_sharing_storage(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()  # one of the users that torch counts
    return int(_native._storage_Use_Count(storage._cdata)) - 1


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


@functools.cache
def biased_linear_is_view() -> bool:
    """Whether `F.linear` with a bias returns a view of its rows. In torch 2.16 it does not."""
    with NoFunctionHooks(), no_dispatch_modes(), usual_dispatch_keys():
        one = torch.ones(1, 1, 1, device="cpu")
        return base_of(torch.nn.functional.linear(one, one[0], one[0, 0])) is not None
