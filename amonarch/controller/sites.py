"""The user's line behind a command: cheap to take, and formatted only when something fails."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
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


# A file as a traceback names it, as pdb does, and as in `file:line`.
_FILE = re.compile(r'File "([^"\n]+)"(?=, line \d)|(?<![^\s])([/<][^\s(:]+)(?=[(:]\d)')


def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS) and not filename.startswith(_DEMO)


def name_cells(text: str) -> str:
    """With IPython's names for its cells, such as `Cell In[3]`, in place of their files."""
    ipython = sys.modules.get("IPython")
    if (shell := ipython and ipython.get_ipython()) is None:
        return text

    def name(found: re.Match[str]) -> str:
        words = shell.compile.format_code_name(found[1] or found[2])
        return " ".join(words) if words else found[0]

    return _FILE.sub(name, text)


def short_line(filename: str, number: int) -> str:
    """For a table: `train.py:12`, or `Cell In[3]:12`."""
    named = name_cells(whole := f"{filename}:{number}")
    return os.path.basename(whole) if named == whole else named


class _LibraryFiles(dict[str, bool]):
    def __missing__(self, filename: str) -> bool:
        self[filename] = filename.startswith(_LIBRARIES) and not filename.startswith(_DEMO)
        return self[filename]


is_library = _LibraryFiles()


def caller(skip: int = 1) -> Site:
    """The nearest line outside amonarch and torch, at least `skip` frames up."""
    frame = sys._getframe(skip)
    while is_library[frame.f_code.co_filename] and frame.f_back is not None:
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
    place = name_cells(f'File "{filename}", line {line}, in {function}')
    return f"  {place}\n    {source}".rstrip()
