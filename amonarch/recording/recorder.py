"""Runs a function's body with its commands held back, and watches what it does in Python."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from amonarch.controller.future import Future
from amonarch.controller.sites import Site, describe
from amonarch.errors import UsageError
from amonarch.handles.capture import Capture, Step, capturing, open_capture
from amonarch.handles.handle import AnyHandle, Handle, OpaqueHandle, place_of, ref_of, wrap
from amonarch.handles.loans import Phase
from amonarch.handles.place import Signature
from amonarch.handles.refs import Ref, Storage
from amonarch.recording.answers import Answers, answering
from amonarch.recording.guards import ARGUMENT, Guards, names_of
from amonarch.recording.hyperparameters import HyperparameterTrace
from amonarch.recording.seeds import SeedTracer
from amonarch.recording.signature import (
    arguments_by_name,
    attributes_of,
    offset_in,
    shown_offset_in,
)
from amonarch.recording.state.checks import Guard
from amonarch.recording.state.footprint import Footprint
from amonarch.recording.state.logs import Addition
from amonarch.recording.state.reads import Reads
from amonarch.recording.state.tracing import BodyTracer, is_ours
from amonarch.recording.state.variables import ABSENT, keys_of, size_of
from amonarch.recording.training import OptimizerTracer
from amonarch.sharding.ops.mirrors import refresh
from amonarch.shipping import trees
from amonarch.torch_compat.autograd import TENSOR_HOOK_TABLES, any_requires_grad, hooks_of
from amonarch.torch_compat.dispatcher import NoFunctionHooks
from amonarch.torch_compat.modules import run_first
from amonarch.torch_compat.patches import Patch
from amonarch.torch_compat.tensors import version_of

T = TypeVar("T")

_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class Recorder(Capture):
    """`formals` stand for the arguments. `seen` has the other handles from outside."""

    recording = True
    #: Whether its replays are a node of the caller's graph, which then sees to the gradients.
    under_autograd = False

    def __init__(
        self,
        name: str,
        arguments: Sequence[AnyHandle],
        varying: Collection[str],
        trace: HyperparameterTrace,
        compiling: bool,
    ) -> None:
        super().__init__()
        self.name = f"the compiled function {name}"
        self.guards = Guards()
        self.footprint = Footprint(self._met)
        self.seeds = SeedTracer()
        self.optimizers = OptimizerTracer(self.guards, varying, trace)
        self.answers = Answers(self.optimizers, compiling)
        self.was_refused_a_read = False
        self.seen: dict[int, Handle] = {}
        self.entry_grads: dict[int, torch.Tensor | None] = {}
        #: The signatures that refs from outside had, if the body has changed their spreads.
        self.entry_signatures: dict[Ref, Signature] = {}
        #: The memory whose spread the body's writes may have changed.
        self.related: set[Storage] = set()
        self._frozen: list[Handle] = []
        #: The hooks that each leaf from outside had, in each of its tables.
        self._entry_hooks: list[tuple[Handle, str, dict[int, object]]] = []
        self._versions: dict[int, int] = {}
        stand_ins: dict[int, AnyHandle] = {}
        for at, handle in enumerate(arguments):
            if id(handle) not in stand_ins:
                stand_ins[id(handle)] = self._formal(handle, at)
        self.formals = [stand_ins[id(handle)] for handle in arguments]
        self.formal_refs = [ref_of(formal) for formal in self.formals]
        self.saw(self.formals)

    def _formal(self, handle: AnyHandle, at: int) -> AnyHandle:
        """With a ref of its own, so that it is told from a capture of the same tensor."""
        controller = place_of(handle).controller
        self.admit(controller)
        refresh(ref_of(handle))
        ref = Ref(controller.new_id(), _never_sent, ref_of(handle).signature)
        ref_of(handle).shared_storage().admit(ref)
        formal: AnyHandle = wrap(ref, offset_in(handle), shown_offset_in(handle))
        vars(formal).update(attributes := attributes_of(handle))
        self.footprint.found(tuple(attributes.values()), f"{ARGUMENT}tensor")
        if isinstance(handle, OpaqueHandle) and isinstance(formal, OpaqueHandle):
            formal.groups, formal.leads = handle.groups, handle.leads
        return formal

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # Autocast keeps casts of weights, which must pass neither in nor out.
        torch.clear_autocast_cache()
        try:
            with capturing(self), answering(_answers, self.footprint):
                for optimizer in _optimizers:
                    self.optimizers.watch(optimizer)
                    self._note_grads(_parameters_of(optimizer))
                yield
        finally:
            torch.clear_autocast_cache()
            self.optimizers.restore()

    def run(
        self, fn: Callable[..., T], name: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> T:
        """Runs the body, and notes what it reads."""
        given = arguments_by_name(fn, args, kwargs)
        self.footprint.found(fn, name)
        for parameter, argument in given.items():
            for leaf in argument.constants:
                self.footprint.found(leaf, ARGUMENT + parameter)
        returned = BodyTracer(Reads(self.footprint)).run(fn, args, kwargs)
        self.footprint.consume([returned])
        for handle in trees.find([returned], Handle):
            if not self.is_outside(handle):
                refresh(ref_of(handle))
        self._check_finished()
        for parameter, argument in given.items():
            if argument.has_changed():
                raise UsageError(
                    f"{name} changes its argument `{parameter}`, which a replay would not repeat; "
                    "return the new value, or copy_() into a tensor on the mesh"
                )
        return returned

    def _met(self, value: object) -> None:
        if isinstance(value, Optimizer):
            self.follow(value)
        elif isinstance(value, torch.nn.Module) and is_ours(type(value)):
            # The wrapper of `torch.compile`, whose own code is not followed.
            self.footprint.found(tuple(value.children()), self.footprint.name_of(value) or "")
        elif isinstance(value, torch.Generator):
            self.seeds.watch(value)
        elif isinstance(value, Handle) and self.is_outside(value):
            self.saw([value])
            name = self.footprint.name_of(value)
            with NoFunctionHooks():
                if not value.requires_grad:
                    if not self.optimizers.stepping:  # or it is the optimizer's own state
                        self._frozen.append(value)
                elif value.is_leaf:
                    flag = (getattr, value, "requires_grad", ABSENT)
                    self.footprint.read(flag, f"{name}.requires_grad")
                    for table in TENSOR_HOOK_TABLES:
                        self._entry_hooks.append((value, table, dict(getattr(value, table) or {})))
                    if not self.under_autograd:
                        self.footprint.read((hooks_of, value), f"the hooks of {name}")

    def guard_on_frozen(self) -> list[Guard]:
        """One for all the tensors that did not require grad, which are most of them."""
        variable = (_any_trainable, tuple(self._frozen))
        return [Guard(variable, False, "requires_grad")] if self._frozen else []

    def follow(self, optimizer: Optimizer) -> None:
        """Its settings may vary between replays, so they have guards of their own."""
        self.optimizers.follow(optimizer)
        for group in optimizer.param_groups:
            self.footprint.read((len, group), f"{ARGUMENT}param_groups")
            self.footprint.read((dict.get, group, "params", ABSENT), "params")
            self.footprint.leave_to_others(group)
        self.saw(_parameters_of(optimizer))

    def hand_over(self, results: Sequence[AnyHandle], new: Sequence[Ref]) -> list[Ref]:
        """The refs that each replay must leave behind, beside the `new` ones of its results."""
        return []

    def objection(self, additions: Sequence[Addition]) -> str | None:
        """Why not even this call may be a replay, to follow the function's name."""
        if self.was_refused_a_read:  # and went on another way than an eager call would
            return "tries to read a tensor's value, and catches the error"
        if self.under_autograd and self._changed_hooks():  # which no guard watches
            return "changes the hooks of a parameter"
        for addition in additions:
            if any_requires_grad(*self.own_tensors(addition.value)):
                return f"adds a tensor that requires grad to `{addition.name}`, not its detach()"
        return None

    def rewind_if_needed(self, grads: Sequence[object], additions: Sequence[Addition]) -> bool:
        """Undoes a body whose recording would be wrong even once, so that it can run eagerly.

        It has left tensors for its next run, which would be dropped, or has computed with the
        stand-in for a setting or a seed. It has set `grads`.
        """
        restless, read = self.guards.restless, self.guards.unread_logs()
        behind = [log.name for log in read if log.is_behind]
        holders = [guard for guard in restless if self.has_own_tensors(_kept_in(guard))]
        leaves_tensors = holders or (restless and self.has_own_tensors(grads))
        misled = self.optimizers.trace.has_escaped or self.footprint.saw_a_seed
        needed = bool(leaves_tensors or misled or (restless and self.under_autograd))
        possible = not self.guards.unguarded and all(map(self.footprint.can_undo, restless))
        if objection := self.objection(additions):
            lasting = [guard for guard in restless if not self.footprint.can_undo(guard)]
            if deed := self.footprint.spent or (lasting and f"changes {names_of(lasting)}"):
                self.rewind()
                raise UsageError(
                    f"{self.name} {objection}, so it has to run again eagerly. But it also {deed}, "
                    "which cannot be undone. Do one of the two outside it"
                )
            self.guards.unguarded, needed, possible = objection, True, True
        if (needed and possible) or holders or behind:
            self.rewind()
        if holders and not possible:
            raise UsageError(
                f"{self.name} reads {names_of(holders)} and then keeps a tensor there, which no "
                "replay would renew; return the tensor, or copy_() it into one made outside"
            )
        if behind:
            raise UsageError(
                f"{self.name} reads `{behind[0]}`, to which a compiled function has appended a "
                "literal None or 1. That counts its recordings, and not its replays. Append "
                "another value, or append outside that function"
            )
        for log in read:
            log.is_read = True
        return needed and possible

    def rewind(self) -> None:
        """Puts back the variables, the hooks and the gradients that the body has set."""
        self.footprint.undo()
        for table, entries in self._changed_hooks():
            table.clear()
            table.update(entries)
        with NoFunctionHooks():
            for key, handle in self.seen.items():
                if handle.is_leaf and handle.grad is not self.entry_grads[key]:
                    handle.grad = self.entry_grads[key]

    def _changed_hooks(self) -> list[tuple[dict[int, object], dict[int, object]]]:
        """Each table that the body has changed, with what it held."""
        with NoFunctionHooks():
            pairs = [(getattr(leaf, name), entries) for leaf, name, entries in self._entry_hooks]
        return [(table, entries) for table, entries in pairs if (table or {}) != entries]

    def start_over(self) -> bool:
        """Rewinds a body that was cut short. Says whether it can run again as if it had not run."""
        self.rewind()
        return self.footprint.is_as_found()

    def has_own_tensors(self, tree: object, objects: bool = True) -> bool:
        return bool(self.own_tensors(tree, objects))

    def own_tensors(self, tree: object, objects: bool = True) -> list[AnyHandle]:
        """Those that belong to one call."""
        formals = set(self.formal_refs)
        handles: list[AnyHandle] = trees.find([tree], (Handle, OpaqueHandle), objects=objects)
        return [h for h in handles if not self.is_outside(h) or ref_of(h) in formals]

    def _check_finished(self) -> None:
        self.optimizers.check_settings()
        self.optimizers.restore()
        if not self.optimizers.counters.finish():
            raise UsageError(
                f"an optimizer in {self.name} reads a value of its state that depends on the "
                "gradients, which only the workers have; step it after each call"
            )
        for loan in self.loans:
            if loan.phase is not Phase.RETURNED:
                raise UsageError(
                    f"a borrow made inside {self.name} must be dropped there, since each "
                    f"replay would make it again. It was made at:\n{describe(loan.site)}"
                )

    def close(self) -> None:
        self.seeds.restore()
        del self.footprint  # which holds all that the body met, and this object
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
        return ref_of(handle).id not in self.made

    def saw(self, handles: Sequence[object]) -> None:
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

    def was_written(self, handle: AnyHandle) -> bool:
        """As autograd sees it, so through a view too."""
        key = id(handle)
        return key in self.seen and _version_of(self.seen[key]) != self._versions[key]

    def add(self, steps: Iterable[Step], site: Site, future: Future[Any] | None) -> None:
        steps = list(steps)
        super().add(steps, site, future)
        for step in steps:
            self.optimizers.counters.note(step, self.optimizers.stepping)

    def number_in(self, handle: Handle) -> float | None:
        return self.optimizers.counters.read(handle) if self.optimizers.stepping else None

    def read_hint(self) -> str:
        self.was_refused_a_read = True
        return ", or step this optimizer after each call" * self.optimizers.stepping

    def drawing_from(self, generator: torch.Generator) -> None:
        self.seeds.drawing_from(generator)

    def rebinding(self, handle: Handle) -> None:
        if self.is_outside(handle):
            raise UsageError(
                f"{self.name} changes the `.data` or the shape of a tensor from outside, which a "
                "replay would not repeat; write the new values with copy_()"
            )

    def relating(self, ref: Ref) -> None:
        self.related.add(ref.shared_storage())

    def respreading(self, ref: Ref) -> None:
        if ref.id not in self.made:
            self.entry_signatures.setdefault(ref, ref.signature)

    def dropping(self, storage: Storage) -> None:
        if not storage.members.keys() <= self.made.keys():
            raise UsageError(
                f"{self.name} drops a tensor from outside, which its next replay would need; "
                "drop it after the call"
            )


