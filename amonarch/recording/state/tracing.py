"""Follows a body instruction by instruction, beside any debugger or coverage tool."""

from __future__ import annotations

import enum
import functools
import gc
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, Protocol, TypeVar

from amonarch.recording.state.bytecode import Access, cell_slots, listing_of
from amonarch.recording.state.interpreter import SUPPORTED, Slots
from amonarch.recording.state.stepping import HAS_MONITORING, Step, stepper
from amonarch.recording.state.variables import Use
from amonarch.shipping.user_code import is_users

T = TypeVar("T")
TraceFunction = Callable[..., "TraceFunction | None"]


class Follow(enum.Enum):
    """Whether a module's code is followed."""

    ALWAYS = enum.auto()
    #: Only when followed code calls it, since amonarch uses it for its own ends too.
    FROM_BODY = enum.auto()
    #: What it calls may be followed.
    NEVER = enum.auto()
    #: Nor is anything that it calls: it logs, imports or keeps books, and gives the body no data.
    NOR_CALLEES = enum.auto()


_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_MODULES = dict.fromkeys(sys.stdlib_module_names, Follow.FROM_BODY) | {
    module: policy
    for modules, policy in [
        ("__main__ amonarch.demo torch.nn torch.optim", Follow.ALWAYS),
        ("torch numpy sympy mpmath cloudpickle typing_extensions", Follow.FROM_BODY),
        ("pynng cffi anyio trio", Follow.FROM_BODY),
        ("amonarch re torch._dynamo torch._compile torch._ops", Follow.NEVER),
        ("importlib _frozen_importlib linecache typing traceback", Follow.NOR_CALLEES),
        ("warnings _py_warnings torch.autograd.profiler", Follow.NOR_CALLEES),
        ("torch._subclasses torch._library.simple_registry torch.utils._stats", Follow.NOR_CALLEES),
    ]
    for module in modules.split()
}
# The collector calls most of these, at any time. The last three keep a cache, keep a serial
# number, and start CUDA, as an optimizer's first step does.
_BOOKKEEPING = (
    *(".__del__", "Dictionary.__init__.<locals>.remove", "WeakSet.__init__.<locals>._remove"),
    *("finalize.__call__", "_slotnames", "RemovableHandle.__init__", "_lazy_init"),
)
# Nothing in these is followed either. The rest of `logging` is, as a body may ask for a level.
_OUTPUTS = {
    *(
        ("logging", kind + name)
        for kind in ("", "Logger.", "LoggerAdapter.")
        for name in ("debug", "info", "warning", "error", "exception", "critical", "log")
    ),
    *(
        ("tqdm.std", f"tqdm.{name}")
        for name in ("update", "refresh", "write", "set_description", "set_postfix")
    ),
}


@functools.cache
def policy_of(module: str | None) -> Follow:
    if module in _MODULES:
        return _MODULES[module]
    if module and module.startswith("namedtuple_"):
        return Follow.FROM_BODY
    return policy_of(module.rpartition(".")[0]) if module else Follow.ALWAYS


def _module_of(code: CodeType, variables: dict[str, Any]) -> str | None:
    """The code that amonarch generates has a file, but no module."""
    name: str | None = variables.get("__name__")
    return "amonarch" if name is None and code.co_filename.startswith(_PACKAGE) else name


def is_program(module: str | None) -> bool:
    """Whether it is the script or one of the user's own modules, and no library."""
    is_imported = getattr(sys.modules.get(module or ""), "__spec__", None) is not None
    return module == "__main__" or not is_imported or is_users(module)


def is_ours(kind: type) -> bool:
    return policy_of(kind.__module__) is Follow.NEVER


def is_output(function: object) -> bool:
    """Whether it only shows its arguments to the user."""
    if type(function) is MethodType:
        function = function.__func__
    if type(function) is not FunctionType:
        return function is print
    return (function.__globals__.get("__name__"), function.__code__.co_qualname) in _OUTPUTS


def is_followed(function: object) -> bool:
    if type(function) is not FunctionType:
        return False
    return policy_of(_module_of(function.__code__, function.__globals__)) is not Follow.NEVER


class BodyWitness(Protocol):
    def entered(self, frame: FrameType, first: object) -> None:
        """`first` is the first argument."""

    def made_cells(self, ids: Iterable[int]) -> None:
        """Also for a frame that is not followed, since one of its closures may be."""

    def accessing(self, frame: FrameType, access: Access, operands: list[object]) -> None:
        """Called before the instruction runs."""

    def missed(self, what: str) -> None:
        """Some of what the body did was not seen."""


