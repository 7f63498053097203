"""Gradients that a remote function makes for the tensors that it mutates.

Nobody knows at the call whether it will. So they stay on the workers, where later functions find
them, until the controller touches a `.grad` and has to ask.
"""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from amonarch.functions.calls import Invocation
from amonarch.functions.packing import pickled
from amonarch.handles import scope
from amonarch.handles.capture import open_capture
from amonarch.handles.handle import Handle, meta_of, place_of, ref_of
from amonarch.protocol.commands import Output, Promise
from amonarch.torch_compat.dispatcher import NoFunctionHooks
from amonarch.torch_compat.task_modes import undisturbed

#: For each tensor that may have one, all such tensors of the same call, to ask about at once.
_unclaimed = WeakIdKeyDictionary()


def out_of_reach(handles: Sequence[object], owners: Mapping[int, int]) -> dict[int, Handle]:
    """The owner of each `.grad` that another stream has, by that gradient's position."""
    tensors = {id(handle): handle for handle in handles if isinstance(handle, Handle)}
    found = {}
    for at, grad in enumerate(handles):
        if isinstance(grad, Handle) and (owner := tensors.get(owners.get(id(grad), 0))) is not None:
            storage = ref_of(grad).storage
            is_lent = storage is not None and any(loan.mutable for loan in storage.loans)
            if is_lent or place_of(grad) is not place_of(owner):
                found[at] = owner
    return found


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
    """Brings in the gradients that this call could not leave on the workers, and says if any.

    Workers cannot add one to a `.grad` that the controller has, and a replay cannot hand one over.
    """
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
    with scope.changed(stream=place.stream_name), undisturbed(), torch.no_grad():
        with scope.changed(capture=None):  # the call was made outside any block
            fetched = _from_workers(asked)
        for other in asked:
            _unclaimed.pop(other, None)
        for other, grad in fetched:
            other.grad = grad if other.grad is None else other.grad.add_(grad)


def claim_all_gradients() -> None:
    """For code that reads and replaces `.grad` unseen, as a replay does."""
    for handle in list(_unclaimed) if _unclaimed else ():
        if _is_readable(handle):
            claim_gradient(handle)


def _from_workers(asked: Sequence[Handle]) -> list[tuple[Handle, Handle]]:
    answers = _own_call("which_were_made", asked).by_value(place_of(asked[0]).layout)
    # If there is no answer, the tensors have failed or are simulated, and have no gradient.
    rows = [] if answers.exception() else answers.result()
    if not (made := [handle for handle, *flags in zip(asked, *rows, strict=True) if any(flags)]):
        return []
    promise = Promise(pickled("", made)[0], tuple(Output(meta_of(h).dense()) for h in made))
    return list(zip(made, _own_call("hand_over", made).promised(promise), strict=True))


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
