"""Handles that are views of others.

For a view of a tensor subclass, autograd keeps a copy of every step that led to it from its base,
and every view on the way. `rest = rest[8:]` in a loop would take quadratic time and memory. So a
view with a long chain is swapped for a twin that autograd has seen taken straight from the base.
"""

from __future__ import annotations

import torch

from amonarch.handles.handle import Handle, shown_offset_of, whole_meta_of, wrap
from amonarch.handles.refs import Ref
from amonarch.torch_compat.autograd import (
    copy_view_restrictions,
    forward_ad_active,
    no_view_tracking,
    transforms_active,
)
from amonarch.torch_compat.dispatcher import (
    Args,
    BelowAutograd,
    DispatchMode,
    InferenceGuard,
    Kwargs,
    NoFunctionHooks,
    no_dispatch_modes,
)
from amonarch.torch_compat.operators import OpOverload
from amonarch.torch_compat.tensors import base_of
from amonarch.torch_compat.views import tie_loose_views

aten = torch.ops.aten
_in_inference_mode = torch.is_inference_mode_enabled

LONGEST_CHAIN = 32

#: The ids of new views whose chains are too long. The call that made them passes its result to
#: `with_short_chains`. If another thread empties this first, the next view of each is caught.
overgrown: set[int] = set()


def is_inference(handle: Handle) -> bool:
    with NoFunctionHooks():
        return handle.is_inference()


def is_writable(handle: Handle) -> bool:
    """Torch refuses to write to an inference tensor outside inference mode."""
    if handle._writable != handle._ref.id:
        if is_inference(handle):
            return _in_inference_mode()
        handle._writable = handle._ref.id
    return True


def wrap_view(ref: Ref, base: Handle, offset: int, shown_offset: int | None = None) -> Handle:
    """A view is an inference tensor if its base is one, whatever the mode now."""
    storage = ref.storage
    if storage is None or (inference := storage.inference) is None:
        inference = is_inference(base)
        if storage is not None:
            storage.inference = inference
    if inference == _in_inference_mode():
        view = wrap(ref, offset, shown_offset)
    else:
        with InferenceGuard(inference):
            view = wrap(ref, offset, shown_offset)
    view._chain = chain = base._chain + 1
    if chain >= LONGEST_CHAIN:
        overgrown.add(id(view))
    return view


def with_short_chains(result: object) -> object:
    """What a torch function returned, with twins in place of its `overgrown` views."""
    try:
        tie_loose_views()
        if forward_ad_active() or transforms_active():
            return result  # they keep more about a view than a twin would have
        if isinstance(result, list | tuple) and type(result) in (list, tuple):
            return type(result)(map(_shortened, result))
        return _shortened(result)
    finally:
        overgrown.clear()


def _shortened(item: object) -> object:
    return _twin(item) if isinstance(item, Handle) and id(item) in overgrown else item


def _twin(view: Handle) -> Handle:
    """It shares the view's ref, so the workers hear nothing of this."""
    with NoFunctionHooks(), no_dispatch_modes():
        base = base_of(view)
        if not isinstance(base, Handle):  # a `detach()` or an inference tensor, which has no chain
            view._chain = 0
            return view
        with BelowAutograd(), _Answering(view):
            twin = _from_base(base, view)
        copy_view_restrictions(view, twin)
        if view.grad_fn is not None:  # gradients still pass through each view on the way
            with no_view_tracking(), _Answering(view, twin):
                aten.alias.default(view)
        return twin


def _from_base(base: Handle, view: Handle) -> Handle:
    """After a write, autograd repeats these steps on a gradient that has an offset of its own."""
    source, meta = whole_meta_of(base), whole_meta_of(view)
    step, start = _flipped(base, source.conj, source.neg), shown_offset_of(base)
    if source.dtype.is_complex and not meta.dtype.is_complex:
        step, start = aten.view_as_real.default(step), 2 * start
    paired = meta.dtype.is_complex and not source.dtype.is_complex
    scale = 2 if paired else 1
    skip = scale * shown_offset_of(view) - start
    # `as_strided` can reach back before its base. Only an absolute offset can say that.
    offset, skip = (start + skip, 0) if skip < 0 else (None, skip)
    step = aten.as_strided.default(step, [skip + scale * meta.extent], [1], offset)
    step = aten.slice.Tensor(step, 0, skip)
    if paired:
        strides = [2 * stride for stride in meta.stride]
        step = aten.as_strided.default(step, [*meta.shape, 2], [*strides, 1])
        step = aten.view_as_complex.default(step)
    else:
        step = aten.as_strided.default(step, meta.shape, meta.stride)
    return _flipped(step, meta.conj, meta.neg)


def _flipped(tensor: Handle, conj: bool, neg: bool) -> Handle:
    tensor = aten._conj.default(tensor) if conj else tensor
    return aten._neg_view.default(tensor) if neg else tensor


class _Answering(DispatchMode):
    """Runs no op. It answers each with `twin`, or else with a new handle on `view`'s ref."""

    def __init__(self, view: Handle, twin: Handle | None = None) -> None:
        super().__init__()
        self._view = view
        self._twin = twin

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if self._twin is not None:
            return self._twin
        with InferenceGuard(False):
            return wrap(self._view._ref, self._view._offset, shown_offset_of(self._view))
