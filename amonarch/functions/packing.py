"""Pickles a user's function and arguments, and gathers what must travel beside them.

A local tensor that is part of an object, or has no dimensions, goes by value. Any other is refused
beside remote ones, as is a local tensor in `mutates`.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Sequence
from typing import Any

import torch

from amonarch.errors import UsageError
from amonarch.functions.process_groups import ProcessGroup
from amonarch.handles.capture import open_capture
from amonarch.handles.handle import Handle, OpaqueHandle, ref_of
from amonarch.protocol.shipments import Shipment
from amonarch.shipping.generators import AnyGenerator, jump, reduce_shared
from amonarch.shipping.objects import (
    Lifter,
    Slot,
    attributes_of,
    is_plumbing,
    lift,
    slot,
    with_gradient,
)
from amonarch.shipping.plain_values import CODE_TYPES
from amonarch.shipping.reach import Leads, is_self_contained, reach_of
from amonarch.torch_compat.dispatcher import NoFunctionHooks
from amonarch.torch_compat.task_modes import local

_CODE = (*CODE_TYPES, types.CodeType)
#: What a pickle leaves out, for each worker to fill in with its own value.
SLOT_TYPES = (Handle, OpaqueHandle, ProcessGroup)


class Packer(Lifter):
    """`code` has the functions, classes and modules that it met, and `generators` the generators.

    For a call, unlike a pipe, generators fill slots from the end, so that the pickle stays the same
    as they advance; and tensors bring their `.grad`, whose id `gradients` maps to the tensor's.
    """

    def __init__(self, kinds: tuple[type, ...], for_call: bool = True) -> None:
        super().__init__(kinds)
        self.code: list[object] = []
        self.generators: list[AnyGenerator] = []
        self.gradients: dict[int, int] = {}
        self._for_call = for_call

    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, _CODE):
            if is_plumbing(obj):
                return NotImplemented
            self.code.append(obj)
        elif isinstance(obj, torch.Tensor) and self._for_call:
            return self._reduce_tensor(obj)
        elif isinstance(obj, AnyGenerator) and not reduce_shared(obj):
            self.generators.append(obj)
            if self._for_call:
                return slot, (-len(self.generators),)
        elif callable(obj) and "__wrapped__" in attributes_of(obj):
            self.code.append(obj)  # a decorator's object, which may go by name
        return super().reducer_override(obj)

    def _reduce_tensor(self, tensor: torch.Tensor) -> object:
        with NoFunctionHooks():
            requires_grad = tensor.requires_grad
            grad = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
        if isinstance(grad, Handle) and (storage := ref_of(grad).storage) and storage.dropped:
            grad = None
        is_parameter = isinstance(tensor, torch.nn.Parameter) or id(tensor) in self.parameters
        if isinstance(tensor, Handle) and (requires_grad or is_parameter or grad is not None):
            data: object = self.take(tensor)
        elif grad is not None and type(tensor) in (torch.Tensor, torch.nn.Parameter):
            with local():
                data = tensor.detach()
        else:
            return super().reducer_override(tensor)
        if grad is not None:
            self.gradients[id(grad)] = id(tensor)
        return with_gradient, (data, is_parameter, requires_grad, grad)


def bare_skeleton(args: Sequence[object]) -> bytes | None:
    """The pickle of arguments that are just distinct handles, as in the commonest small call."""
    with NoFunctionHooks():
        for arg in args:
            if not isinstance(arg, Handle) or arg.requires_grad or arg.grad is not None:
                return None
            if isinstance(arg, torch.nn.Parameter):
                return None
    return _skeleton_of(len(args)) if len(set(map(id, args))) == len(args) else None


@functools.lru_cache(maxsize=64)
def _skeleton_of(count: int) -> bytes:
    return lift((tuple(map(Slot, range(count))), {}), (Slot,))[0]


class Cargo:
    """What travels beside a call's function and arguments. `leads` are for its `OpaqueRef`s.

    With a `seed_source`, the call's seed must come from that generator.
    """

    leads: Leads = types.MappingProxyType({})
    seed_source: torch.Generator | None = None
    shipment = Shipment(b"")

    def __init__(
        self, called: object, packers: Sequence[Packer], kept: Leads, may_keep: bool = False
    ) -> None:
        recorded = (capture := open_capture()) is not None and capture.recording
        met = [code for packer in packers for code in packer.code]
        if isinstance(called, str):
            met.append(called)
        generators = [generator for packer in packers for generator in packer.generators]
        if not (kept or may_keep or generators) and all(map(is_self_contained, met)):
            return
        reach = reach_of(met, kept, may_keep, advancing=not recorded)
        self.leads = reach.leads(called) if reach.may_keep else kept
        torchs = (generator for generator in generators if isinstance(generator, torch.Generator))
        self.seed_source = next(torchs, None) if recorded else None
        self.shipment = Shipment(
            b"",
            bindings=reach.bindings,
            generators=tuple(_handed_over(generator, recorded) for generator in generators),
            recorded=recorded and bool(generators),
        )


def _handed_over(generator: AnyGenerator, recorded: bool) -> bytes:
    """Its state, for the workers. They may draw any amount, so ours jumps to other numbers."""
    if recorded and isinstance(generator, torch.Generator):
        generator = torch.Generator(generator.device)  # the replay's seed says all
    state = lift(generator, ())[0]
    if not recorded:
        jump(generator)
    return state


def pickled(what: str, obj: object, lifter: Lifter | None = None) -> tuple[bytes, list[Any]]:
    """`obj` as a skeleton and the handles in it. If it cannot be, the error names the culprit."""
    try:
        return (lifter or Lifter(SLOT_TYPES)).lift(obj)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"{what} cannot be sent to the workers: {_culprit(obj)} does not pickle ({error}). "
            "Make it inside the function, and keep it on the workers with an OpaqueRef"
        ) from error


def _culprit(obj: object) -> str:
    """The object that the pickler failed on, with the names under which it was held."""
    seen: list[object] = []

    class CulpritFinder(Lifter):
        def reducer_override(self, value: object) -> object:
            seen.append(value)
            return super().reducer_override(value)

    try:
        CulpritFinder(SLOT_TYPES).lift(obj)
    except Exception:
        for holder in reversed(seen):
            for name, value in _names_in(holder).items():
                if seen and value is seen[-1]:
                    return f"{name!r}, a {type(value).__name__},"
    return f"a {type(seen[-1]).__name__} in it" if seen else "it"


def _names_in(holder: object) -> dict[str, object]:
    names = dict(getattr(holder, "__globals__", None) or getattr(holder, "__dict__", {}))
    if isinstance(holder, types.FunctionType):
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                names[name] = cell.cell_contents
    return names
