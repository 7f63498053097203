"""The `.grad` of a function's arguments: what it may change, and where a new one goes."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import torch

from amonarch.errors import Borrowed, UsageError
from amonarch.protocol.commands import Call
from amonarch.protocol.replies import Failure
from amonarch.shipping import trees
from amonarch.torch_compat.tensors import make_wrapper
from amonarch.worker.functions.read_only_gradients import ReadOnlyGradients
from amonarch.worker.poison import Poison

#: The gradients that functions have made and the controller has yet to claim, by their tensors.
_made: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, torch.Tensor]]
_made = weakref.WeakKeyDictionary()


class FailedGradientUsed(BaseException):
    """Not an `Exception`, so that the function does not go on without the value."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class FailedGradient(torch.Tensor):
    """Stands for a `.grad` that cannot be had, so that only a function that uses it fails."""

    original: torch.Tensor
    error: Callable[[], BaseException]

    @classmethod
    def of(cls, grad: torch.Tensor, error: Callable[[], BaseException], device: str) -> Self:
        on = device if grad.is_meta else grad.device  # a meta one is one that found no memory
        stand_in: Self = make_wrapper(cls, grad.shape, dtype=grad.dtype, device=on)
        stand_in.original, stand_in.error = grad, error
        return stand_in

    @classmethod
    def __torch_function__(
        cls, func: object, types: object, args: Sequence[object] = (), kwargs: object = None
    ) -> object:
        if func is torch.ops.aten.add_.Tensor and isinstance(args[0], cls):
            return args[0]  # autograd adds to it, and it stays failed
        raise trees.find((args, kwargs), cls)[0].error()

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def stand_ins(
    command: Call, tensors: Mapping[int, torch.Tensor], poison: Poison, device: str
) -> Iterator[tuple[int, FailedGradient]]:
    """For those of a call's tensors, by position, that are gradients which it cannot have."""
    for at in command.gradients if poison.marks else ():
        if (failure := poison.failure_of(tensors[at])) is not None:
            used = functools.partial(FailedGradientUsed, failure)
            yield at, FailedGradient.of(tensors[at], used, device)
    for at in command.withheld:
        message = f"{command.names[at]} is with another stream; call this once it is back"
        yield at, FailedGradient.of(tensors[at], functools.partial(Borrowed, message), device)


class ArgumentGradients:
    """Made once the tensors in `given` have their `requires_grad` and `.grad`."""

    def __init__(self, command: Call, given: Sequence[object]) -> None:
        self._command = command
        self._written: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self.read_only = ReadOnlyGradients(command.names)
        self._expected = set(command.gradless)
        writes = set(command.writes)
        read_only = {id(given[at]) for at in command.gradients if at not in writes}
        for at, tensor in enumerate(given):
            if not isinstance(tensor, torch.Tensor) or isinstance(tensor, FailedGradient):
                continue
            grad, is_trained = tensor.grad, tensor.requires_grad
            if at in writes and (is_trained or grad is not None):
                self._written[at] = tensor, grad
            if is_trained and grad is None and (made := _made_for(tensor)) is not None:
                tensor.grad = _claim(tensor) if at in writes else made.clone()
                self._expected.add(at)
            if is_trained and at not in writes and tensor.is_leaf:
                self.read_only.watch(at, tensor, is_callers=id(grad) in read_only)

    def write_back(self, name: str, poison: Poison) -> None:
        """The controller's `.grad` stays the same tensor, so that must get what has replaced it."""
        self.read_only.close()
        for at, (tensor, old) in self._written.items():
            new = tensor.grad if tensor.is_leaf else old
            if new is old:
                continue
            if old is not None:
                target = old.original if isinstance(old, FailedGradient) else old
                with torch.no_grad():
                    target.zero_() if new is None else target.copy_(new)
                poison.heal(target)
            elif at in self._expected and new is not None:
                _made.setdefault(tensor.untyped_storage(), {})[_view(tensor)] = new.detach()
            else:
                raise UsageError(
                    f"{name} made a .grad for {self._command.names[at]}, which had none, and the "
                    "controller cannot learn of it inside compile() or coalescing(). Give it one "
                    "of zeros before the call, or set it to None before the function returns"
                )


def _view(tensor: torch.Tensor) -> object:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _made_for(tensor: torch.Tensor) -> torch.Tensor | None:
    return _made.get(tensor.untyped_storage(), {}).get(_view(tensor))


def _claim(tensor: torch.Tensor) -> torch.Tensor | None:
    return _made.get(tensor.untyped_storage(), {}).pop(_view(tensor), None)


# The controller calls these two by name.


def which_were_made(*tensors: torch.Tensor) -> list[bool]:
    return [_made_for(tensor) is not None for tensor in tensors]


def hand_over(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Zeros where only other ranks have made one."""
    pairs = ((tensor, _claim(tensor)) for tensor in tensors)
    return [torch.zeros_like(tensor) if made is None else made.to_dense() for tensor, made in pairs]
