"""A warning about a command names the user's line, and not the code that ran the command."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable

import torch

from amonarch.protocol.replies import Warned
from amonarch.torch_compat.patches import Patch
from amonarch.worker.context import Context
from amonarch.worker.debug.frames import OUR_FILES

_TORCHS_FILES = os.path.dirname(torch.__file__) + os.sep


class _StreamThread(threading.local):
    context: Context | None = None
    pid = 0


_thread = _StreamThread()


def bind(context: Context) -> None:
    """This thread runs that stream's commands."""
    _install()
    _thread.context, _thread.pid = context, os.getpid()


@Patch.WARNINGS.once
def _install() -> None:
    Patch.WARNINGS.wrap(warnings, "showwarning", _show)


def _show(
    plain: Callable[..., None],
    message: Warning | str,
    category: type[Warning],
    filename: str,
    *rest: object,
    **options: object,
) -> None:
    context = _thread.context if _thread.pid == os.getpid() else None  # not in a forked child
    machinery = (OUR_FILES,) if context and context.running else (OUR_FILES, _TORCHS_FILES)
    if context is None or not filename.startswith(machinery):
        plain(message, category, filename, *rest, **options)
    else:
        _send_once(f"{category.__name__}: {message}")


@functools.lru_cache(maxsize=256)
def _send_once(text: str) -> None:
    """Python would show it again from each of the paths that an op takes."""
    assert _thread.context is not None
    _thread.context.shared.groups.peers.reply(Warned(_thread.context.ident, text))
