"""The user's line behind a command: cheap to take, and formatted only when something fails."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
from types import CodeType

import torch

Site = tuple[CodeType, int]

_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    contextlib.__file__,
)


class _LibraryFiles(dict[str, bool]):
    def __missing__(self, filename: str) -> bool:
        self[filename] = filename.startswith(_LIBRARIES)
        return self[filename]


_is_library = _LibraryFiles()


def caller(skip: int = 1) -> Site:
    """The nearest line outside amonarch and torch, at least `skip` frames up."""
    frame = sys._getframe(skip)
    while _is_library[frame.f_code.co_filename] and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def line_number(site: Site) -> int:
    code, offset = site
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno


def describe(site: Site) -> str:
    """Two lines, as in a traceback."""
    code, line = site[0], line_number(site)
    source = linecache.getline(code.co_filename, line).strip()
    return f'  File "{code.co_filename}", line {line}, in {code.co_name}\n    {source}'.rstrip()
