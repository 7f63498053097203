"""The modes that torch keeps for each thread, and how to set them aside for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from amonarch.torch_compat.dispatcher import (
    MODE_STACKS,
    InferenceGuard,
    NoDispatchHooks,
    NoFunctionHooks,
    any_autocast,
    count_dispatch_modes,
    no_dispatch_modes,
    usual_dispatch_keys,
)

DEVICE_TYPES = ("cpu", "cuda")


@contextlib.contextmanager
def parked() -> Iterator[None]:
    """Gives other tasks torch's defaults while this one waits, and then puts its own back."""
    grad = torch.is_grad_enabled()
    autocast = autocast_state() if any_autocast() else None
    outside_inference = InferenceGuard(False) if torch.is_inference_mode_enabled() else None
    if outside_inference:
        outside_inference.__enter__()
    if autocast:
        _set_autocast([(False, dtype) for _, dtype in autocast])
    if not grad:
        torch.set_grad_enabled(True)
    try:
        yield
    finally:
        if outside_inference:
            outside_inference.__exit__(None, None, None)
        if autocast or any_autocast():
            _set_autocast(autocast or [(False, dtype) for _, dtype in autocast_state()])
        if grad != torch.is_grad_enabled():
            torch.set_grad_enabled(grad)


class CarriedModes:
    """The modes that a generator is inside. Between its items, the thread has none of them."""

    def __init__(self) -> None:
        self._parked = contextlib.ExitStack()
        self._nesting = 0
        self._stacked: list[list[object]] = [[] for _ in MODE_STACKS]

    @contextlib.contextmanager
    def worn(self) -> Iterator[None]:
        nesting, heights = _autocast_nesting(), [height() for height, _, _ in MODE_STACKS]
        self._parked.close()
        for _ in range(self._nesting):
            torch.autocast_increment_nesting()
        for (_, push, _), modes in zip(MODE_STACKS, self._stacked, strict=True):
            while modes:
                push(modes.pop())
        try:
            yield
        finally:
            for (height, _, pop), modes, base in zip(
                MODE_STACKS, self._stacked, heights, strict=True
            ):
                modes += [pop() for _ in range(height() - base)]
            # Autocast forgets its casts of weights only when the thread's last block ends.
            self._nesting = _autocast_nesting() - nesting
            for _ in range(self._nesting):
                torch.autocast_decrement_nesting()
            self._parked.enter_context(parked())

    def discard(self) -> None:
        """Freeing what `parked` holds would put those modes back at some later time."""
        with InferenceGuard(torch.is_inference_mode_enabled()), parked():
            self._parked.close()


def _autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def autocast_state() -> list[tuple[bool, torch.dtype]]:
    return [(torch.is_autocast_enabled(on), torch.get_autocast_dtype(on)) for on in DEVICE_TYPES]


def _set_autocast(state: list[tuple[bool, torch.dtype]]) -> None:
    for on, (enabled, dtype) in zip(DEVICE_TYPES, state, strict=True):
        torch.set_autocast_enabled(on, enabled)
        torch.set_autocast_dtype(on, dtype)
    # Casts of weights are cached, and the other task may be about to change those weights.
    torch.clear_autocast_cache()


class _LocalWork:
    __slots__ = ("_dispatch", "_function")

    def __enter__(self) -> None:
        self._function, self._dispatch = NoFunctionHooks(), NoDispatchHooks()
        self._function.__enter__()
        self._dispatch.__enter__()

    def __exit__(self, *error: object) -> None:
        self._dispatch.__exit__(*error)
        self._function.__exit__(*error)


#: A context for our own work on local tensors, which no mode may see or send away.
local = _LocalWork


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Plain torch, as a new thread would find it."""
    with (
        no_dispatch_modes() if count_dispatch_modes() else contextlib.nullcontext(),
        NoFunctionHooks(),
        InferenceGuard(False),
        usual_dispatch_keys(),
    ):
        yield
