"""Python state that a recording depends on. When it changes, the recording no longer fits."""

from __future__ import annotations

import functools
import itertools
import operator
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from amonarch.controller.refs import Ref
from amonarch.protocol.torch_private import NoFunctionHooks, module_tables, submodule_table
from amonarch.tensors.place import AnyHandle, Handle, rebindings
from amonarch.tensors.recording.signature import value_key

_STATEFUL = (AnyHandle, nn.Module, Optimizer, torch.Generator)
_MODULE_OWN = set(vars(nn.Module()))
_ABSENT = object()
_SEARCH_DEPTH = 5
_SEARCH_WIDTH = 256


class Guards:
    def __init__(self) -> None:
        self._same: list[tuple[Mapping[Any, Any], Any, Any]] = []
        self._cells: list[tuple[types.CellType, Any]] = []
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._sizes: list[tuple[Any, int]] = []
        self._settings: list[tuple[dict[str, Any], str, Any]] = []
        self._trainable: list[tuple[Handle, bool]] = []
        self._captured: list[Ref] = []
        self._clock = rebindings.clock

    def entry(self, table: Mapping[Any, Any], key: Any) -> None:
        self._same.append((table, key, table.get(key, _ABSENT)))

    def cell(self, cell: types.CellType) -> None:
        self._cells.append((cell, cell.cell_contents))

    def size(self, container: Any) -> None:
        self._sizes.append((container, len(container)))

    def setting(self, group: dict[str, Any], name: str) -> None:
        self._settings.append((group, name, value_key(group[name])))

    def module(self, module: nn.Module) -> None:
        self.entry(vars(module), "training")
        parameters, buffers, _ = module_tables(module)
        for table in (parameters, buffers, submodule_table(module)):
            self.size(table)
            for name in table:
                self.entry(table, name)

    def items(self, values: list[Any]) -> None:
        self._lists.append((values, list(values)))

    def tensors(self, handles: Iterable[Handle], captured: Iterable[Ref]) -> None:
        with NoFunctionHooks():
            self._trainable = [(h, h.requires_grad) for h in handles if h.is_leaf]
        self._captured, self._clock = list(captured), rebindings.clock

    def changed_settings(self) -> list[str]:
        return [name for group, name, key in self._settings if value_key(group.get(name)) != key]

    def hold(self) -> bool:
        for table, key, value in self._same:
            if table.get(key, _ABSENT) is not value:
                return False
        if self._clock != rebindings.clock:
            if rebindings.any_since(self._captured, self._clock):
                return False
            self._clock = rebindings.clock
        if self._trainable:
            with NoFunctionHooks():
                if any(handle.requires_grad != flag for handle, flag in self._trainable):
                    return False
        for now, then in self._lists:
            if len(now) != len(then) or not all(map(operator.is_, now, then)):
                return False
        return (
            all(cell.cell_contents is value for cell, value in self._cells)
            and all(len(container) == size for container, size in self._sizes)
            and not (self._settings and self.changed_settings())
        )


def reachable(roots: Iterable[Any], guards: Guards) -> list[Any]:
    """The stateful objects that `roots` name. Guards the names that lead to them."""
    found: dict[int, Any] = {}
    level = list(roots)
    for _ in range(_SEARCH_DEPTH):
        fresh = list({id(value): value for value in level if id(value) not in found}.values())
        found |= {id(value): value for value in fresh}
        level = [inner for value in fresh for inner in _named_by(value, guards)]
    return [value for value in (*found.values(), *level) if isinstance(value, _STATEFUL)]


def _is_stateful(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(isinstance(item, _STATEFUL) for item in itertools.islice(items, _SEARCH_WIDTH))
    return isinstance(value, _STATEFUL)


def _named_by(value: Any, guards: Guards) -> Iterator[Any]:
    if isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, types.FunctionType):
        if not value.__module__ or not value.__module__.startswith(("torch.", "amonarch.")):
            yield from _entries(value.__globals__, _names_in(value.__code__), guards)
        for cell in value.__closure__ or ():
            try:
                contents = cell.cell_contents
            except ValueError:
                continue
            if _is_stateful(contents):
                guards.cell(cell)
            yield contents
    elif isinstance(value, list | tuple):
        if isinstance(value, list) and _is_stateful(value):
            guards.items(value)
        yield from value[:_SEARCH_WIDTH]
    elif isinstance(value, dict):
        yield from _entries(value, list(itertools.islice(value, _SEARCH_WIDTH)), guards)
    elif isinstance(value, nn.Module):
        for module in value.modules():
            yield from _entries(vars(module), vars(module).keys() - _MODULE_OWN, guards)
    elif not isinstance(value, (*_STATEFUL, torch.Tensor, types.ModuleType, type)):
        attributes = getattr(value, "__dict__", None)
        if isinstance(attributes, dict) and not type(value).__module__.startswith("amonarch."):
            yield from _entries(attributes, list(attributes), guards)


def _entries(table: dict[Any, Any], keys: Iterable[Any], guards: Guards) -> Iterator[Any]:
    for key in keys:
        if key in table:
            if _is_stateful(table[key]):
                guards.entry(table, key)
            yield table[key]


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(value) for value in code.co_consts if isinstance(value, types.CodeType))
    return set(code.co_names).union(*inner)
