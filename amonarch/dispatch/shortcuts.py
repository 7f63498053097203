"""Calls that skip torch's dispatcher, which costs more than all the rest of an op.

A shortcut is learned by watching: a function that turned into the one op of its own name, with its
arguments passed straight through, will do so again. It applies only while autograd, autocast and
other modes have nothing to do.
"""

from __future__ import annotations

import types
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from amonarch.dispatch.ops import PLANS, home_of, thread
from amonarch.dispatch.plan import Plan
from amonarch.dispatch.traits import traits_of
from amonarch.handles.caches import remember
from amonarch.handles.handle import HANDLE_TYPES, Handle, ref_of
from amonarch.handles.place import Place
from amonarch.handles.views import is_writable
from amonarch.torch_compat.private import (
    Args,
    Function,
    Kwargs,
    NoSubclassHooks,
    OpOverloadPacket,
    any_autocast,
    any_requires_grad,
    bump_versions,
    count_dispatch_modes,
    forward_ad_active,
    transforms_active,
)
from amonarch.torch_compat.settings import current_settings

_PLAIN = frozenset({bool, str, type(None), torch.dtype})
_is_grad_enabled = torch.is_grad_enabled


def _op_name(function: Function) -> str:
    return str(function.__name__).removeprefix("__").removesuffix("__")


def may_have_shortcuts(function: Function) -> bool:
    if not isinstance(function, types.BuiltinFunctionType | types.MethodDescriptorType):
        return False
    packet = getattr(torch.ops.aten, _op_name(function), None)
    if not isinstance(packet, OpOverloadPacket):
        return False
    overloads = (getattr(packet, name) for name in packet.overloads())
    return any(
        traits.makes_tensors and not traits.composite and (traits.writes or not any(traits.aliases))
        for traits in map(traits_of, overloads)
    )


def try_shortcut(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> object:
    """The call's result, or `None` if it must go the long way."""
    key: tuple[object, ...]
    floats: list[float] = []
    if len(args) == 2 and not kwargs and type(args[0]) is type(args[1]) in HANDLE_TYPES:
        handles, signature = args, ref_of(args[0]).signature  # the commonest call, with no loop
        key = function, current_settings(), signature, ref_of(args[1]).signature
    else:
        parts, handles = [function, current_settings()], []
        if kwargs:
            parts += kwargs
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind in HANDLE_TYPES:
                parts.append(signature := ref_of(value).signature)
                handles.append(value)
            elif kind is float:
                parts.append(float)
                floats.append(value)
            elif kind is int:
                parts.append(value)
            elif kind in _PLAIN:
                parts.append((value,))
            else:
                return None
        key = tuple(parts)
    if (
        not handles
        or (_is_grad_enabled() and any_requires_grad(*handles))
        or any_autocast()
        or count_dispatch_modes()
        or transforms_active()
        or forward_ad_active()
    ):
        return None
    shortcut = signature.place.shortcuts.get(key)
    if shortcut is None:
        return _learn(signature.place, key, handles, floats, function, args, kwargs or {})
    if not shortcut:
        return None

    plan, scalars, float_positions = shortcut
    if floats:
        scalars = scalars.copy()
        for position in float_positions:
            scalars[position] = floats.pop()
    if plan.only_result is not None:
        return plan.run(handles, scalars)
    if not is_writable(handles[0]):
        return None  # for torch to refuse
    result = plan.run(handles, scalars)
    bump_versions((result,))  # which autograd does, the long way
    return result


def _learn(
    place: Place,
    key: Hashable,
    handles: Sequence[Handle],
    floats: list[float],
    function: Function,
    args: Args,
    kwargs: Kwargs,
) -> object:
    outer, thread.observed = thread.observed, []
    observed = thread.observed
    try:
        with NoSubclassHooks():
            result = home_of(place).call(function, args, kwargs)
    finally:
        thread.observed = outer
    if observed == [None] or len(set(floats)) < len(floats):
        return result  # this call cannot tell, but a later one may
    shortcut: tuple[Plan, list[object], list[int]] | tuple[()] = ()
    if len(observed) == 1 and observed[0]:
        plan, arguments, returned = observed[0]
        scalars = arguments.scalars
        sent = {value: at for at, value in enumerate(scalars) if type(value) is float}
        if (
            returned is result
            and _is_plain(plan, function)
            and list(map(id, arguments.handles)) == list(map(id, handles))
            and sent.keys() == set(floats)
            and sum(type(value) is float for value in scalars) == len(floats)
        ):
            shortcut = (plan, scalars, [sent[value] for value in reversed(floats)])
    remember(place.shortcuts, key, shortcut, PLANS)
    return result


def _is_plain(plan: Plan, function: Function) -> bool:
    if plan.traits.name != _op_name(function) or plan.random:
        return False
    if plan.only_result is not None:
        return not plan.writes
    return plan.only_writes_first
