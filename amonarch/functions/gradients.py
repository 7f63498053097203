"""Gradients that a remote function makes for the tensors that it mutates.

Nobody knows at the call whether it will. So they stay on the workers, where later functions find
them, until the controller touches a `.grad` and has to ask. Those for a read-only tensor end
with the call, so an optimizer that finds no gradient at all asks whether that is why.
"""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from amonarch.errors import UsageError
from amonarch.functions.calls import Invocation
from amonarch.functions.packing import pickled
from amonarch.handles import scope
from amonarch.handles.capture import open_capture
from amonarch.handles.handle import HANDLE_TYPES, Handle, meta_of, place_of, ref_of
from amonarch.handles.refs import Ref
from amonarch.protocol.commands import Output, Promise
from amonarch.torch_compat.autograd import any_requires_grad
from amonarch.torch_compat.dispatcher import Args, Kwargs, NoFunctionHooks
from amonarch.torch_compat.patches import Patch
from amonarch.torch_compat.task_modes import undisturbed

#: For each tensor that may have one, all such tensors of the same call, to ask about at once.
_unclaimed = WeakIdKeyDictionary()
#: Tensors with no gradient that a function was given read-only, since their optimizer's last step.
_read_only: weakref.WeakSet[Ref] = weakref.WeakSet()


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
    if not any_requires_grad(*call.handles) or open_capture() is not None:
        return
    gradless = {}
    with NoFunctionHooks():
        for at, handle in enumerate(call.handles):
            if isinstance(handle, Handle) and _awaits_gradient(handle):
                if at in call.writes:
                    gradless[at] = handle
                else:
                    _read_only.add(ref_of(handle))
    if _read_only:
        _watch_steps()
    call.gradless = tuple(gradless)
    together = [weakref.ref(handle) for handle in gradless.values()]
    for handle in gradless.values():
        _unclaimed[handle] = together


def _awaits_gradient(handle: Handle) -> bool:
    return handle.requires_grad and handle.is_leaf and handle.grad is None


@Patch.LEFT_BEHIND.once
def _watch_steps() -> None:
    Patch.LEFT_BEHIND.undoing.callback(register_optimizer_step_pre_hook(_refuse_idle_step).remove)


def _refuse_idle_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
    """Only a step that would do nothing waits for the workers."""
    if not _read_only or open_capture() is not None:
        return
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    given = [p for p in parameters if type(p) in HANDLE_TYPES and ref_of(p) in _read_only]
    _read_only.difference_update(map(ref_of, given))
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))
    if not given or has_closure or any(parameter.grad is not None for parameter in parameters):
        return
    place = place_of(given[0])
    if not (asked := [p for p in given if place_of(p) is place and _is_readable(p)]):
        return
    with scope.changed(stream=place.stream_name), undisturbed(), torch.no_grad():
        answers = _own_call("read_only_gradients:dropped_by", asked).by_value(place.layout)
    if names := [] if answers.exception() else [name for row in answers.result() for name in row]:
        raise UsageError(
            f"this step would change nothing, because no parameter has a gradient: {names[0]} made "
            "gradients for them, but in a read-only argument, so they ended with that call. Name "
            "the argument in `mutates` to keep them"
        )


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
    answers = _own_call("gradients:which_were_made", asked).by_value(place_of(asked[0]).layout)
    # If there is no answer, the tensors have failed or are simulated, and have no gradient.
    rows = [] if answers.exception() else answers.result()
    if not (made := [handle for handle, *flags in zip(asked, *rows, strict=True) if any(flags)]):
        return []
    promise = Promise(pickled("", made)[0], tuple(Output(meta_of(h).dense()) for h in made))
    return list(zip(made, _own_call("gradients:hand_over", made).promised(promise), strict=True))


def _is_readable(handle: Handle) -> bool:
    storage = ref_of(handle).storage
    return storage is None or not (storage.dropped or storage.loans)


def _own_call(name: str, handles: Sequence[Handle]) -> Invocation:
    function = pickle.dumps(f"amonarch.worker.functions.{name}")
    arguments, _ = pickled("", (handles, {}))
    names, place = ["the owner of this .grad"] * len(handles), place_of(handles[0])
    return Invocation(
        place, "reading .grad", function, arguments, handles, names, is_users=False, random=False
    )
