"""The variables that C code reads when it takes whole objects apart, as a pickler does."""

from __future__ import annotations

import gc
import logging
import pkgutil
import re
import sys
import types
from collections.abc import Iterator, Sequence, Set
from typing import Any

import torch

from amonarch.functions.remote import Remote
from amonarch.recording.state.attributes import Attributes
from amonarch.recording.state.footprint import Footprint
from amonarch.recording.state.tracing import is_ours, is_program
from amonarch.recording.state.variables import (
    ABSENT,
    ATOMS,
    CONTAINERS,
    contents_of,
    in_cell,
    in_slot,
)
from amonarch.shipping.plain_values import may_be_plain
from amonarch.shipping.user_code import (
    ANY_ATTRIBUTE,
    ANY_GLOBAL,
    is_users,
    mentions_of,
    modules_imported,
)

_NOT_OPENED = (types.ModuleType, logging.Logger, torch.Tensor)


def read_as_copied(attributes: Attributes, values: Sequence[object], deep: bool = True) -> None:
    """Reads all that pickling would. A function brings the variables that its code names."""
    footprint, pending = attributes.footprint, list(values)
    seen: dict[int, object] = {}
    names: set[str] = set()
    modules: list[types.ModuleType] = []
    while pending:
        value = pending.pop()
        if type(value) not in ATOMS and id(value) not in seen:
            seen[id(value)] = value
            footprint.consume([value])
            parts = list(_parts_of(attributes, value))
            pending += parts if deep else []
            if type(value) is types.FunctionType and is_program(value.__globals__.get("__name__")):
                names |= mentions_of(value.__code__).names
            elif isinstance(value, types.ModuleType) and is_users(value.__name__):
                modules.append(value)
        for module in () if pending else modules:
            found = _variables_in(footprint, vars(module), names, f"{module.__name__}.")
            pending += [v for v in found if type(v) not in ATOMS and id(v) not in seen]


def _parts_of(attributes: Attributes, value: Any) -> Iterator[object]:
    footprint, kind = attributes.footprint, type(value)
    if kind is types.FunctionType:
        yield from _named_by(footprint, value)
    elif issubclass(kind, CONTAINERS):
        yield from contents_of(value)
    elif issubclass(kind, type):
        if is_program(value.__module__):
            for name in list(vars(value)):
                yield attributes.in_classes([value], name)
            yield from value.__bases__
    elif not issubclass(kind, _NOT_OPENED) and not is_ours(kind):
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


def _named_by(footprint: Footprint, function: types.FunctionType) -> Iterator[object]:
    code, table = function.__code__, function.__globals__
    yield from (function.__defaults__, function.__kwdefaults__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        is_new = id(cell) in footprint.new_cells
        yield in_cell(cell) if is_new else footprint.read((in_cell, cell), name)
    if is_program(table.get("__name__")):
        mentions = mentions_of(code)
        names = mentions.globals - ANY_ATTRIBUTE
        yield from _variables_in(footprint, table, names, "")
        yield from map(sys.modules.get, modules_imported(mentions.imports, table))


def _variables_in(
    footprint: Footprint, table: dict[str, object], names: Set[str], prefix: str
) -> list[object]:
    if not names.isdisjoint(ANY_ATTRIBUTE | ANY_GLOBAL):
        names = {name for name in table if not name.startswith("__")}
    wanted = names & table.keys()
    values = [footprint.read((dict.get, table, name, ABSENT), prefix + name) for name in wanted]
    if is_users(table.get("__name__")):  # the workers import it, and have their own of the rest
        kinds: list[type] = list(map(type, values))
        return [
            v for v, kind in zip(values, kinds, strict=True) if callable(v) or may_be_plain(kind)
        ]
    return values
