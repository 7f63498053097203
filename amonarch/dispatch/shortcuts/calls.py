"""Calls that skip torch's dispatcher, which costs more than all the rest of an op.

A shortcut is learned by watching. A function of torch's that turned into some ops, and read no
value, will turn into the same ones for the same signatures and constants. It applies only while
autograd, autocast and other modes have nothing to do. A function that returns a view has none,
because autograd must see every view.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from amonarch.dispatch.arguments import SEQUENCES, read_anew, readers
from amonarch.dispatch.ops import PLANS, at_home, directly, others_are_watching
from amonarch.dispatch.plan import Plan
from amonarch.dispatch.traces import SeenOp, ids_of, repeat
from amonarch.dispatch.traits import traits_of
from amonarch.handles.caches import remember
from amonarch.handles.capture import unrepeatable, witness
from amonarch.handles.handle import HANDLE_TYPES, Handle, shortcut_for_pair
from amonarch.handles.place import Place
from amonarch.handles.views import is_writable
from amonarch.torch_compat.autograd import (
    any_requires_grad,
    forward_ad_level,
    saved_tensors_hooks,
    transforms_active,
)
from amonarch.torch_compat.dispatcher import (
    Args,
    Function,
    Kwargs,
    NoFunctionHooks,
    any_autocast,
    count_dispatch_modes,
    count_function_modes,
    function_mode_at,
)
from amonarch.torch_compat.operators import OpOverload, OpOverloadPacket, has_autocast_rule
from amonarch.torch_compat.views import bump_versions, loose

Operator = Callable[[Handle, object], object]

#: These call `to`, and have no op of their own.
_CASTS = {"float", "double", "half", "bfloat16", "long", "int", "bool"}
_is_grad_enabled = torch.is_grad_enabled
_reader_for = readers.get


@dataclass(slots=True)
class _Shortcut:
    """`run` returns `None` to decline. `floats` pair places in `scalars` with the call's floats."""

    run: Callable[..., object]
    scalars: list[object] = field(default_factory=list)
    floats: Sequence[tuple[int, int]] = ()
    #: The op, if it is the one of the function's own name. Such a shortcut never declines.
    plan: Plan | None = None
    writes: bool = False


def _decline(*_: object) -> None:
    pass


_UNSEEN, _NONE = _Shortcut(_decline), _Shortcut(_decline)
#: The call could not tell, but a later one may.
_COLD = _Shortcut(_decline)
#: The floats may decide which ops run, so there is a shortcut for each value.
_BY_VALUE = _Shortcut(_decline)
#: It only takes views, and so needs no home.
_VIEWS = _Shortcut(_decline)
#: It returns its first argument, as `to` and `contiguous` often do.
_SAME = _Shortcut(_decline)

#: The functions that are always one op, and those of them that autocast leaves alone.
_single_ops: set[Function] = set()
_never_cast: set[Function] = set()
#: Those that are a pointwise op or a reduction.
_arithmetic: set[Function] = set()


def _op_name(function: Function) -> str:
    return str(function.__name__).removeprefix("__").removesuffix("__")


def _overloads(function: Function) -> list[OpOverload]:
    packet = getattr(torch.ops.aten, _op_name(function), None)
    if not isinstance(packet, OpOverloadPacket):
        return []
    # Torch 2.11 has overloads for named dimensions, which handles do not have.
    return [getattr(packet, name) for name in packet.overloads() if "name" not in name.lower()]


def may_have_shortcuts(function: Function) -> bool:
    if isinstance(function, types.FunctionType):
        return function.__module__ == torch.nn.functional.__name__
    if not isinstance(function, types.BuiltinFunctionType | types.MethodDescriptorType):
        return False
    making = [traits for traits in map(traits_of, _overloads(function)) if traits.makes_tensors]
    if any(traits.itemwise for traits in making):
        return False
    if _op_name(function) in _CASTS or any(traits.composite for traits in making):
        return True
    _single_ops.add(function)
    if any(traits.arithmetic for traits in making):
        _arithmetic.add(function)
    if not any(has_autocast_rule(traits.op) for traits in making):
        _never_cast.add(function)
    return any(traits.writes or not any(traits.aliases) for traits in making)


def by_shortcut(function: Function, args: Args, kwargs: Kwargs) -> object:
    """Calls a function for which `may_have_shortcuts`, the long way if it must."""
    call = _reader_for(function, read_anew)(function, args, kwargs)
    if call is None:
        return at_home(function, args, kwargs)
    key, place, handles, floats = call
    if tracked := _is_grad_enabled() and any_requires_grad(*handles):
        if function in _single_ops:
            return (_under_autograd if function in _arithmetic else at_home)(function, args, kwargs)
        key += (None,)  # it may yet be `_SAME`
    if (
        (function not in _never_cast and any_autocast())
        or (count_dispatch_modes() and _must_be_seen())
        or transforms_active()
        or forward_ad_level() >= 0
    ):
        return at_home(function, args, kwargs)

    shortcut = place.shortcuts.get(key, _UNSEEN)
    if shortcut is _BY_VALUE:
        key += (*map(float.hex, floats),)  # which tells 0.0 from -0.0, and finds a NaN again
        shortcut, floats = place.shortcuts.get(key, _UNSEEN), ()
    if (run := shortcut.run) is _decline:
        if shortcut is _SAME:
            return handles[0]
        if shortcut is _VIEWS or shortcut is _NONE:
            return (directly if shortcut is _VIEWS else at_home)(function, args, kwargs)
        watched = _WatchedCall(function, place, handles, floats, tracked)
        result, learned = watched.learn(args, kwargs, is_first=shortcut is _UNSEEN)
        remember(place.shortcuts, key, learned, PLANS)
        return result

    scalars = shortcut.scalars
    if floats:
        scalars = scalars.copy()
        for position, number in shortcut.floats:
            scalars[position] = floats[number]
    if not shortcut.writes:
        result = run(handles, scalars)
    elif is_writable(handles[0]):
        result = run(handles, scalars)
        bump_versions((result,))  # which autograd does, the long way
    else:
        result = None  # for torch to refuse
    return at_home(function, args, kwargs) if result is None else result


