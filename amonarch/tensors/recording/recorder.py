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

from amonarch.controller.refs import Phase, Ref, Storage
from amonarch.controller.sites import describe
from amonarch.errors import UsageError
from amonarch.protocol.torch_private import NoFunctionHooks, version_of
from amonarch.tensors.capture import Capture, capturing, open_capture
from amonarch.tensors.place import AnyHandle, Handle, OpaqueHandle, place_of, wrap
from amonarch.tensors.recording.guards import Guards, reachable
from amonarch.tensors.recording.hyperparameters import Trace
from amonarch.tensors.recording.seeds import SeedTracer
from amonarch.tensors.recording.training import OptimizerTracer, refusing_schedulers

_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class Recorder(Capture):
    """`formals` stand for the arguments. `seen` has the other handles from outside."""

    recording = True

    def __init__(
        self, name: str, arguments: Sequence[AnyHandle], varying: Collection[str], trace: Trace
    ) -> None:
        super().__init__()
        self.name = f"the compiled function {name}"
        self.guards = Guards()
        self.seeds = SeedTracer()
        self.optimizers = OptimizerTracer(self.guards, varying, trace)
        self.seen: dict[int, Handle] = {}
        self.entry_grads: dict[int, Any] = {}
        self._versions: dict[int, int] = {}
        self._modules: dict[nn.Module, bool] = {}
        stand_ins = {id(handle): self._formal(handle) for handle in arguments}
        self.formals = [stand_ins[id(handle)] for handle in arguments]
        self.formal_refs = [formal._ref for formal in self.formals]
        self.saw(self.formals)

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
        hook = nn.modules.module.register_module_forward_pre_hook(_before_forward)
        # Autocast keeps casts of weights, which must pass neither in nor out.
        torch.clear_autocast_cache()
        try:
            with capturing(self), refusing_schedulers(lambda: _recorder() is not None):
                for optimizer in _optimizers:
                    self.optimizers.watch(optimizer)
                    self._note_grads(_parameters_of(optimizer))
                self.look_into(roots)
                yield
        finally:
            hook.remove()
            torch.clear_autocast_cache()
            self.optimizers.restore()

    def look_into(self, roots: Sequence[Any]) -> None:
        for found in reachable(roots, self.guards):
            if isinstance(found, Optimizer):
                self.optimizers.follow(found)
                self.saw(_parameters_of(found))
            elif isinstance(found, nn.Module):
                self.saw_module(found)
            elif isinstance(found, torch.Generator):
                self.seeds.watch(found)
            else:
                self.saw([found])

    def check_finished(self) -> None:
        self.optimizers.check_settings()
        self.optimizers.restore()
        for loan in self.loans:
            if loan.phase is not Phase.RETURNED:
                raise UsageError(
                    f"a borrow made inside {self.name} must be dropped there, since each "
                    f"replay would make it again. It was made at:\n{describe(loan.site)}"
                )

    def close(self) -> None:
        self.seeds.restore()
        for ref in self.formal_refs:
            self.discard(
                ref, f"it stood for an argument of {self.name} while that was recorded, at:"
            )
        self.abandon(
            f"it was made inside {self.name} and left by another way than its result, so no "
            "replay refreshes it. Return it, or copy_() it into a tensor made outside. "
            "To keep a `.grad`, use compile(warmup=1) and zero_grad(set_to_none=False). "
            "The function was recorded at:",
            f"this call is part of {self.name}; await the function's results instead",
        )

    def is_outside(self, handle: AnyHandle) -> bool:
        return handle._ref.id not in self.made

    def saw(self, handles: Sequence[Any]) -> None:
        for handle in handles:
            if (
                id(handle) not in self.seen
                and isinstance(handle, Handle)
                and self.is_outside(handle)
            ):
                self.seen[id(handle)] = handle
                self._versions[id(handle)] = _version_of(handle)
                self._note_grads([handle])

    def _note_grads(self, tensors: Sequence[torch.Tensor]) -> None:
        with NoFunctionHooks():
            for tensor in tensors:
                self.entry_grads.setdefault(id(tensor), tensor.grad if tensor.is_leaf else None)

    def was_written(self, handle: Any) -> bool:
        """As autograd sees it, so through a view too."""
        return id(handle) in self.seen and _version_of(handle) != self._versions[id(handle)]

    def saw_module(self, root: nn.Module) -> None:
        for module in () if root in self._modules else root.modules():
            if module not in self._modules:
                self._modules[module] = module.training
                self.guards.module(module)
                self.saw(list(module.parameters(recurse=False)))

    def switched_modules(self) -> list[tuple[nn.Module, bool]]:
        """Those that the body left in another mode than it found them in."""
        return [(m, m.training) for m, found in self._modules.items() if m.training != found]

    def read_hint(self) -> str:
        return ", or make the optimizer with fused=True" * self.optimizers.stepping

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


def _parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _version_of(handle: Handle) -> int:
    with NoFunctionHooks():
        return 0 if handle.is_inference() else version_of(handle)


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
        recorder.saw(_parameters_of(optimizer))
        recorder.optimizers.before_step(optimizer)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if (recorder := _recorder()) is not None:
        recorder.optimizers.after_step(optimizer)


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
