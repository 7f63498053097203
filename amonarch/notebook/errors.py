"""IPython's tracebacks, `%debug` and `%pdb`, for errors that came from a worker."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from amonarch.debugger import aftermath
from amonarch.errors import AmonarchError
from amonarch.torch_compat.patches import Patch

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def follow_errors(shell: InteractiveShell) -> None:
    Patch.IPYTHON_ERRORS.wrap(shell, "showtraceback", functools.partial(_show, shell))
    Patch.IPYTHON_ERRORS.wrap(shell, "debugger", functools.partial(_debug, shell))


def _show(
    shell: InteractiveShell,
    usual: Callable[..., None],
    exc_tuple: tuple[Any, Any, Any] | None = None,
    *args: object,
    **kwargs: object,
) -> None:
    error = exc_tuple[1] if exc_tuple else sys.exception()
    if error is not None:
        before = error.__traceback__
        aftermath.hide_our_frames(error)
        if error.__traceback__ not in (before, None):
            exc_tuple = type(error), error, error.__traceback__
    usual(exc_tuple, *args, **kwargs)
    if not shell.call_pdb:
        aftermath.tell_debugger(error)


def _debug(shell: InteractiveShell, usual: Callable[..., None], force: bool = False) -> None:
    found = aftermath.failure_behind(getattr(sys, "last_value", None))
    if found is not None and (force or shell.call_pdb):
        try:
            return found[0].examine(found[1])
        except AmonarchError as error:
            print(f"amonarch: {error}.\nThis is the controller's frame instead.", flush=True)
    usual(force)
