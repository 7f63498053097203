"""The variables that a use of a container touches: one item, its size, its keys, or all of it."""

from __future__ import annotations

import collections
import gc
import types
from collections.abc import Sequence
from typing import Any

from amonarch.recording.state.footprint import Footprint, item_name
from amonarch.recording.state.logs import Addition
from amonarch.recording.state.variables import (
    ABSENT,
    ATOMS,
    CONTAINERS,
    Use,
    contents_of,
    in_list,
    keys_of,
    size_of,
)


def measure(footprint: Footprint, value: object) -> None:
    if isinstance(value, CONTAINERS):
        footprint.read_contents(value, size_of)
    elif footprint.name_of(value) and not isinstance(value, tuple):
        footprint.consume([value])


def iterate(footprint: Footprint, value: object) -> None:
    if isinstance(value, CONTAINERS):
        footprint.read_contents(value, keys_of if isinstance(value, dict) else contents_of)
    else:
        measure(footprint, value)


def get_item(footprint: Footprint, container: object, key: object, use: Use = Use.READ) -> None:
    name = footprint.name_of(container)
    if type(container) is types.MappingProxyType:
        get_item(footprint, gc.get_referents(container)[0], key)
    elif not isinstance(container, (*CONTAINERS, tuple)):
        footprint.consume([container, key])
    elif name is None or isinstance(container, tuple):
        footprint.consume([key])
    elif isinstance(container, dict) and _is_hashable(key):
        footprint.read((dict.get, container, key, ABSENT), item_name(name, key), use)
        if isinstance(container, collections.defaultdict) and not dict.__contains__(container, key):
            set_item(footprint, container, key)  # which its own C code is about to do
    elif isinstance(container, list) and type(key) is int:
        footprint.read_part((in_list, container, key), item_name(name, key), use)
    else:
        footprint.consume([container, key])


def set_item(
    footprint: Footprint, container: object, key: object, value: Sequence[object] = ()
) -> None:
    name = footprint.name_of(container)
    if not isinstance(container, CONTAINERS):
        footprint.consume([container, key, *value])
    elif name is None:
        return
    elif isinstance(container, dict) and _is_hashable(key):
        footprint.write((dict.get, container, key, ABSENT), item_name(name, key))
    elif isinstance(container, list) and type(key) is int and value:
        footprint.write((in_list, container, key), item_name(name, key))
    else:
        footprint.consume([container, key, *value])


def add(footprint: Footprint, container: object, method: str, value: Any, is_mark: bool) -> None:
    if method == "extend":
        footprint.consume([value])
    if (name := footprint.name_of(container)) is None:
        return
    if isinstance(container, set) and not _is_hashable(value):
        return
    if isinstance(container, set) and (type(value) in ATOMS or footprint.name_of(value)):
        footprint.write((set.__contains__, container, value), name)  # which counts nothing
    elif method != "extend":
        footprint.add_to(Addition(container, name, method, value, is_mark))
    elif type(value) in (list, tuple):
        for item in value:
            footprint.add_to(Addition(container, name, "append", item, False))
    else:  # its items are not known yet
        footprint.read_contents(container)


def contains(footprint: Footprint, container: object, key: object) -> None:
    name = footprint.name_of(container)
    if not isinstance(container, dict | set) or not _is_hashable(key):
        footprint.consume([container, key])
    elif name is not None and isinstance(container, dict):
        footprint.read_presence(container, key, item_name(name, key))
    elif name is not None:
        footprint.read_contents(container)


def _is_hashable(key: object) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True
