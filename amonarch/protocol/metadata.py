"""All that both ends know about a tensor, apart from its values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from amonarch.errors import UsageError
from amonarch.torch_compat.tensors import set_conj, set_neg

#: What C++ takes a `cuda` handle's device for, on a controller that has no GPU. It has an index,
#: because torch skips work for plain `meta`.
STAND_IN = torch.device("meta", 1)


class Meta(NamedTuple):
    """`device` is a type: "cuda" means each rank's own GPU."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: str
    conj: bool = False
    neg: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Meta:
        check_plain(tensor)
        return cls(
            tuple(tensor.shape),
            tensor.stride(),
            tensor.dtype,
            tensor.device.type,
            tensor.is_conj(),
            tensor.is_neg(),
        )

    @classmethod
    def contiguous(cls, shape: Sequence[int], dtype: torch.dtype, device: str) -> Meta:
        return cls(tuple(shape), _strides(shape, range(len(shape))), dtype, device)

    def __str__(self) -> str:
        return f"shape {self.shape}, {self.dtype}, on {self.device}"

    @property
    def torch_device(self) -> torch.device:
        """As the controller shows it."""
        return torch.device("cpu") if self.device == "cpu" else torch.device(self.device, 0)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def extent(self) -> int:
        """The elements of storage from the first that the tensor touches to the last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill their extent, each once."""
        return self.same_layout(self._packed_strides())

    def dense(self) -> Meta:
        """The layout of a copy: the same order of dimensions, without gaps or repeats."""
        if self.is_dense:
            return Meta(self.shape, self.stride, self.dtype, self.device)
        if 0 in self.stride:
            return Meta.contiguous(self.shape, self.dtype, self.device)
        return Meta(self.shape, self._packed_strides(), self.dtype, self.device)

    def same_layout(self, stride: Sequence[int]) -> bool:
        """Whether `stride` addresses the same elements. A dimension of one may have any stride."""
        return 0 in self.shape or all(
            n == 1 or ours == theirs
            for n, ours, theirs in zip(self.shape, self.stride, stride, strict=True)
        )

    def same_flags(self, other: Meta) -> bool:
        """Whether both are lazily conjugated or neither is, and likewise for negation."""
        return self.conj == other.conj and self.neg == other.neg

    def empty(self, device: str | None = None) -> torch.Tensor:
        tensor = torch.empty_strided(
            self.shape, self.stride, dtype=self.dtype, device=device or self.device
        )
        return self.flag(tensor)

    def view(self, storage: torch.UntypedStorage, offset: int) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return self.flag(tensor.set_(storage, offset, self.shape, self.stride))

    def flag(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.conj:
            set_conj(tensor, True)
        if self.neg:
            set_neg(tensor, True)
        return tensor

    def _packed_strides(self) -> tuple[int, ...]:
        outermost_first = sorted(range(len(self.shape)), key=lambda dim: -self.stride[dim])
        return _strides(self.shape, outermost_first)


def _strides(shape: Sequence[int], outermost_first: Sequence[int]) -> tuple[int, ...]:
    strides, step = [1] * len(shape), 1
    for dim in reversed(outermost_first):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def check_plain(tensor: torch.Tensor) -> None:
    """Refuses tensors that a shape and strides do not describe."""
    if tensor.is_nested:
        kind, remedy = "nested", "pad it with torch.nested.to_padded_tensor()"
    elif tensor.layout is not torch.strided:
        kind, remedy = f"sparse or opaque ({tensor.layout})", "call to_dense()"
    elif tensor.is_quantized:
        kind, remedy = "quantized", "call dequantize()"
    elif hasattr(type(tensor), "__tensor_flatten__"):
        kind, remedy = type(tensor).__name__, "take the plain tensor out of it (to_local())"
    else:
        return
    raise not_a_handle(kind, remedy)


def not_a_handle(kind: str, remedy: str) -> UsageError:
    return UsageError(
        f"{kind} tensors cannot be handles; {remedy}, or keep the tensor inside a remote "
        "function, behind an OpaqueRef"
    )


def bytes_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
