"""Runs a function's body with its commands held back, and watches what it does in Python."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from amonarch.controller.future import settle
from amonarch.controller.refs import Phase, Ref, Storage
from amonarch.controller.sites import describe
from amonarch.errors import UsageError
from amonarch.protocol.torch_private import NoFunctionHooks
from amonarch.tensors.capture import Capture, capturing, open_capture
from amonarch.tensors.place import AnyHandle, Handle, OpaqueHandle, place_of, wrap
from amonarch.tensors.recording.guards import Guards, reachable
from amonarch.tensors.recording.seeds import SeedTracer
from amonarch.tensors.recording.training import OptimizerTracer, refusing_schedulers

_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class Recorder(Capture):
    """`formals` stand for the arguments. `seen` has the other handles from outside."""

    recording = True

    def __init__(self, name: str, arguments: Sequence[AnyHandle], varying: Collection[str]) -> None:
        super().__init__()
        self.name = f"the compiled function {name}"
        self.guards = Guards()
        self.seeds = SeedTracer()
        self.optimizers = OptimizerTracer(self.guards, varying)
        self.seen: dict[int, Handle] = {}
        self.written_handles: dict[int, Handle] = {}
        self.entry_grads: dict[int, Any] = {}
        self._modules: dict[int, bool] = {}
        stand_ins = {id(handle): self._formal(handle) for handle in arguments}
        self.formals = [stand_ins[id(handle)] for handle in arguments]
        self.formal_refs = [formal._ref for formal in self.formals]

    def _formal(self, handle: AnyHandle) -> AnyHandle:
        """With a ref of its own, so that it is told from a capture of the same tensor."""
        controller = place_of(handle).controller
        self.admit(controller)
        ref = Ref(controller.new_id(), _never_sent, handle._ref.signature)
        handle._ref.shared_storage().admit(ref)
        formal = wrap(ref, getattr(handle, "_offset", 0))
        if isinstance(handle, OpaqueHandle):
            formal._groups = handle._groups
        return formal  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def running(self, roots: Sequence[Any]) -> Iterator[None]:
        """`roots` are the function and its arguments."""
        for found in (*reachable(roots, self.guards), *_optimizers):
            if isinstance(found, Optimizer):
                self.optimizers.watch(found)
                self.saw([p for group in found.param_groups for p in group["params"]], ())
            else:
                self.saw_module(found)
        hook = nn.modules.module.register_module_forward_pre_hook(_before_forward)
        # Autocast keeps casts of weights, which must pass neither in nor out.
        torch.clear_autocast_cache()
        try:
            with capturing(self), refusing_schedulers(lambda: _recorder() is not None):
                yield
        finally:
            hook.remove()
            torch.clear_autocast_cache()
            self.optimizers.restore()

    def check_finished(self) -> None:
        self.optimizers.check_settings()
        for loan in self.loans:
            if loan.phase is not Phase.RETURNED:
                raise UsageError(
                    f"a borrow made inside {self.name} must be dropped there, since each "
                    f"replay would make it again. It was made at:\n{describe(loan.site)}"
                )

    def close(self) -> None:
        self.seeds.restore()
        self.abandon(
            f"it was made inside {self.name} and left by another way than its result, so no "
            "replay refreshes it. Return it, or copy_() it into a tensor made outside. "
            "The function was recorded at:"
        )
        for ref in self.formal_refs:
            why = f"it stood for an argument of {self.name} while that was recorded, at:"
            self.discard(ref, why)
        for _, future in self.askers:
            refusal = f"this call is part of {self.name}; await the function's results instead"
            settle(future, UsageError(refusal))
        self.forget()

    def is_outside(self, handle: AnyHandle) -> bool:
        return handle._ref.id not in self.made

    def saw(self, handles: Sequence[Any], writes: Collection[int]) -> None:
        for position, handle in enumerate(handles):
            if isinstance(handle, Handle) and self.is_outside(handle):
                if id(handle) not in self.seen:
                    self.seen[id(handle)] = handle
                    with NoFunctionHooks():
                        self.entry_grads[id(handle)] = handle.grad if handle.is_leaf else None
                if position in writes:
                    self.written_handles[id(handle)] = handle

    def saw_module(self, root: nn.Module) -> None:
        for module in () if id(root) in self._modules else root.modules():
            if id(module) not in self._modules:
                self._modules[id(module)] = True
                self.guards.module(module)
                self.saw(list(module.parameters(recurse=False)), ())

    def drawing_from(self, generator: Any) -> None:
        self.seeds.drawing_from(generator)

    def rebinding(self, handle: Handle) -> None:
        if self.is_outside(handle):
            raise UsageError(
                f"{self.name} changes the `.data` or the shape of a tensor from outside, which a "
                "replay would not repeat; write the new values with copy_()"
            )

    def dropping(self, storage: Storage) -> None:
        if not storage.members <= self.made.keys():
            raise UsageError(
                f"{self.name} drops a tensor from outside, which its next replay would need; "
                "drop it after the call"
            )


def _never_sent(ref: int) -> None:
    pass


def _recorder() -> Recorder | None:
    capture = open_capture()
    return capture if isinstance(capture, Recorder) else None


def _before_forward(module: nn.Module, args: Any) -> None:
    if (recorder := _recorder()) is not None:
        recorder.saw_module(module)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    _optimizers.add(optimizer)
    if (recorder := _recorder()) is not None:
        recorder.optimizers.before_step(optimizer)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if (recorder := _recorder()) is not None:
        recorder.optimizers.after_step(optimizer)


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
