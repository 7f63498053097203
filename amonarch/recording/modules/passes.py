"""The caches of a module's forward and backward recordings, and the node that joins them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from amonarch.errors import UsageError
from amonarch.handles import scope
from amonarch.handles.caches import remember
from amonarch.handles.handle import AnyHandle, Handle, ref_of, wrap
from amonarch.handles.issue import check_access, in_backward
from amonarch.handles.refs import Ref
from amonarch.handles.rng import forward_seeds, replayed_seeds
from amonarch.recording.compiled import RECORDINGS, Compiled, P, T
from amonarch.recording.hyperparameters import HyperparameterTrace
from amonarch.recording.modules.graph import Grads
from amonarch.recording.modules.recorders import BackwardRecorder, ForwardRecorder
from amonarch.recording.recorder import Recorder
from amonarch.recording.recording import GradStates, Recording
from amonarch.recording.signature import CallArguments
from amonarch.sharding.gradients import apart_from_backward
from amonarch.shipping import trees
from amonarch.torch_compat.autograd import forward_ad_active, transforms_active
from amonarch.torch_compat.dispatcher import NoFunctionHooks


class _ModulePass(Compiled[P, T]):
    """Code that a recording refuses runs eagerly, since few users can edit their model."""

    def __init__(self, fn: Callable[P, T], verify: bool, warmup: int, backend: str | None) -> None:
        super().__init__(fn, verify, warmup, backend)
        self._refused: dict[Hashable, str] = {}

    def _situation(self, arguments: CallArguments) -> Hashable:
        return arguments.key

    def _call(self, arguments: CallArguments) -> T:
        if not (why := self._refused.get(self._situation(arguments)) if self._refused else None):
            try:
                return super()._call(arguments)
            except UsageError as error:
                if not self._was_undone:
                    raise
                why, self._was_undone = str(error), False
        self._note_no_reuse(f"runs eagerly, because it cannot be recorded: {why}", 8)
        result = self._run_eagerly(arguments)  # which raises a mistake of the caller's again
        remember(self._refused, self._situation(arguments), why, RECORDINGS)
        return result


class _BackwardPass(_ModulePass[[Grads, Sequence[Handle]], Grads]):
    """That of one recording of forward. It has a recording for each set of incoming gradients."""

    def __init__(self, name: str, verify: bool, backend: str | None, recording: Recording) -> None:
        recorder = cast(ForwardRecorder, recording.recorder)
        assert recorder.handover is not None
        self.graph, self._handover = recorder.graph, recorder.handover
        self.checked = self._handover.checked
        super().__init__(self.graph.backward, verify, 0, backend)
        self.name = self._name = f"the backward of {name}"
        self._seeds = recording.script.seed_positions
        self._drawn = forward_seeds.known(self._seeds)
        # The recording is over, so only the graph keeps these alive.
        alive = [(ref, at) for watcher, at in self._handover.sources if (ref := watcher())]
        self.graph.refs, self.sources = [ref for ref, _ in alive], [at for _, at in alive]

    def run(self, grads: Grads, saved: Sequence[Handle], parameters: Sequence[float]) -> Grads:
        self.graph.parameters = parameters
        return self._call(CallArguments.of_backward(grads, saved))

    def check_whole(self, result: int, entered: Iterable[int]) -> None:
        """Autograd sees the results side by side, and so no gradient that flows between them."""
        if self.graph.feeds(result, entered):
            raise UsageError(
                f"{self.name} is a replay, which keeps the gradient of a tensor that the module "
                "both gives out and goes on to use, such as a hidden state. To see or to change "
                "that gradient, call the module that was given to compile()"
            )

    def _recorder(self, arguments: CallArguments, trace: HyperparameterTrace) -> Recorder:
        usual = self._name, arguments.handles, (), trace, self._compiling
        return BackwardRecorder(self.graph, self._handover, self._seeds, *usual)

    def _record(self, arguments: CallArguments, seed: int | None = None) -> Recording:
        self._recall_seeds()
        with self.graph.set_aside():
            return super()._record(arguments, seed)

    def _recall_seeds(self) -> None:
        """The graph may be far older than any that eager code keeps."""
        for seed in self._drawn:
            forward_seeds.note(*seed)

    def _run_eagerly(self, arguments: CallArguments) -> Grads:
        self._recall_seeds()
        seeds = {seed: int(self.graph.parameter(at)) for seed, at in self._seeds.items()}
        token = replayed_seeds.set(seeds)
        try:
            with self.graph.set_aside(), apart_from_backward():
                return super()._run_eagerly(arguments)
        finally:
            replayed_seeds.reset(token)


class _IssuedForward(NamedTuple):
    backward: _BackwardPass
    parameters: Sequence[float]
    results: list[Handle]
    saved: list[Handle]
    checked: list[Handle]


class CompiledModule(torch.autograd.Function):
    """The forward has been issued already. This gives its results their place in the graph."""

    @staticmethod
    def forward(ctx: Any, call: _IssuedForward, *inputs: Handle) -> tuple[Handle, ...]:
        ctx.set_materialize_grads(False)
        check_access(call.checked, ["a tensor that backward needs"] * len(call.checked))
        ctx.save_for_backward(*call.saved, *call.checked)
        ctx.call = call._replace(results=[], saved=[], checked=[])
        ctx.watched, ctx.check_whole = set(), call[0].check_whole
        return tuple(call.results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Grads:  # type: ignore[override]
        backward, parameters = ctx.call[:2]
        if torch.is_grad_enabled():
            raise UsageError(
                f"{backward.name} is a replay, which autograd cannot differentiate again; for "
                "create_graph=True, call the module that was given to compile()"
            )
        if forward_ad_active() or not all(isinstance(g, Handle | None) for g in grads):
            raise UsageError(
                f"{backward.name} is a replay, which takes no batched, dual or local gradients; "
                "for those, call the module that was given to compile()"
            )
        for result in ctx.watched:
            backward.check_whole(result, [at for at, grad in enumerate(grads) if grad is not None])
        saved = ctx.saved_tensors[: len(backward.sources)]
        return None, *backward.run(grads, saved, parameters)


class ForwardPass(_ModulePass[..., object]):
    """A call that cannot be replayed runs eagerly, whatever the reason."""

    def __init__(self, module: nn.Module, verify: bool, warmup: int, backend: str | None) -> None:
        super().__init__(module.forward, verify, warmup, backend)
        self._module, self._name = module, type(module).__name__
        self._backwards = weakref.WeakKeyDictionary[Recording, _BackwardPass]()
        self._refusal: str | None = None
        #: The classes of arguments in which it has been seen to keep tensors, such as a cache.
        self._keepers: set[type] = set()
        # A recomputation must save what the forward before it saved, so it goes the same way.
        self._was_eager = False
        self._mesh: Hashable = None

    def _arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> CallArguments:
        if not in_backward():
            self._mesh = scope.active_mesh()
        return CallArguments(self._name, args, kwargs, under_autograd=True, mesh=self._mesh)

    def _situation(self, arguments: CallArguments) -> Hashable:
        return arguments.key, self._module.training

    def _run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if transforms_active() or forward_ad_active() or (self._was_eager and in_backward()):
            return self._fn(*args, **kwargs)
        return super()._run(args, kwargs)

    def _call(self, arguments: CallArguments) -> object:
        objects = arguments.objects
        why = self._refusal if torch.is_grad_enabled() else None
        for kind in self._keepers.intersection(map(type, objects)):
            why = f"keeps tensors in its argument, a {kind.__name__}"
        if why is not None:
            if torch.is_grad_enabled():
                self._note_no_reuse(f"runs eagerly, because it {why}", 7)
            return self._run_eagerly(arguments)
        count = self._recorded
        before = [trees.find(held, Handle) for held in objects]
        result = super()._call(arguments)
        for held, handles in zip(objects, before, strict=True) if self._recorded > count else ():
            if [*map(id, trees.find(held, Handle))] != [*map(id, handles)]:
                self._keepers.add(type(held))
                self._count -= len(self._recordings.pop(arguments.key, ()))
        return result

    def _run_eagerly(self, arguments: CallArguments) -> object:
        self._was_eager = self._was_eager or not in_backward()
        return super()._run_eagerly(arguments)

    def _recorder(self, arguments: CallArguments, trace: HyperparameterTrace) -> Recorder:
        usual = self._name, arguments.handles, self._varying, trace, self._compiling
        return ForwardRecorder(self._module, *usual)

    def _record(self, arguments: CallArguments, seed: int | None = None) -> Recording:
        recording = super()._record(arguments, seed)
        self._refusal = cast(ForwardRecorder, recording.recorder).refusal or self._refusal
        return recording

    def _confirm(self, first: Recording, arguments: CallArguments) -> tuple[Recording, GradStates]:
        return (first, ()) if in_backward() else super()._confirm(first, arguments)

    def _replay(
        self, recording: Recording, given: Sequence[AnyHandle], grads: GradStates
    ) -> object:
        self._was_eager = self._was_eager and in_backward()
        made, parameters = recording.launch(given)
        results = recording.results.handles(made, given)
        if cast(ForwardRecorder, recording.recorder).handover is not None:
            if (backward := self._backwards.get(recording)) is None:
                verify, _, backend = self._options
                backward = _BackwardPass(self._name, verify, backend, recording)
                self._backwards[recording] = backward
            _attach(backward, parameters, given, made, results)
        return recording.results.assemble(results)


def _attach(
    backward: _BackwardPass,
    parameters: Sequence[float],
    given: Sequence[Any],
    made: Sequence[Ref],
    results: list[Any],
) -> None:
    graph, refs, passed = backward.graph, [*map(ref_of, given), *made], [*given, *results]
    call = _IssuedForward(
        backward,
        parameters,
        [results[at] for at in graph.results],
        [wrap(refs[at], getattr(refs[at], "offset", 0)) for at in backward.sources],
        [passed[at] if isinstance(at, int) else at for at in backward.checked],
    )
    with NoFunctionHooks():
        CompiledModule.apply(call, *(given[at] for at in graph.arguments), *graph.leaves)