def enter(fn: Callable[..., T], args: Sequence[object], kwargs: Mapping[str, object]) -> T:
    """The one function of amonarch that is followed, so that `fn` counts as called by a body."""
    return fn(*args, **kwargs)


class BodyTracer:
    """Takes the thread's trace function, and passes every event on to the one that it found.

    This is `Patch.TRACING`.
    """

    def __init__(self, witness: BodyWitness) -> None:
        self._witness = witness
        self._outer: TraceFunction | None = None
        self._followed: set[FrameType] = set()
        self._muted_by: FrameType | None = None
        self._running = False

    def run(self, fn: Callable[..., T], args: Sequence[object], kwargs: Mapping[str, object]) -> T:
        if not (SUPPORTED and stepper.open()):
            self._witness.missed("state that this Python gives no means to follow")
            return fn(*args, **kwargs)
        self._outer, self._running = sys.gettrace(), True
        # The collector's callbacks and finalizers would pass for the body's own code.
        was_collecting = gc.isenabled()
        gc.disable()
        sys.settrace(self._called)
        try:
            return enter(fn, args, kwargs)
        finally:
            self._stop(disturbed=bool(self._followed) or sys.gettrace() != self._called)
            stepper.close()
            if was_collecting:
                gc.enable()

    def _stop(self, disturbed: bool) -> None:
        if self._running and disturbed:
            self._witness.missed("state while a debugger had taken over")
        if sys.gettrace() == self._called:
            sys.settrace(self._outer)
        while self._followed:
            stepper.stop(self._followed.pop())
        self._running = False

    def _pass_on(
        self, to: TraceFunction, frame: FrameType, event: str, arg: object
    ) -> TraceFunction | None:
        result = to(frame, event, arg)
        # Coverage installs itself again when it is called, and pdb leaves at `continue`.
        if self._running and sys.gettrace() != self._called:
            self._outer = sys.gettrace()
            sys.settrace(self._called)
        return result

    def _called(self, frame: FrameType, event: str, arg: object) -> TraceFunction | None:
        theirs = self._outer and self._pass_on(self._outer, frame, event, arg)
        if self._muted_by is not None:
            return theirs
        code, module = frame.f_code, _module_of(frame.f_code, frame.f_globals)
        policy = Follow.NOR_CALLEES if (module, code.co_qualname) in _OUTPUTS else policy_of(module)
        if policy is Follow.NEVER and code is not enter.__code__:
            return theirs
        if code.co_name in ("set_trace", "settrace"):  # a debugger wants the frames for itself
            self._stop(disturbed=True)
            return theirs
        if code.co_cellvars:
            self._witness.made_cells(map(Slots(frame).address, cell_slots(code)))
        if policy is Follow.FROM_BODY and frame.f_back not in self._followed:
            return theirs
        if policy is Follow.NOR_CALLEES or code.co_qualname.endswith(_BOOKKEEPING):
            self._muted_by = frame
            return self._local(theirs, None)
        try:
            step = self._begin(frame)
        except Exception as error:
            self._witness.missed(f"state in {code.co_qualname} ({error!r})")
            return theirs
        self._followed.add(frame)
        stepper.start(frame, step)
        return self._local(theirs, None if HAS_MONITORING else step)

    def _begin(self, frame: FrameType) -> Step:
        listing, slots, witness = listing_of(frame.f_code), Slots(frame), self._witness
        first = slots.objects(range(min(frame.f_code.co_argcount, 1)))
        witness.entered(frame, first[0] if first else None)
        access_at = listing.accesses.get

        def step(frame: FrameType) -> None:
            if (access := access_at(frame.f_lasti)) is not None:
                try:
                    if access.sink and is_output(slots.objects(access.sink)[0]):
                        access = access._replace(use=Use.SHOWN)
                    witness.accessing(frame, access, slots.objects(access.slots))
                except Exception as error:  # which must not surface in the user's code
                    witness.missed(f"state in {frame.f_code.co_qualname} ({error!r})")

        return step

    def _local(self, theirs: TraceFunction | None, step: Step | None) -> TraceFunction:
        def trace(frame: FrameType, event: str, arg: object) -> None:
            nonlocal theirs
            if event == "opcode" and step is not None:
                return step(frame)
            if theirs is not None:
                theirs = self._pass_on(theirs, frame, event, arg) or theirs
            if event == "return":  # or a yield, after which the frame may run on outside the body
                self._followed.discard(frame)
                stepper.stop(frame)
                frame.f_trace = theirs
                if frame is self._muted_by:
                    self._muted_by = None

        return trace
