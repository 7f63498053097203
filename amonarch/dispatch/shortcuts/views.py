"""Views that skip our dispatch hook. A view needs no data, so torch can take one by itself.

Autograd then sees one `alias` more, which makes the view a handle. That would show in `grad_fn`, so
a view that needs a gradient goes the long way.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import EllipsisType, NoneType
from typing import Any

import torch

from amonarch.dispatch.arguments import read_anew, readers
from amonarch.dispatch.ops import PLANS, Position, at_home, directly, locate_row, locate_slice
from amonarch.dispatch.shortcuts.calls import by_shortcut
from amonarch.dispatch.traces import SeenOp, ids_of
from amonarch.handles.caches import remember
from amonarch.handles.capture import witness
from amonarch.handles.handle import HANDLE_TYPES, signature_of
from amonarch.handles.place import Signature
from amonarch.handles.views import is_inference, overgrown, with_short_chains
from amonarch.torch_compat.autograd import any_requires_grad, forward_ad_level, transforms_active
from amonarch.torch_compat.dispatcher import Function, Kwargs, count_dispatch_modes
from amonarch.torch_compat.tensors import TensorBase
from amonarch.torch_compat.views import is_outside_forward, leave_loose, native_view, no_grad_block

_NAMES = ("view", "t", "transpose", "permute", "expand", "squeeze", "unsqueeze", "reshape")
# Not a method of ours: with its own `__getitem__`, `torch.tensor` takes a handle for a sequence.
_INDEX = torch.Tensor.__getitem__
_BASIC = frozenset({int, slice, NoneType, EllipsisType})
_BOUNDS = frozenset({int, NoneType})
_bounds_of = operator.attrgetter("start", "stop", "step")
_is_grad_enabled, _in_inference_mode = torch.is_grad_enabled, torch.is_inference_mode_enabled
_reader_for = readers.get
#: The first call made the plan, and could not show it.
_COLD = object()
_LONG_WAY = object()


def _index(function: Function, args: Any, kwargs: Kwargs) -> object:
    index = args[1]
    is_basic = _BASIC.issuperset(map(type, index if type(index) is tuple else (index,)))
    return (directly if is_basic else at_home)(function, args, kwargs)


#: The long way of each function for which there is `by_view`.
VIEWS: dict[Function, Callable[..., object]] = {_INDEX: _index} | {
    getattr(owner, name): by_shortcut if name == "reshape" else directly
    for owner in (TensorBase, torch)
    for name in _NAMES
    if hasattr(owner, name)
}


def by_view(function: Function, args: Any, kwargs: Kwargs) -> object:
    if (
        kwargs
        or type(base := args[0]) not in HANDLE_TYPES
        or ((records := _is_grad_enabled()) and any_requires_grad(base))
        or count_dispatch_modes()
        or transforms_active()
        or forward_ad_level() >= 0
    ):
        return VIEWS[function](function, args, kwargs)

    signature = signature_of(base)
    if function is _INDEX:
        if type(index := args[1]) is int and signature.steps:
            position = locate_row(signature, 0, index)
        elif (change := _only_change(index, len(signature.size))) is None:
            return _index(function, args, kwargs)
        elif change[1] is None:
            return by_view(TensorBase.unsqueeze, (base, change[0]), kwargs)
        else:
            position = _locate(signature, *change)
        key, scalars, shift, shown_shift = position
        if (plan := signature.place.plans.get(key)) is None or not plan.takes_shell:
            return directly(function, args, kwargs)
    else:
        call = _reader_for(function, read_anew)(function, args, kwargs)
        known = signature.place.shortcuts.get(key := (by_view, call and call[0]))
        if type(known) is not SeenOp:
            if call is None or known is _LONG_WAY or len(call[2]) > 1:
                return VIEWS[function](function, args, kwargs)
            result, learned = _learn(function, args, is_first=known is None)
            remember(signature.place.shortcuts, key, learned, PLANS)
            return result
        plan, scalars, shift, shown_shift = known.plan, known.scalars, 0, 0

    if records:
        is_loose = is_new = False
    elif _in_inference_mode():
        is_loose, is_new = False, is_inference(base)  # autograd ignores such a tensor's views
    else:
        is_unwatched = no_grad_block.is_open and is_outside_forward()
        is_loose = is_new = is_unwatched and not any_requires_grad(base)
    shell = None if is_new else native_view(function, args, signature.arguments[0], records)
    view: Any = plan.run((base,), scalars, shift, None, 4, shown_shift, shell)
    if is_loose:
        leave_loose(view, base)
    return with_short_chains(view) if overgrown else view


def _learn(function: Function, args: Any, is_first: bool) -> tuple[object, object]:
    outer = witness.seen
    seen = witness.seen = []
    try:
        result = at_home(function, args, {})
    finally:
        witness.seen = outer
    if None in seen:
        return result, _COLD if is_first else _LONG_WAY
    if len(seen) == 1 and seen[0].plan.takes_shell and seen[0].operands == ids_of(args[0]):
        return result, seen[0]
    return result, _LONG_WAY


def _only_change(index: Any, ndim: int) -> tuple[int, Any] | None:
    """An item of a valid, basic index and its dimension, if the other items change nothing."""
    items = index if type(index) is tuple else (index,)
    position, change, ellipsis = -1, None, -1
    for at, item in enumerate(items):
        if item is ... and ellipsis < 0:
            ellipsis = at
        elif type(item) is not slice or not item.start is item.stop is item.step is None:
            if position >= 0:
                return None
            position, change = at, item
    if type(change) is slice:
        if not _BOUNDS.issuperset(map(type, _bounds_of(change))):
            return None
    elif position < 0 or type(change) not in _BOUNDS:
        return None
    if (left_out := ndim - len(items) + (ellipsis >= 0) + (change is None)) < 0:
        return None
    return position + (left_out - 1 if 0 <= ellipsis < position else 0), change


def _locate(signature: Signature, dim: int, item: int | slice) -> Position:
    if isinstance(item, int):
        return locate_row(signature, dim, item)
    step = 1 if item.step is None else item.step
    return locate_slice(signature, dim, item.start, item.stop, step)
