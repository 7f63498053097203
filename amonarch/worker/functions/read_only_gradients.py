"""Backward into arguments that a function may not write. Their gradients end with the call.

That suits a function that computes gradients in order to use or return them. One that leaves them
for its caller, as a training step does, is refused, since they would be lost. A step that also
logs their norm looks like the first kind, so an optimizer that finds no gradient asks `dropped_by`.
"""

from __future__ import annotations

import functools
import inspect
import threading
import weakref
from collections.abc import Sequence
from typing import Self

import torch
from torch.utils.hooks import unserializable_hook

from amonarch.errors import UsageError
from amonarch.shipping.objects import lift
from amonarch.shipping.opaque import OpaqueRef
from amonarch.torch_compat.patches import Patch
from amonarch.torch_compat.tensors import storage_key, version_of

_GRAD = inspect.getattr_static(torch.Tensor, "grad")
#: The name of the latest function whose gradient for a tensor in this memory ended with its call.
_dropped: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()


class _Seen:
    """A `.grad` as it was at one time."""

    def __init__(self, grad: torch.Tensor | None) -> None:
        self.grad = grad
        self._version = _version(grad)

    @classmethod
    def of(cls, leaf: torch.Tensor) -> Self:
        return cls(_GRAD.__get__(leaf))

    def is_still(self, grad: torch.Tensor | None) -> bool:
        return grad is self.grad and _version(grad) == self._version


class ReadOnlyGradients:
    """For one call. `last_read` is the last `.grad` that it has read since it began a backward."""

    def __init__(self, names: Sequence[str]) -> None:
        self.last_read: _Seen | None = None
        self._names = names
        self._leaves: dict[int, tuple[torch.Tensor, _Seen]] = {}
        self._callers: set[int] = set()

    def watch(self, at: int, leaf: torch.Tensor, is_callers: bool) -> None:
        """`is_callers` says that its `.grad` is the memory of the controller's."""
        self._leaves[at] = leaf, (seen := _Seen.of(leaf))
        if is_callers and type(seen.grad) is torch.Tensor:
            self._callers.add(at)
        hook = functools.partial(_reached, weakref.ref(self), at)
        leaf.register_hook(unserializable_hook(hook))  # type: ignore[no-untyped-call]

    def reached(self, at: int) -> None:
        """Autograd may be about to add to this argument's `.grad`."""
        _follow_reads()
        _reader.call = weakref.ref(self)
        leaf, seen = self._leaves[at]
        if at in self._callers and seen.grad is not None and _GRAD.__get__(leaf) is seen.grad:
            leaf.grad = seen.grad.clone()
            self._leaves[at] = leaf, _Seen.of(leaf)
            self._callers.remove(at)

    def close(self) -> None:
        """The function has returned, so later reads are not its own."""
        _reader.call = None

    def refuse_lost(self, name: str, result: object) -> None:
        grown = {
            at: leaf
            for at, (leaf, seen) in self._leaves.items()
            if leaf.is_leaf and (grad := leaf.grad) is not None and not seen.is_still(grad)
        }
        if (at := next(iter(grown), None)) is not None and not self._were_used(result):
            raise UsageError(
                f"{name} left a new gradient in {self._names[at]}, which is read-only, so it would "
                "be lost. Name the parameter in `mutates` to keep it. Otherwise return the .grad, "
                "set it to None, or use torch.autograd.grad()"
            )
        _dropped.update({leaf.untyped_storage(): name for leaf in grown.values()})

    def _were_used(self, result: object) -> bool:
        """A read that only led to a write, as in clipping, is no use unless that is returned."""
        if (read := self.last_read) is None:
            return False
        if read.is_still(read.grad):
            return True
        returned = lift(result, (torch.Tensor, OpaqueRef))[1]
        return _memory(read.grad) in map(_memory, returned)


def dropped_by(*tensors: torch.Tensor) -> list[str]:
    """The controller calls this by name. Each loss is told once."""
    return [name for tensor in tensors if (name := _dropped.pop(tensor.untyped_storage(), ""))]


class _Reader(threading.local):
    call: weakref.ref[ReadOnlyGradients] | None = None


_reader = _Reader()


class _GradAttribute:
    def __get__(self, tensor: torch.Tensor | None, owner: type | None = None) -> object:
        grad = _GRAD.__get__(tensor, owner)
        if tensor is None or grad is None or torch.compiler.is_compiling():
            return grad
        if _reader.call is not None and (call := _reader.call()) is not None:
            call.last_read = _Seen(grad)
        return grad

    def __set__(self, tensor: torch.Tensor, grad: torch.Tensor | None) -> None:
        _GRAD.__set__(tensor, grad)

    def __delete__(self, tensor: torch.Tensor) -> None:
        _GRAD.__delete__(tensor)


@Patch.GRADIENT_READS.once
def _follow_reads() -> None:
    Patch.GRADIENT_READS.set(torch.Tensor, "grad", _GradAttribute())


def _reached(watcher: weakref.ref[ReadOnlyGradients], at: int, _: torch.Tensor) -> None:
    if (call := watcher()) is not None:
        call.reached(at)


def _version(grad: torch.Tensor | None) -> int:
    return version_of(grad) if type(grad) is torch.Tensor and not grad.is_inference() else 0


def _memory(value: object) -> int:
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided
    return storage_key(value) if is_dense else id(value)  # type: ignore[arg-type]
