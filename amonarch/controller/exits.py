"""What becomes of open meshes when their process exits or forks."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import traceback
from collections.abc import Callable

from amonarch.controller.backend import Backend
from amonarch.errors import AmonarchError
from amonarch.torch_compat.patches import Patch, after_fork

_QUIET_EXIT = 1.0

#: Each has the function that a forked child calls to let go of it.
_live: dict[Backend, Callable[[], None]] = {}


def watch(backend: Backend, disown: Callable[[], None]) -> None:
    _install_exit_handler()
    after_fork(_disown_all)
    _live[backend] = disown


def forget(backend: Backend) -> None:
    _live.pop(backend, None)


@Patch.EXIT.once
def _install_exit_handler() -> None:
    atexit.register(close_at_exit)


def close_at_exit() -> None:
    """A script that never closes its mesh still finishes its work, and still hears of failures."""
    failed = False
    for backend in list(_live):
        try:
            if hasattr(sys, "ps1"):  # where `last_value` is only the last mistake that was typed
                _close_at_a_prompt(backend)
            elif hasattr(sys, "last_value"):
                try:
                    backend.meet_obligations().result()
                finally:
                    backend.stop(drain=False).result()
            else:
                backend.stop(drain=True).result()
        except AmonarchError as error:
            traceback.print_exception(error.with_traceback(None))
            failed = True
    if failed:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(1)  # an exit handler has no other way to set the status


def _close_at_a_prompt(backend: Backend) -> None:
    """The work may be a save or a call that hangs, and only the user knows which."""
    closed = backend.stop(drain=True)
    try:
        with contextlib.suppress(TimeoutError):
            closed.exception(_QUIET_EXIT)
        if not closed.done():
            print("amonarch: finishing the queued work. Ctrl-C abandons it.", file=sys.stderr)
        closed.result()
    except KeyboardInterrupt:
        backend.stop(drain=False).result()


def _disown_all() -> None:
    while _live:
        _live.popitem()[1]()