def _kept_in(guard: Guard) -> object:
    """With all of a container of which the body has only asked the size or the keys."""
    getter, holder = guard.variable[:2]
    return holder if getter in (len, size_of, keys_of) else guard.now()


def _parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _any_trainable(tensors: Sequence[Handle]) -> bool:
    return bool(any_requires_grad(*tensors))


def _version_of(handle: Handle) -> int:
    with NoFunctionHooks():
        return 0 if handle.is_inference() else version_of(handle)


def _never_sent(ref: int) -> None:
    pass


def _recorder() -> Recorder | None:
    capture = open_capture()
    return capture if isinstance(capture, Recorder) else None


def _answers() -> Answers | None:
    recorder = _recorder()
    return None if recorder is None else recorder.answers


def _before_step(optimizer: Optimizer, *_: object) -> None:
    _optimizers.add(optimizer)
    if (recorder := _recorder()) is not None:
        recorder.follow(optimizer)
        recorder.optimizers.before_step(optimizer)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if (recorder := _recorder()) is not None:
        recorder.optimizers.after_step(optimizer)


def note_optimizers() -> Callable[[], bool]:
    """Gives a test of whether one has lost state since, as it does when a job is rolled back."""

    def size(optimizer: Optimizer) -> int:
        return sum(map(len, optimizer.state.values()))

    sizes = [(weakref.ref(optimizer), size(optimizer)) for optimizer in _optimizers]
    return lambda: any((live := ref()) is not None and size(live) < then for ref, then in sizes)


@Patch.RECORDED_STEPS.once
def watch_optimizers() -> None:
    hook = register_optimizer_step_pre_hook(_before_step)
    run_first(hook)  # or it would miss the state that another hook makes for a fused optimizer
    Patch.RECORDED_STEPS.undoing.callback(hook.remove)
    Patch.RECORDED_STEPS.undoing.callback(register_optimizer_step_post_hook(_after_step).remove)
