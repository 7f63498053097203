"""Gradients that a remote function makes for the tensors that it mutates.

Nobody knows at the call whether it will. So they stay on the workers, where later functions find
them, until the controller touches a `.grad` and has to ask.
"""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from amonarch.functions.calls import Invocation, pickled
from amonarch.handles import scope
from amonarch.handles.capture import open_capture
from amonarch.handles.handle import Handle, meta_of, place_of, ref_of
from amonarch.protocol.commands import Output, Promise
from amonarch.torch_compat.private import NoFunctionHooks
from amonarch.torch_compat.task_modes import undisturbed

#: For each tensor that may have one, all such tensors of the same call, to ask about at once.
_unclaimed = WeakIdKeyDictionary()


def expect_gradients(call: Invocation) -> None:
    """Once the call's writes are known."""
    if not call.writes or open_capture() is not None:
        return
    with NoFunctionHooks():
        gradless = {
            at: handle
            for at in sorted(call.writes)
            if isinstance(handle := call.handles[at], Handle)
            if handle.requires_grad and handle.is_leaf and handle.grad is None
        }
    call.gradless = tuple(gradless)
    together = [weakref.ref(handle) for handle in gradless.values()]
    for handle in gradless.values():
        _unclaimed[handle] = together


def claim_before_call(handles: Iterable[object]) -> bool:
    """Workers cannot add up two gradients of one tensor, nor replay a hand-over. True if it did."""
    if not _unclaimed:
        return False
    in_block = open_capture() is not None
    with NoFunctionHooks():
        waiting = [h for h in handles if isinstance(h, Handle) and h in _unclaimed]
        due = [handle for handle in waiting if in_block or handle.grad is not None]
    for handle in due:
        claim_gradient(handle)
    return bool(due)


def claim_gradient(handle: Handle) -> None:
    """Brings its `.grad` up to date. Blocks, if a function may have made one."""
    if not _unclaimed or (together := _unclaimed.get(handle)) is None:
        return
    place = place_of(handle)
    alive = [other for ref in together if (other := ref()) is not None and other in _unclaimed]
    asked = [other for other in alive if other is handle or _is_readable(other)]
    storage = ref_of(handle).storage
    if place.controller.closed or (storage is not None and storage.dropped):
        del _unclaimed[handle]
        return
    # Past any open block, since the call was made outside it.
    with scope.changed(capture=None, stream=place.stream_name), undisturbed(), torch.no_grad():
        answers = _own_call("which_were_made", asked).by_value(place.layout)
        # If there is no answer, the tensors have failed or are simulated, and have no gradient.
        rows = [] if answers.exception() else answers.result()
        made = [other for other, *flags in zip(asked, *rows, strict=True) if any(flags)]
        for other in asked:
            _unclaimed.pop(other, None)
        if made:
            outputs = tuple(Output(meta_of(other).dense()) for other in made)
            grads = _own_call("hand_over", made).promised(Promise(pickled("", made)[0], outputs))
            for other, grad in zip(made, grads, strict=True):
                other.grad = grad if other.grad is None else other.grad.add_(grad)


def _is_readable(handle: Handle) -> bool:
    storage = ref_of(handle).storage
    return storage is None or not (storage.dropped or storage.loans)


def _own_call(name: str, handles: Sequence[Handle]) -> Invocation:
    function = pickle.dumps(f"amonarch.worker.functions.gradients:{name}")
    arguments, _ = pickled("", (handles, {}))
    names, place = ["the owner of this .grad"] * len(handles), place_of(handles[0])
    return Invocation(
        place, "reading .grad", function, arguments, handles, names, is_users=False, random=False
    )
