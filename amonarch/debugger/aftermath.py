"""What happens to an error that nothing caught: its traceback, and the way to its frame."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import cast

from amonarch.controller.observer import Observer
from amonarch.controller.sites import is_ours
from amonarch.errors import AmonarchError, origin_of_error
from amonarch.protocol.replies import Failure
from amonarch.torch_compat.patches import Patch


def _within(error: BaseException | None, handled: bool) -> Iterator[BaseException]:
    """It, its causes and its parts. With `handled`, also what was being handled as they arose."""
    unvisited, seen = [error], {id(None)}
    while unvisited:
        if (error := unvisited.pop(0)) is not None and id(error) not in seen:
            seen.add(id(error))
            yield error
            unvisited += [error.__cause__, error.__context__ if handled else None]
            unvisited += error.exceptions if isinstance(error, BaseExceptionGroup) else ()


def failure_behind(error: BaseException | None) -> tuple[Observer, Failure] | None:
    origins = filter(None, map(origin_of_error, _within(error, handled=False)))
    return cast(tuple[Observer, Failure] | None, next(origins, None))


def hide_our_frames(error: BaseException) -> None:
    """Only from its deliberate errors, and interrupts: a fault in amonarch needs them all."""
    for each in _within(error, handled=True):
        if isinstance(each, AmonarchError | KeyboardInterrupt | asyncio.CancelledError):
            entries, trace = [], each.__traceback__
            while trace is not None:
                entries += [] if is_ours(trace.tb_frame.f_code.co_filename) else [trace]
                trace = trace.tb_next
            for entry in reversed(entries):
                trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
            each.__traceback__ = trace


def tell_debugger(error: BaseException | None) -> None:
    if (found := failure_behind(error)) is not None:
        found[0].uncaught(found[1])


@Patch.UNCAUGHT.once
def follow_uncaught_errors() -> None:
    def report(usual: Callable[..., None], kind: type, error: BaseException, trace: object) -> None:
        before = error.__traceback__
        hide_our_frames(error)
        usual(kind, error, error.__traceback__ if trace is before else trace)
        tell_debugger(error)

    Patch.UNCAUGHT.wrap(sys, "excepthook", report)
