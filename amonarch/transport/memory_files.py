"""Files that have no name and never reach a disk."""

from __future__ import annotations

import ctypes
import os

_CLOSE_ON_EXEC = 1


def memory_file() -> int:
    """The descriptor of a new, empty one."""
    # Not `os.memfd_create`, which Pythons that were built for old systems lack, as conda's do.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"amonarch", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
