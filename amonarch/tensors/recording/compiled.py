"""`compile`: the cache of one function's recordings."""

from __future__ import annotations

import functools
import inspect
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from amonarch.errors import UsageError
from amonarch.tensors.capture import open_capture
from amonarch.tensors.recording.hyperparameters import Trace
from amonarch.tensors.recording.recorder import Recorder, watch_optimizers
from amonarch.tensors.recording.recording import Recording
from amonarch.tensors.recording.signature import Template, key_of_call

P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T")

RECORDINGS = 64
_RECORDINGS_IN_A_ROW = 16
_BACKENDS = (None, "inductor", "cudagraphs")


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
        self._recordings: dict[Any, list[Recording]] = {}
        self._count = 0
        self._varying = {"lr"}
        self._in_a_row = 0
        self._warned = False
        self._attribute = f"_compiled_{id(self)}"

    def __repr__(self) -> str:
        return f"<compiled function {self._name}, {self._count} recordings>"

    @overload
    def __get__(self, instance: None, owner: Any = None) -> Self: ...
    @overload
    def __get__(
        self: Compiled[Concatenate[Any, Q], T], instance: object, owner: Any = None
    ) -> Compiled[Q, T]: ...
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """Each instance has recordings of its own, which go with it."""
        if instance is None:
            return self
        if self._attribute not in vars(instance):
            bound = types.MethodType(self._fn, instance)
            vars(instance)[self._attribute] = Compiled(bound, *self._options)
        return vars(instance)[self._attribute]

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self._fn, *self._options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        capture = open_capture()
        if isinstance(capture, Recorder):
            capture.look_into([self._fn])
            return self._fn(*args, **kwargs)
        arguments = Template((args, kwargs))
        key = key_of_call(self._name, arguments)
        if self._eager_calls:
            result = self._fn(*args, **kwargs)
            self._eager_calls -= 1
            return result
        recording, grads = self._recording_for(key, arguments)
        return recording.replay(arguments.handles, grads)  # type: ignore[no-any-return]

    def _recording_for(self, key: Any, arguments: Template) -> tuple[Recording, Any]:
        """A recording that fits, and the state of the gradients as the call found them."""
        candidates = self._recordings.get(key, [])
        unconfirmed = None
        for recording in candidates:
            if recording.fits(arguments.handles):
                if (grads := recording.grads_now()) in recording.verified:
                    self._in_a_row = 0
                    if len(self._recordings) > 1:
                        self._recordings[key] = self._recordings.pop(key)
                    return recording, grads
                unconfirmed = unconfirmed or recording
        if unconfirmed is not None:
            return self._confirm(key, unconfirmed, arguments)
        if candidates and self._varying:
            self._varying.update(candidates[0].guards.changed_settings())
        return self._keep(key, self._record(arguments))

    def _confirm(self, key: Any, first: Recording, arguments: Template) -> tuple[Recording, Any]:
        """Records once more: to verify, or since the body may branch on which gradients exist."""
        first.check(arguments.handles)
        grads = first.grads_now()
        second = self._record(arguments)
        where = first.divergence(second)
        if where is None:
            first.verified[grads] = second.grads_set
            return first, grads
        if grads != first.first_grads and (first.verified or second.uses_other_grads(first)):
            return self._keep(key, second)
        if first.trace.values and not first.divergence(self._record(arguments, first.trace.values)):
            # It does more with a setting than tracing follows, so each value needs a recording.
            self._varying.clear()
            self._recordings, self._count = {}, 0
            return self._keep(key, self._record(arguments))
        raise RuntimeError(
            f"the second recording of {self._name} diverges from the first {where}\n"
            "A replay repeats the first, so the function must not depend on Python state that "
            "changes. Pass that state as an argument, or keep it in a tensor"
        )

    def _record(self, arguments: Template, stand_ins: Sequence[float] = ()) -> Recording:
        recorder = Recorder(self._name, arguments.handles, self._varying, Trace(stand_ins))
        try:
            args, kwargs = given = arguments.filled(recorder.formals)
            before = Template(given)
            with recorder.running([self._fn, *arguments.leaves]):
                returned = self._fn(*args, **kwargs)
                recorder.check_finished()
                after = Template(given)
                if not before.is_like(after) or [*map(id, before.handles)] != [
                    *map(id, after.handles)
                ]:
                    raise UsageError(
                        f"{self._name} changes a list, dict or dataclass that it was passed, which "
                        "a replay would not repeat; return the new value, or copy_() into the old"
                    )
                return Recording(recorder, returned, arguments.handles)
        finally:
            recorder.close()

    def _keep(self, key: Any, recording: Recording) -> tuple[Recording, Any]:
        verify, _, backend = self._options
        if backend == "cudagraphs" and recording.device not in (None, "cuda"):
            raise UsageError(
                "backend='cudagraphs' needs a mesh on CUDA, and this one is on the CPU; "
                "use backend='inductor', or none"
            )
        recording.define(backend)
        if not verify and not recording.needs_verifying:
            recording.verified[recording.first_grads] = recording.grads_set
        self._recordings[key] = [recording, *self._recordings.pop(key, [])]
        self._count += 1
        self._in_a_row += 1
        evicting = self._count > RECORDINGS
        if evicting:
            oldest = next(iter(self._recordings))
            self._recordings[oldest].pop()
            self._count -= 1
            if not self._recordings[oldest]:
                del self._recordings[oldest]
        if (evicting or self._in_a_row >= _RECORDINGS_IN_A_ROW) and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self._name} keeps being recorded anew, which is slower than running it eagerly. "
                "Pass values that change as tensors, and pad shapes that change to a few sizes. If "
                "it reads gradients made outside, keep them with zero_grad(set_to_none=False)",
                RuntimeWarning,
                stacklevel=4,
            )
        return recording, recording.first_grads


@overload
def compile(
    fn: Callable[P, T], *, verify: bool = True, warmup: int = 0, backend: str | None = None
) -> Compiled[P, T]: ...
@overload
def compile(
    *, verify: bool = True, warmup: int = 0, backend: str | None = None
) -> Callable[[Callable[P, T]], Compiled[P, T]]: ...
def compile(
    fn: Any = None, *, verify: bool = True, warmup: int = 0, backend: str | None = None
) -> Any:
    """Records `fn` once for each signature, and then replays it with one message.

    The first `warmup` calls run eagerly. With `verify`, the first reuse of a recording records
    again and compares. `backend` is "inductor" or "cudagraphs", for the runs of pure ops.
    """
    if fn is None:
        return functools.partial(compile, verify=verify, warmup=warmup, backend=backend)
    return Compiled(fn, verify, warmup, backend)
