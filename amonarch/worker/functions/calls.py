"""`Call`: runs a user's function in its caller's modes, and tracks what it reads and writes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from amonarch.errors import UsageError
from amonarch.protocol.commands import (
    NO_SEED,
    Call,
    Modes,
    Promise,
    Returns,
)
from amonarch.protocol.metadata import Meta
from amonarch.protocol.replies import Failure
from amonarch.shipping import trees
from amonarch.shipping.objects import fill, lift
from amonarch.shipping.opaque import OpaqueRef
from amonarch.torch_compat.tensors import storage_key, tensors_sharing_storage
from amonarch.worker import rng, settings
from amonarch.worker.context import Context
from amonarch.worker.doubts import DoubtSet, first_failure
from amonarch.worker.functions.failed_results import failed_results
from amonarch.worker.functions.forks import end_child
from amonarch.worker.functions.gradients import (
    ArgumentGradients,
    FailedGradientUsed,
    stand_ins,
)
from amonarch.worker.functions.loading import Function
from amonarch.worker.functions.results import Bundle, by_value, keep_promise, unshared
from amonarch.worker.functions.suspended import Suspended
from amonarch.worker.functions.writes import WriteCheck
from amonarch.worker.hosted.calls import Hosting
from amonarch.worker.hosted.groups import HostedGroup
from amonarch.worker.nccl.verdicts import earliest
from amonarch.worker.poison import Poison


def call(context: Context, command: Call, function: Function, *slots: object) -> Sequence[object]:
    if not context.device.asynchronous:
        return _guarded_call(context, command, function, slots)[0]
    poison, outer = context.poison, context.doubts
    tensors = [slot for slot in slots if isinstance(slot, torch.Tensor)]
    users = [*map(tensors_sharing_storage, tensors)]
    reached = [*slots, *_kept_by(poison, slots)]
    if not (command.writes or (isinstance(command.returns, Promise) and command.returns.slots)):
        # It is called for its answer or its side effects, which no later failure could take back.
        poison.doubts.settle(context.doubts_about(reached))
    # A gradient that is known to have failed raises if the function looks at it.
    unseen = {at for at in command.gradients if poison.failure_of(slots[at])}
    used = (value for at, value in enumerate(reached) if at not in unseen)
    context.doubts = inputs = context.doubts_about(used)
    try:
        results, written, own = _guarded_call(context, command, function, slots)
    finally:
        context.doubts = outer
    context.inherit(own)
    if any(isinstance(value, OpaqueRef) for value in (*slots, *results, *_bundled(results))):
        for tensor, before in zip(tensors, users, strict=True):
            if tensors_sharing_storage(tensor) > before:
                poison.retained.add(tensor.untyped_storage())
    if doubts := inputs | own:
        only_read = {*map(storage_key, tensors)}  # a result may be a view of one
        made = (
            r for r in results if not isinstance(r, torch.Tensor) or storage_key(r) not in only_read
        )
        poison.doubts.cast(doubts, [*made, *written, *_kept_by(poison, written)])
    return results


def _kept_by(poison: Poison, values: Sequence[object]) -> list[torch.Tensor]:
    return [kept for value in values if poison.retained for kept in poison.kept_by(value)]


def _bundled(results: Sequence[object]) -> list[object]:
    return [item for result in results if isinstance(result, Bundle) for item in result.items]


def _guarded_call(
    context: Context, command: Call, function: Function, slots: Sequence[object]
) -> tuple[Sequence[object], list[object], DoubtSet]:
    """Its results, what it has written, and the doubts that its process groups have about both."""
    poison, returns = context.poison, command.returns
    written = [slots[position] for position in command.writes]
    hosting = Hosting(context, [slot for slot in slots if isinstance(slot, HostedGroup)])
    promised = returns.slots if isinstance(returns, Promise) else ()
    failure = poison.first(slots)
    if failure is not None and command.gradients:  # the function may never look at these
        unused = {at for at in command.gradients if isinstance(slots[at], torch.Tensor)}
        failure = poison.first(slot for at, slot in enumerate(slots) if at not in unused)
    failure = earliest(failure, first_failure(context.doubts), hosting.begin())
    results: Sequence[object] = ()
    if failure is None:
        context.running = function.name
        try:
            with hosting.running():
                results = _call(context, command, function, slots, written)
        except _Raised as raised:
            failure = _failure_of(raised.error, hosting, context)
        except BaseException as error:
            failure = _failure_of(error, hosting, context)
        finally:
            context.shared.forward_output()
            doubts = hosting.end(failure)
            context.running = None
    else:
        doubts = hosting.end(failure)
    if failure is not None:
        for value in written:
            for failed in (value, *poison.kept_by(value)):
                poison.mark(failed, failure)
        results = failed_results(poison, promised or (None,), slots, written, failure)
    return results, written, doubts


def _failure_of(error: BaseException, hosting: Hosting, context: Context) -> Failure:
    if isinstance(error, FailedGradientUsed):
        return error.failure
    return hosting.cause() or context.fail(error)


def _call(
    context: Context,
    command: Call,
    function: Function,
    slots: Sequence[object],
    written: list[object],
) -> Sequence[object]:
    # Detached, so that `requires_grad_()` and `t_()` stay inside the function.
    tensors = {at: slot.detach() for at, slot in enumerate(slots) if isinstance(slot, torch.Tensor)}
    declared = {storage_key(tensors[at]) for at in command.writes if at in tensors}
    watches = {at: WriteCheck(t, storage_key(t) not in declared) for at, t in tensors.items()}
    for tensor in tensors.values():
        context.poison.expose(tensor)
    tensors.update(stand_ins(command, tensors, context.poison, context.device.type))
    given = [tensors.get(at, slot) for at, slot in enumerate(slots)]
    seed = rng.seed_for(context.rank, command.seed)
    states: rng.States | None = {} if command.returns is Returns.GENERATOR else None
    seeded: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    resumed = seeded
    if slots and isinstance(slots[0], Suspended):
        given[0], resumed = slots[0].generator, slots[0].resumed()
    elif command.seed != NO_SEED:
        seeded = rng.seeded_function(seed, context.device.type, states)
    try:
        for watch in watches.values():
            watch.open()
        with function.loaded(context.shared.stall_after) as target:
            generators = function.generators(context.rank, command.seed)
            args, kwargs = fill(command.arguments, [*given, *generators], function.copies)
            gradients = ArgumentGradients(command, given)
            with seeded, _modes(command.modes, context.shared.stall_after), resumed:
                result = _run(context, target, args, kwargs)
        if context.device.asynchronous:
            context.device.land([*slots, *trees.find(result, torch.Tensor)])
        gradients.write_back(function.name, context.poison)
    finally:
        for watch in watches.values():
            watch.close()
        stray = [at for at, w in watches.items() if w.storage not in declared and w.was_written()]
        written += [slots[position] for position in stray]
    if stray:
        raise UsageError(
            f"{function.name} wrote to {command.names[stray[0]]}, which is read-only. "
            "Name the parameter in `mutates`, make the same write in the propagator, or clone it"
        )
    gradients.read_only.refuse_lost(function.name, result)
    for position in command.writes:
        if position in watches and watches[position].was_rebound():
            raise UsageError(
                f"{function.name} changed the shape or storage of {command.names[position]}, which "
                "its handle cannot follow. Write with copy_(), or return the new tensor"
            )
    if command.returns is Returns.NOTHING:
        return [Bundle(None)]
    if states is not None:
        return [Suspended(function.name, result, seed, context.device.type, states)]
    if command.returns is Returns.VALUE:
        return [by_value(context, result)]
    skeleton, found = lift(result, (torch.Tensor, OpaqueRef))
    found = [_detached(item) if isinstance(item, torch.Tensor) else item for item in found]
    del result  # so that the only other users of a storage are those that outlive the call
    if isinstance(command.returns, Promise):
        return keep_promise(function.name, command.returns, skeleton, found, slots) or [
            Bundle(None)
        ]
    metas = [Meta.of(item).dense() if isinstance(item, torch.Tensor) else None for item in found]
    items = [
        unshared(item, meta) if meta else item for item, meta in zip(found, metas, strict=True)
    ]
    return [Bundle((skeleton, metas), items)]


class _Raised(Exception):
    """Carries a user's error past context managers, which cannot handle a frozen one."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def _run(
    context: Context,
    target: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    worker = os.getpid()
    try:
        result = context.runner.run(target, args, kwargs)
    except BaseException as error:
        if os.getpid() != worker:
            end_child(error)
        raise _Raised(error) from None
    if os.getpid() != worker:
        end_child(None)
    return result


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    """Later ops may write to it, and they do not run in inference mode."""
    if not tensor.is_inference():
        return tensor.detach()
    return Meta.of(tensor).view(tensor.untyped_storage(), int(tensor.storage_offset()))


@contextlib.contextmanager
def _modes(modes: Modes, patience: float) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(settings.for_function(modes.settings, patience))
        if modes.inference:
            stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.set_grad_enabled(modes.grad))
        for device, dtype in modes.autocast:
            stack.enter_context(torch.autocast(device, dtype))
        stack.callback(torch.set_default_device, None)  # or it would apply to this stream's ops
        yield
