"""`compile`: the cache of one function's recordings."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from amonarch.errors import UsageError
from amonarch.functions.gradients import claim_all_gradients
from amonarch.handles.capture import open_capture
from amonarch.handles.handle import AnyHandle
from amonarch.handles.rng import replayed_seeds
from amonarch.recording.guards import names_of
from amonarch.recording.hyperparameters import HyperparameterTrace
from amonarch.recording.recorder import Recorder, note_optimizers, watch_optimizers
from amonarch.recording.recording import GradStates, Recording
from amonarch.recording.signature import CallArguments
from amonarch.recording.state.checks import Guard
from amonarch.recording.state.tracing import enter
from amonarch.recording.state.variables import alike
from amonarch.shipping import reloads

P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T")

RECORDINGS = 64
_RECORDINGS_IN_A_ROW = 16
_BACKENDS = (None, "inductor", "cudagraphs")
_MOVE_IT = "Do that outside the function, or keep the state in a tensor on the mesh"
_LOSES_COUNT = "does more than arithmetic with an optimizer's count of steps"
_MAKES_STATE = "an optimizer makes new state in every call. Make the optimizer outside the function"
_STEADY_IT = (
    "That is slower than running it eagerly. Pass values that change as tensors, and pad shapes "
    "that change to a few sizes. If it reads gradients made outside, keep them with "
    "zero_grad(set_to_none=False)"
)


class _FirstStep(Exception):
    """An optimizer began to make its state in a recording, and all of that has been undone."""


class Compiled(Generic[P, T]):
    """A function that is recorded once for each signature, and then replayed."""

    def __init__(self, fn: Callable[P, T], verify: bool, warmup: int, backend: str | None) -> None:
        if not callable(fn) or inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn):
            raise TypeError(
                f"compile() takes a plain function, which cannot await or yield: {fn!r}"
            )
        if type(warmup) is not int or warmup < 0:
            raise ValueError(f"warmup must be a number of calls, not {warmup!r}")
        if backend not in _BACKENDS:
            raise ValueError(f"backend must be one of {_BACKENDS}, not {backend!r}")
        functools.update_wrapper(self, fn, updated=())
        watch_optimizers()
        self._fn = fn
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._options = (verify, warmup, backend)
        self._eager_calls = warmup
        self._needs_warmup: Callable[[], bool] = lambda: False
        self._recordings: dict[Hashable, list[Recording]] = {}
        self._count = self._recorded = 0
        self._varying = {"lr"}
        self._compiling = False
        #: Whether its last recording was refused, and has left no trace.
        self._was_undone = False
        self._in_a_row = 0
        self._warned = False
        self._attribute = f"_compiled_{id(self)}"

    def __repr__(self) -> str:
        return f"<compiled function {self._name}, {self._count} recordings>"

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Compiled[Concatenate[Any, Q], T], instance: object, owner: type | None = None
    ) -> Compiled[Q, T]: ...
    def __get__(self, instance: object, owner: type | None = None) -> object:
        """Each instance has recordings of its own, which go with it."""
        if instance is None:
            return self
        own = vars(instance).get(self._attribute)
        if own is None or own.__wrapped__.__self__ is not instance:  # a copy has its original's
            bound = types.MethodType(self._fn, instance)
            own = vars(instance)[self._attribute] = Compiled(bound, *self._options)
        return own

    def __reduce__(self) -> tuple[object, ...]:
        return Compiled, (self._fn, *self._options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        capture = open_capture()
        if isinstance(capture, Recorder):
            capture.footprint.found(self._fn, self._name)
            return enter(self._fn, args, kwargs)
        if replayed_seeds.get() is not None:  # it recomputes what was a part of another recording
            return self._fn(*args, **kwargs)
        return self._run(args, kwargs)

    def _run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> T:
        claim_all_gradients()
        return self._call(self._arguments(args, kwargs))

    def _arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> CallArguments:
        return CallArguments(self._name, args, kwargs)

    def _call(self, arguments: CallArguments) -> T:
        if self._needs_warmup():
            self._eager_calls = self._options[1]
        if self._eager_calls:
            result = self._run_eagerly(arguments)
            self._eager_calls -= 1
            self._needs_warmup = note_optimizers()
            return result
        recording = grads = None
        with contextlib.suppress(_FirstStep):
            recording, grads = self._recording_for(arguments)
        if recording is None:
            self._note_no_reuse(f"runs eagerly, because {_MAKES_STATE}", 5)
            return self._run_eagerly(arguments)
        if recording.rewound or grads is None:
            before = recording.guards.restless_values()
            result = self._run_eagerly(arguments)
            if not recording.guards.unguarded and alike(before, recording.guards.restless_values()):
                self._forget(arguments.key, recording)  # it has settled, so a new one may last
            return result
        return self._replay(recording, arguments.handles, grads)

    def _run_eagerly(self, arguments: CallArguments) -> T:
        args, kwargs = arguments.tree
        return self._fn(*args, **kwargs)  # type: ignore[arg-type]

    def _replay(self, recording: Recording, given: Sequence[AnyHandle], grads: GradStates) -> T:
        return recording.replay(given, grads)  # type: ignore[return-value]

    def _recorder(self, arguments: CallArguments, trace: HyperparameterTrace) -> Recorder:
        return Recorder(self._name, arguments.handles, self._varying, trace, self._compiling)

    def _recording_for(self, arguments: CallArguments) -> tuple[Recording, GradStates | None]:
        """A recording that fits, and the state of the gradients as the call found them.

        That is `None` if the recording only shows that the body has to run.
        """
        key = arguments.key
        candidates = self._recordings.get(key, [])
        unconfirmed = spent = None
        for recording in candidates:
            if not recording.fits(arguments.handles):
                continue
            if recording.may_be_incomplete():
                self._forget(key, recording)
                return self._keep(key, self._record(arguments))
            if recording.obstacle:
                spent = spent or recording
            elif (grads := recording.grads_now()) in recording.verified:
                self._in_a_row = 0
                if self._count > 1:
                    candidates.remove(recording)
                    self._recordings[key] = [recording, *self._recordings.pop(key)]
                recording.skip_body()
                return recording, grads
            else:
                unconfirmed = unconfirmed or recording
        if unconfirmed is not None:
            return self._confirm(unconfirmed, arguments)
        if spent is not None and spent.persists:
            self._note_no_reuse(f"runs eagerly, because it {spent.obstacle}. {_MOVE_IT}", 6)
            return spent, None
        if len(candidates) == 1 and self._awaits_first_reuse(first := candidates[0]):
            changed = first.surprises(arguments.handles)
            if changed or (spent is not None and not first.guards.restless):
                return self._verify_despite(changed, first, arguments)
        if candidates and self._varying:
            self._varying.update(candidates[0].guards.changed_settings())
        reloads.watch()
        return self._keep(key, self._record(arguments), spent)

    def _awaits_first_reuse(self, recording: Recording) -> bool:
        return self._options[0] and not (
            recording.verified or recording.rewound or recording.persists
        )

    def _verify_despite(
        self, changed: list[Guard], first: Recording, arguments: CallArguments
    ) -> tuple[Recording, GradStates]:
        """State that changes before a recording has been reused even once is likely a mistake."""
        first.check(arguments.handles)
        second = self._record(arguments)
        where = first.divergence(second)
        if where is None:
            first.verified[first.first_grads] = first.grads_set
            second.verified[second.first_grads] = second.grads_set
        elif not second.rewound and not second.uses_other_grads(first):
            cause = f"{names_of(changed)} changed" if changed else f"It {first.obstacle}"
            raise self._diverges(where, cause)
        return self._keep(arguments.key, second, first if first.obstacle else None)

    def _confirm(self, first: Recording, arguments: CallArguments) -> tuple[Recording, GradStates]:
        """Records once more: to verify, or since the body may branch on which gradients exist."""
        first.check(arguments.handles)
        key, grads = arguments.key, first.grads_now()
        second = self._record(arguments)
        if second.obstacle or second.rewound:
            self._forget(key, first)
            return self._keep(key, second)
        where = first.divergence(second)
        if where is None:
            first.verified[grads] = second.grads_set
            return first, grads
        if grads != first.first_grads and (first.verified or second.uses_other_grads(first)):
            return self._keep(key, second)
        if second.trace.inputs and self._loses_track(second, arguments):
            # It does more with a number than tracing follows, so each value needs a recording.
            counts, self._varying = not self._varying, set()
            self._recordings, self._count = {}, 0
            second = self._record(arguments)
            second.trace.has_escaped |= counts
            return self._keep(key, second)
        raise self._diverges(where, "It depends on state that no guard sees")

    def _loses_track(self, recording: Recording, arguments: CallArguments) -> bool:
        """Whether the same stand-ins give the same ops, where others did not."""
        return not recording.divergence(self._record(arguments, recording.trace.seed))

    def _diverges(self, where: str, cause: str) -> RuntimeError:
        return RuntimeError(
            f"the second recording of {self._name} diverges from the first {where}\n{cause}, so "
            "the first could not be reused even once. Keep that state in a tensor on the mesh, or "
            "pass it as an argument. To let a variable make new recordings, use verify=False"
        )

    def _record(self, arguments: CallArguments, seed: int | None = None) -> Recording:
        recorder = self._recorder(arguments, HyperparameterTrace(seed))
        self._recorded += 1
        self._was_undone = False
        try:
            args, kwargs = arguments.filled(recorder.formals)
            with recorder.running():
                returned = recorder.run(self._fn, self._name, args, kwargs)
                return Recording(recorder, returned, arguments.handles)
        except UsageError as error:
            if recorder.optimizers.made_state:
                if recorder.start_over():
                    raise _FirstStep from None
                raise UsageError(
                    f"an optimizer's first step makes its state, so it cannot be recorded, and "
                    f"{self._name} has effects that cannot be undone to run it eagerly instead. "
                    "Let the first call run eagerly, with compile(warmup=1)"
                ) from None
            asked = recorder.was_refused_a_read and recorder.answers.was_asked_if_compiling
            if self._compiling or not asked or recorder.footprint.unguarded:
                if recorder.under_autograd:
                    self._was_undone = recorder.start_over()
                raise
            undone, refusal = recorder.start_over(), error
        finally:
            recorder.close()
        # It may leave that read out, if it is told that it is being compiled.
        self._compiling = True
        try:
            return self._record(arguments, seed)
        except _FirstStep:
            raise
        except Exception:
            self._compiling = False
            self._was_undone &= undone
            raise refusal from None

    def _keep(
        self, key: Hashable, recording: Recording, spent: Recording | None = None
    ) -> tuple[Recording, GradStates]:
        """`spent` is an earlier one with an obstacle, which this takes the place of."""
        verify, _, backend = self._options
        if backend == "cudagraphs" and recording.device not in (None, "cuda"):
            raise UsageError(
                "backend='cudagraphs' needs a mesh on CUDA, and this one is on the CPU; "
                "use backend='inductor', or none"
            )
        if recording.trace.has_escaped and self._varying:  # each value needs a recording
            self._varying.clear()
            recording.trace.branches.append(lambda: False)
        elif recording.trace.has_escaped:
            recording.run_eagerly(_LOSES_COUNT)
        if not recording.rewound:
            recording.define(backend)
        # A body that deletes a variable could not run a second time.
        if (not verify and not recording.trace.is_exposed) or recording.guards.deletes:
            recording.verified[recording.first_grads] = recording.grads_set
        if spent is not None:
            recording.persists = True
            self._forget(key, spent)
        earlier = self._recordings.pop(key, [])
        self._recordings[key] = [recording, *earlier]
        self._count += 1
        if self._count > RECORDINGS:
            oldest = next(iter(self._recordings))
            self._forget(oldest, self._recordings[oldest][-1])
            self._in_a_row = _RECORDINGS_IN_A_ROW
        changed = earlier[0].guards.changed() if earlier else []
        cause = f", last because {names_of(changed)} changed" if changed else ""
        self._note_no_reuse(f"keeps being recorded anew{cause}. {_STEADY_IT}", 7)
        return recording, recording.first_grads

    def _forget(self, key: Hashable, recording: Recording) -> None:
        if recording in self._recordings.get(key, ()):
            self._recordings[key].remove(recording)
            self._count -= 1
            if not self._recordings[key]:
                del self._recordings[key]

    def _note_no_reuse(self, complaint: str, stacklevel: int) -> None:
        self._in_a_row += 1
        if self._in_a_row >= _RECORDINGS_IN_A_ROW and not self._warned:
            self._warned = True
            warnings.warn(f"{self._name} {complaint}", RuntimeWarning, stacklevel=stacklevel)
