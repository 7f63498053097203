"""Reads what CPython shows to no Python code: a frame's stack, and a dict's version.

Only the memory of objects that are alive is read, and nothing is written.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import types
from collections.abc import Sequence

import numpy
from numpy.typing import NDArray

SUPPORTED = sys.implementation.name == "cpython" and sys.version_info < (3, 15)

_WORD = ctypes.sizeof(ctypes.c_size_t)
_Words, _Objects = ctypes.c_size_t * (1 << 24), ctypes.py_object * (1 << 24)
_HAS_TAGS = sys.version_info >= (3, 14)  # flags in a reference's low bits
_UNTAGGED = ~3
_MANAGED_DICT = 1 << 4  # in `__flags__`


def _data_of(frame: types.FrameType) -> int:
    """A frame object starts with its caller, and then points to the interpreter's own frame."""
    return ctypes.c_size_t.from_address(id(frame) + object.__basicsize__ + _WORD).value


@functools.cache
def _first_slot() -> int:
    """How far into the interpreter's frame its variables start, as found in one that is known."""

    def find(marker: object) -> int:
        words = _Words.from_address(_data_of(sys._getframe()))
        for at in range(16):
            if words[at] & _UNTAGGED == id(marker):
                return at * _WORD
        raise ValueError("this Python lays out its frames in an unknown way")

    return find(object())


class Slots:
    """The variables and the stack of a frame. Valid until it returns or yields."""

    def __init__(self, frame: types.FrameType) -> None:
        start = _data_of(frame) + _first_slot()
        self._words, self._objects = _Words.from_address(start), _Objects.from_address(start)

    def address(self, slot: int) -> int:
        return int(self._words[slot] & _UNTAGGED)

    def objects(self, slots: range) -> list[object]:
        """Empty slots, such as the one beside a function that is no method, are left out."""
        words = enumerate(self._words[slots.start : slots.stop], slots.start)
        if _HAS_TAGS:
            addresses = (word & _UNTAGGED for _, word in words)
            return [
                ctypes.cast(address, ctypes.py_object).value for address in addresses if address
            ]
        return [self._objects[slot] for slot, word in words if word]


def type_address(value: object) -> int:
    return id(value) + object.__basicsize__ - _WORD


def size_address(container: dict[object, object] | list[object]) -> int:
    return id(container) + object.__basicsize__


def table_address(value: object, table: object) -> int | None:
    """Where an instance points to `table`, its `__dict__`, if Python manages that."""
    if not type(value).__flags__ & _MANAGED_DICT:
        return None
    address = id(value) - 3 * _WORD
    return address if ctypes.c_size_t.from_address(address).value == id(table) else None


def version_address(table: dict[object, object]) -> int | None:
    """Until Python 3.13, every change of a dict gives the word after its size a new value."""
    has_versions = sys.version_info < (3, 13) and _WORD == 8
    return id(table) + object.__basicsize__ + _WORD if has_versions else None


class Words:
    """Words at scattered addresses, in objects that the caller keeps alive."""

    def __init__(self, addresses: Sequence[int]) -> None:
        start = min(addresses)
        self._offsets = numpy.array([(address - start) // _WORD for address in addresses])
        shape = (int(self._offsets.max()) + 1,)
        about = {"data": (start, True), "shape": shape, "typestr": f"=u{_WORD}", "version": 3}
        # Most of what lies between them is not mapped, so no array over it is kept where a
        # debugger could print it.
        self._span = types.SimpleNamespace(__array_interface__=about)

    def read(self) -> NDArray[numpy.uintp]:
        return numpy.asarray(self._span)[self._offsets]
