"""The user's line behind a command: cheap to take, and formatted only when something fails."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
from types import CodeType

import torch

from amonarch.protocol.replies import Origin

Site = tuple[CodeType, int]

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO = f"{_OURS}demo{os.sep}"  # a program like any user's
_LIBRARIES = (
    _OURS,
    os.path.dirname(torch.__file__) + os.sep,
    contextlib.__file__,
)


class _LibraryFiles(dict[str, bool]):
    def __missing__(self, filename: str) -> bool:
        self[filename] = filename.startswith(_LIBRARIES) and not filename.startswith(_DEMO)
        return self[filename]


_is_library = _LibraryFiles()


def caller(skip: int = 1) -> Site:
    """The nearest line outside amonarch and torch, at least `skip` frames up."""
    frame = sys._getframe(skip)
    while _is_library[frame.f_code.co_filename] and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def origin_of(site: Site) -> Origin:
    code, offset = site
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return code.co_filename, next(lines, None) or code.co_firstlineno, code.co_name


def describe(where: Site | Origin) -> str:
    """Two lines, as in a traceback."""
    if len(where) == 2:
        where = origin_of(where)
    if not where:
        return "  (a line that is no longer remembered)"
    filename, line, function = where
    source = linecache.getline(filename, line).strip()
    return f'  File "{filename}", line {line}, in {function}\n    {source}'.rstrip()
