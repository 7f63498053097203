"""The variables that C code reads when it takes whole objects apart, as a pickler does."""

from __future__ import annotations

import collections
import gc
import pkgutil
import re
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from amonarch.tensors.recording.state.attributes import Attributes
from amonarch.tensors.recording.state.footprint import Footprint
from amonarch.tensors.recording.state.tracing import (
    is_ours,
    is_users,
)
from amonarch.tensors.recording.state.variables import (
    ABSENT,
    ATOMS,
    CONTAINERS,
    contents_of,
    in_cell,
    in_slot,
)
from amonarch.tensors.remote import Remote


def read_as_copied(attributes: Attributes, values: Sequence[Any], deep: bool = True) -> None:
    """Reads all that pickling would, as for a remote function and its arguments."""
    footprint, pending, seen = attributes.footprint, list(values), {}
    while pending:
        value = pending.pop()
        if type(value) not in ATOMS and id(value) not in seen:
            seen[id(value)] = value
            footprint.consume([value])
            parts = list(_parts_of(attributes, value))
            pending += parts if deep else []


def _parts_of(attributes: Attributes, value: Any) -> Iterator[Any]:
    footprint, kind = attributes.footprint, type(value)
    if kind is types.FunctionType:
        yield from _named_by(footprint, value)
    elif issubclass(kind, CONTAINERS):
        yield from contents_of(value)
    elif issubclass(kind, type):
        if is_users(value.__module__):
            for name in list(vars(value)):
                yield attributes.in_classes([value], name)
            yield from value.__bases__
    elif not issubclass(kind, types.ModuleType | torch.Tensor) and not is_ours(kind):
        yield kind
        if (owner := footprint.name_of(value)) is not None:
            footprint.read_contents(attributes.table_of(value, owner))
            for base in kind.__mro__:
                for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                    if isinstance(slot, types.MemberDescriptorType):
                        footprint.read((in_slot, value, slot), f"{owner}.{name}")
        yield from gc.get_referents(value)
    elif kind is Remote:
        function = value.fn
        if isinstance(function, str) and re.split("[.:]", function)[0] in sys.modules:
            function = pkgutil.resolve_name(function)
        if footprint.name_of(value) is not None:
            footprint.found(function, value.name)
        yield function


def _named_by(footprint: Footprint, function: types.FunctionType) -> Iterator[Any]:
    read, code = footprint.read, function.__code__
    yield from (function.__defaults__, function.__kwdefaults__)
    values = [
        read((in_cell, cell), name) if id(cell) not in footprint.new_cells else in_cell(cell)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
    ]
    if not is_users(function.__globals__.get("__name__")):
        yield from values
        return
    names, tables = _names_in(code), collections.deque([function.__globals__])
    seen = {id(function.__globals__)}
    while tables:
        table = tables.popleft()
        values += [read((dict.get, table, name, ABSENT), name) for name in names & table.keys()]
        for value in values:
            is_module = isinstance(value, types.ModuleType)
            if is_module and is_users(value.__name__) and id(vars(value)) not in seen:
                seen.add(id(vars(value)))
                tables.append(vars(value))
    yield from values


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(value) for value in code.co_consts if isinstance(value, types.CodeType))
    return set(code.co_names).union(*inner)
