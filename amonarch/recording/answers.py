"""What a few of torch's functions do while a body is recorded.

Libraries read values to choose a faster path, as transformers does to see whether a mask hides
anything. They leave that out if torch says that ops are being captured or traced.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from amonarch.errors import UsageError
from amonarch.handles.handle import Handle
from amonarch.recording.hyperparameters import Traced
from amonarch.recording.state.footprint import Footprint
from amonarch.recording.state.variables import ABSENT
from amonarch.recording.training import SET_OUTSIDE, OptimizerTracer
from amonarch.shipping import trees
from amonarch.torch_compat.compiler import CHECK_TENSOR
from amonarch.torch_compat.dispatcher import Function
from amonarch.torch_compat.patches import Patch


class Answers:
    """Those of one recording.

    Ops are always said to be captured, as for a CUDA graph. They are said to be compiled only if
    `compiling`, since that also makes libraries turn to ops that need torch's compiler.
    """

    def __init__(self, optimizers: OptimizerTracer, compiling: bool) -> None:
        self.was_asked_if_compiling = False
        self._optimizers = optimizers
        self._compiling = compiling

    def is_capturing(self, ask: Function) -> object:
        return ask() if _torch_asks() else True

    def is_compiling(self, ask: Function) -> object:
        if _torch_asks():
            return ask()
        self.was_asked_if_compiling = True
        return self._compiling or ask()

    def check(self, check: Function, kind: type, cond: object, message: Any = None) -> object:
        """The workers check it, at each replay."""
        if not isinstance(cond, Handle) or cond.dtype is not torch.bool:
            return check(kind, cond, message)
        return torch.ops.aten._assert_async.msg(cond.all(), "a tensor failed torch's check")

    def as_tensor(self, convert: Function, data: object, *args: Any, **kwargs: Any) -> object:
        if type(data) is Traced and self._optimizers.stepping and not args:
            return self._optimizers.tensor_of(data, **kwargs)
        for traced in trees.find([data], Traced, objects=False):
            traced.trace.has_escaped = True
        return convert(data, *args, **kwargs)

    def step_scheduler(self, step: Function, *args: object, **kwargs: object) -> object:
        """Schedulers have no hook, and one may go many steps without changing a thing."""
        raise UsageError(
            "a scheduler was stepped inside a compiled function, where a replay would "
            f"not step it again. {SET_OUTSIDE}"
        )


def _torch_asks() -> bool:
    """Torch's own code would look for a real capture, or a real compiler."""
    frame = sys._getframe(4)  # past the answer and its two wrappers
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"


_FUNCTIONS: list[tuple[object, str, Function]] = [
    (torch.cuda, "is_current_stream_capturing", Answers.is_capturing),
    (torch.compiler, "is_compiling", Answers.is_compiling),
    (torch, "as_tensor", Answers.as_tensor),
    (*CHECK_TENSOR, Answers.check),
]
_recordings: list[object] = []  # of all threads
_lock = threading.Lock()


@contextlib.contextmanager
def answering(current: Callable[[], Answers | None], footprint: Footprint) -> Iterator[None]:
    """`current` gives the answers of the calling task, if that is recording."""

    def wrap(owner: object, name: str, answer: Function) -> None:
        def answer_or_call(function: Function, *args: object, **kwargs: object) -> object:
            if (answers := current()) is None:
                return function(*args, **kwargs)
            return answer(answers, function, *args, **kwargs)

        Patch.ANSWERS.wrap(owner, name, answer_or_call)

    for module, name, _ in _FUNCTIONS:
        footprint.leave_out((dict.get, vars(module), name, ABSENT))
    with _lock:
        kinds: list[type] = [] if _recordings else [LRScheduler]
        for kind in kinds:
            kinds += kind.__subclasses__()
            if "step" in vars(kind):
                wrap(kind, "step", Answers.step_scheduler)
        for function in () if _recordings else _FUNCTIONS:
            wrap(*function)
        _recordings.append(current)
    try:
        yield
    finally:
        with _lock:
            _recordings.pop()
            if not _recordings:
                Patch.ANSWERS.undo()