def _must_be_seen() -> bool:
    """A call inside one that is being learned must show its ops, or they would not be repeated."""
    return others_are_watching() or witness.seen is not None


def _under_autograd(function: Function, args: Args, kwargs: Kwargs) -> object:
    """Arithmetic needs a home only for what hooks, modes and transforms might make."""
    is_watched = count_dispatch_modes() or transforms_active() or forward_ad_level() >= 0
    if is_watched or loose or saved_tensors_hooks():
        return at_home(function, args, kwargs)
    with NoFunctionHooks():
        return function(*args, **kwargs)


def as_operator(method: Function, own_mode: object, otherwise: Operator) -> Operator:
    """`method` for Python's `+` and the like, with `by_shortcut` spelled out for two handles.

    Torch would parse the arguments only to hand them to our hook, at a third of the cost.
    """
    is_bare = may_have_shortcuts(method) and method in _never_cast and method.__name__[-1] != "_"

    def operator(self: Handle, other: Any) -> object:
        if (modes := count_function_modes()) and (modes > 1 or function_mode_at(0) is not own_mode):
            return otherwise(self, other)  # another's mode wants to see the call
        if type(other) is not type(self):
            if type(other) is float or type(other) is int:
                return by_shortcut(method, (self, other), {})
            return otherwise(self, other)
        if _is_grad_enabled() and any_requires_grad(self, other):
            return _under_autograd(method, (self, other), {})
        shortcut = shortcut_for_pair(method, self, other) if is_bare else None
        if (
            shortcut is None
            or shortcut.plan is None
            or count_dispatch_modes()
            or transforms_active()
            or forward_ad_level() >= 0
        ):
            return by_shortcut(method, (self, other), {})
        return shortcut.run((self, other), shortcut.scalars, 0, None, 3)

    return operator


class _WatchedCall(NamedTuple):
    function: Function
    place: Place
    handles: Sequence[Handle]
    floats: Sequence[float]
    tracked: bool

    def learn(self, args: Args, kwargs: Kwargs, is_first: bool) -> tuple[object, _Shortcut]:
        unrepeatable()  # if a hook of the user's is running inside another call
        inputs, outer = ids_of(self.handles), witness.seen
        seen = witness.seen = []
        try:
            result = at_home(self.function, args, kwargs)
        finally:
            witness.seen = outer
        if None in seen:
            return result, _COLD if is_first else _NONE
        if seen and not self.floats and all(op.plan.traits.only_views for op in seen):
            return result, _VIEWS
        # Torch sets a factory's `requires_grad` after the op.
        if (self.tracked and seen) or kwargs.get("requires_grad"):
            return result, _NONE
        if len(seen) == 1 and (shortcut := self._passed_through(seen[0], inputs, args, result)):
            return result, shortcut
        if self.floats:
            return result, _BY_VALUE
        if not seen:
            is_same = result is self.handles[0] and not _op_name(self.function).endswith("_")
            return result, _SAME if is_same else _NONE
        run = repeat(self.place, seen, inputs, result)
        return result, _NONE if run is None else _Shortcut(run)

    def _passed_through(
        self, op: SeenOp, inputs: list[int], args: Args, result: object
    ) -> _Shortcut | None:
        """If it was the op of its own name, given the same tensors and floats."""
        plan, floats = op.plan, self.floats
        is_simple = plan.only_writes_first or (plan.makes_only_one and not plan.writes)
        if (
            not (is_simple and isinstance(result, Handle))
            or (op.operands, op.results) != (inputs, ids_of(result))
            or plan.random
            or plan.traits.name != _op_name(self.function)
            or (floats and isinstance(self.function, types.FunctionType))  # which may check them
        ):
            return None
        has_repeats = len(set(inputs)) < len(inputs)
        if len(set(floats)) < len(floats) or (has_repeats and not self._is_in_order(plan, args)):
            return _COLD  # this call cannot tell which is which, but a later one may
        sent = [(value, at) for at, value in enumerate(op.scalars) if type(value) is float]
        if len(sent) != len(floats) or {*dict(sent)} != {*floats}:
            return None
        positions = [(dict(sent)[value], number) for number, value in enumerate(floats)]
        return _Shortcut(plan.run, op.scalars, positions, plan, bool(plan.writes))

    def _is_in_order(self, plan: Plan, args: Args) -> bool:
        """Whether the handles come first, and so in the op's order. `a.where(c, b)` has another."""
        leading: Any = args[0] if args and type(args[0]) in SEQUENCES else args
        is_method = isinstance(self.function, types.MethodDescriptorType)
        return (
            len(leading) >= len(self.handles)
            and HANDLE_TYPES.issuperset(map(type, leading[: len(self.handles)]))
            and not (is_method and plan.traits.names[0] != "self")
        )
