"""The user's objects as the workers have them, and the changes that the controller has made since.

Workers get an object from their own import, or in a parcel. Either way the controller notes its
entries at that moment, and from then on sends only the entries that differ.
"""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import itertools
import operator
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any, NamedTuple

from amonarch.protocol.shipments import DELETED, WORKERS_OWN, Address, Binding, Holder
from amonarch.shipping.generators import AnyGenerator, jump, reduce_shared
from amonarch.shipping.objects import Lifter, attributes_of, is_plumbing, lift, reduce_with_globals
from amonarch.shipping.plain_values import (
    ABSENT,
    ATOMS,
    BUFFERS,
    CODE_TYPES,
    SEQUENCES,
    Seal,
    entries_of,
    fingerprint,
    may_be_plain,
)
from amonarch.shipping.user_code import is_library, is_named
from amonarch.torch_compat.task_modes import local

# A dict with more changed entries than this goes whole.
_MOST_CHANGES = 1000
_READ_ONLY = (tuple, functools.partial, types.MethodType)
_CODE_PARTS = ("typing", "logging", "amonarch.functions.remote")
_REPLACED = object()
_new_version = itertools.count(1).__next__

#: The baselines of what imports made, by the object's id.
imported: weakref.WeakValueDictionary[int, Baseline] = weakref.WeakValueDictionary()
#: For each module in which anything has changed, the number of each variable's latest change.
latest: dict[Holder, dict[str, int]] = {}
#: The number of the latest change of all.
last_change = 0
_parcels: weakref.WeakValueDictionary[int, _NewValue] = weakref.WeakValueDictionary()


class Baseline:
    """One object as the workers got it, at the end of `path`. `parts` has those in its entries."""

    __slots__ = (
        *("value", "holder", "path", "entries", "items", "memory", "parts", "changes", "surveys"),
        *("kind", "is_drawn_from", "__weakref__"),
    )

    def __init__(self, value: object, holder: Holder, path: tuple[object, ...] = ()) -> None:
        self.value, self.holder, self.path = value, holder, path
        self.kind = type(value)
        self.entries: dict[object, object] = {}
        self.items: Sequence[object] | None = None
        self.memory: object = ABSENT
        self.parts: dict[object, Baseline] = {}
        self.changes: dict[object, _Change | None] = {}
        self.surveys: dict[object, Survey] = {}
        self.is_drawn_from = False

    def note(self, known: MutableMapping[int, Baseline], but: Iterable[str] = ()) -> Baseline:
        """Reads the object, and all in it that is not `known` yet, `but` for these entries."""
        pending = deque([self])
        while pending:
            node = pending.popleft()
            for key, value in node._read(but if node is self else ()):
                if type(value) in ATOMS or issubclass(type(value), types.ModuleType):
                    continue
                if type(value) is tuple and ATOMS.issuperset(map(type, value)):
                    continue
                if (part := imported.get(id(value)) or known.get(id(value))) is None:
                    part = Baseline(value, node.holder, (*node.path, key))
                    if issubclass(type(value), CODE_TYPES):
                        if known is not imported or _is_library_code(value):
                            continue
                        if is_named(value) and "." not in value.__qualname__:
                            part = Baseline(value, Holder(value.__module__), (value.__qualname__,))
                    pending.append(known.setdefault(id(value), part))
                node.parts[key] = part
        return self

    def _read(self, but: Iterable[str]) -> Iterable[tuple[object, Any]]:
        if issubclass(type(self.value), BUFFERS):
            self.memory = fingerprint(self.value)
        elif (items := _items_of(self.value)) is not None:
            self.items = items
            if not (ATOMS.issuperset(map(type, items)) or isinstance(self.value, set | frozenset)):
                return enumerate(items)
        else:
            self.entries = entries_of(self.value)
            for key in but:
                self.entries.pop(key, None)
            if not ATOMS.issuperset(map(type, self.entries.values())):
                return self.entries.items()
        return ()

    def variable(self, key: object = "") -> str:
        """The name of the variable that an entry is in. A parcel is all one."""
        return "" if self.holder.parcel else str((*self.path, key)[0])

    def replace(self) -> None:
        """From now on, the workers' object is no longer this one."""
        self.changes[_REPLACED] = None

    def is_replaced(self) -> bool:
        """Whether it has changed in a way that setting a few entries cannot repeat."""
        if _REPLACED not in self.changes and self._differs():
            self.replace()
        return _REPLACED in self.changes

    def _differs(self) -> bool:
        if (kind := type(self.value)) is not self.kind:
            return True
        if self.memory is not ABSENT:
            return fingerprint(self.value) != self.memory
        if self.items is not None and not _are_same(self.items, _items_of(self.value) or ()):
            return True
        if issubclass(kind, dict):
            now, then = entries_of(self.value), self.entries
            if len(self.changed_keys(now)) > _MOST_CHANGES:
                return True
            kept = list(filter(now.__contains__, then))
            return kept != list(filter(then.__contains__, now))
        return issubclass(kind, _READ_ONLY) and any(p.is_replaced() for p in self.parts.values())

    def changed_keys(self, now: dict[object, object]) -> list[object]:
        then = self.entries
        keys = [key for key, value in now.items() if then.get(key, ABSENT) is not value]
        keys += [*itertools.filterfalse(now.__contains__, then), *self.changes]
        return [key for key in dict.fromkeys(keys) if key is not _REPLACED]

    def survey(self, key: object = ABSENT, value: object = ABSENT) -> Survey:
        """Of the object, or of one of its entries, which has this value now."""
        last = self.surveys.pop(key, None)
        if last and last.value is value and last.holds():
            survey = last
        else:
            survey = Survey([self], key, value)
            survey.is_restless = last is not None or survey.is_partial
        if not survey.is_partial:  # a partial one may hold handles, and would keep them alive
            self.surveys[key] = survey
        return survey


def _is_library_code(code: types.FunctionType | type) -> bool:
    return is_library(code.__module__) and (isinstance(code, type) or is_named(code))


def _items_of(value: object) -> tuple[object, ...] | None:
    base: Any = next((base for base in SEQUENCES if issubclass(type(value), base)), None)
    return base and tuple(base.__iter__(value))


def _are_same(ours: Sequence[object], theirs: Sequence[object]) -> bool:
    return len(ours) == len(theirs) and all(map(operator.is_, ours, theirs))


def _is_same(old: object, new: object) -> bool:
    if type(old) is type(new) is float:
        return repr(old) == repr(new)  # for NaN and -0.0
    return old is new or (type(old) is type(new) and type(old) in ATOMS and old == new)


class _ParcelLifter(Lifter):
    """Leaves out the objects that workers have from their imports, so that aliases stay aliases."""

    def __init__(self) -> None:
        super().__init__(())
        self.code: list[object] = []
        self.by_value: list[object] = []
        self.shared: dict[Baseline, int] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) in ATOMS or (node := imported.get(id(obj))) is None:
            return None
        # On a worker, the variable in which we met such a constant may hold another.
        if issubclass(type(obj), tuple | frozenset | enum.Enum | types.CellType):
            return None
        is_code = issubclass(type(obj), CODE_TYPES)
        if is_code and is_named(obj) and node.path != tuple(obj.__qualname__.split(".")):
            return None
        return None if node.is_replaced() else self.shared.setdefault(node, len(self.shared))

    def reducer_override(self, obj: object) -> object:
        if is_plumbing(obj):
            return NotImplemented
        if not isinstance(obj, CODE_TYPES):
            if not (may_be_plain(type(obj)) or type(obj).__module__ in _CODE_PARTS):
                raise TypeError(f"a {type(obj).__name__} belongs to its process")
            return super().reducer_override(obj)
        self.code.append(obj)
        reduced = super().reducer_override(obj)
        if reduced is not NotImplemented and not isinstance(obj, types.ModuleType):
            self.by_value.append(obj)
            if isinstance(obj, types.FunctionType) and _has_importable_globals(obj):
                return reduce_with_globals(obj)
        return reduced

    def pickle(self, value: object) -> bytes:
        with local():
            return self.lift(value)[0]


def _has_importable_globals(function: types.FunctionType) -> bool:
    name = function.__globals__.get("__name__", "__main__")
    return name != "__main__" and attributes_of(sys.modules.get(name)) is function.__globals__


class _NewValue:
    """A value that the controller made, as it was pickled. `code` is the code in it."""

    def __init__(self, value: object, holder: Holder) -> None:
        lifter = _ParcelLifter()
        self.value, self.version = value, _new_version()
        self.payload = DELETED if value is ABSENT else lifter.pickle(value)
        self.shared, self.code = list(lifter.shared), lifter.code
        # The script's code has its variables inside it. Those of a copy have their own bindings.
        self._by_value = [] if holder.copied else lifter.by_value
        self._pickled_code = self._pickle_code()
        self.root: Baseline | None = None
        if not (value is ABSENT or type(value) in ATOMS or issubclass(type(value), CODE_TYPES)):
            self.root = imported.get(id(value))
            if self.root not in lifter.shared:
                root = Baseline(value, Holder(holder.module, self.version))
                self.root = root.note({id(value): root})

    def _pickle_code(self) -> bytes | None:
        try:
            return _ParcelLifter().pickle(self._by_value) if self._by_value else b""
        except Exception:
            return None

    def has_same_code(self) -> bool:
        return self._pickle_code() == self._pickled_code

    def is_of(self, value: object) -> bool:
        is_whole = not (self.root and self.root.is_replaced())
        return _is_same(self.value, value) and is_whole and self.has_same_code()


class _Change(NamedTuple):
    parcel: _NewValue | None
    binding: Binding


class Survey:
    """The `bindings` for all that has changed in a value, and the `code` that it leads to.

    `variables` are those in which its parts were first met. What it `refused` cannot be sent.
    With a `key`, it covers that entry alone. New changes were `made_by` that module's import.
    One that `is_restless` is partial or follows a change, so it is unlikely to hold for long.
    """

    def __init__(
        self, nodes: list[Baseline], key: object = ABSENT, value: object = ABSENT, made_by: str = ""
    ) -> None:
        self.value, self._made_by = value, made_by
        self.bindings: dict[Address, Binding] = {}
        self.code: list[object] = []
        self.refused: list[str] = []
        self.is_partial = self.is_restless = False
        self._parcels: set[_NewValue] = set()
        self._pending = nodes if key is ABSENT else []
        if key is not ABSENT:
            self._compare(nodes[0], key, value)
        seen = self._nodes = set[Baseline]()
        for node in self._pending:
            if node not in seen:
                seen.add(node)
                self._visit(node)
        self._arrays = {node for node in seen if node.memory is not ABSENT}
        self.covered = {id(node.value) for node in seen if callable(node.value)}
        self.variables = {(node.holder, node.variable()) for node in seen}
        self.seal()

    def absorb(self, others: Iterable[Survey]) -> None:
        """After a new `seal()`, one check stands for them all, and reads what they share once."""
        for other in others:
            self.bindings |= other.bindings
            self._nodes |= other._nodes
            self._arrays |= other._arrays
            self._parcels |= other._parcels

    def seal(self) -> None:
        self._seal = Seal([each for node in self._nodes for each in (node.value, node.changes)])

    def holds(self) -> bool:
        """Whether a new survey would find the same."""
        return (
            self._seal.is_intact()
            and not any(map(Baseline.is_replaced, self._arrays))
            and all(map(_NewValue.has_same_code, self._parcels))
        )

    def advance_generators(self) -> None:
        """Workers draw from their copy of a generator, so ours jumps to other numbers."""
        for node in self._arrays:
            if isinstance(node.value, AnyGenerator) and not node.is_drawn_from:
                node.is_drawn_from = True
                if not reduce_shared(node.value):
                    jump(node.value)
                    node.memory = fingerprint(node.value)

    def _visit(self, node: Baseline) -> None:
        if issubclass(node.kind, CODE_TYPES):
            self.code.append(node.value)
        classes = getattr(node.value, "__mro__", ()) if issubclass(node.kind, type) else [node.kind]
        self._pending += filter(None, map(imported.get, map(id, classes)))
        now: dict[object, object]
        inside: Iterable[object]
        if node.items is not None:
            now = dict(enumerate(node.items)) if node.parts else {}
            keys, inside = list(node.parts), node.items
        else:
            now = entries_of(node.value) if node.memory is ABSENT else {}
            keys, inside = [*node.changed_keys(now), *node.parts], now.values()
        if not ATOMS.issuperset(map(type, inside)):
            self.code += [each for each in inside if issubclass(type(each), CODE_TYPES)]
        for key in dict.fromkeys(keys):
            self._compare(node, key, now.get(key, ABSENT))

    def _compare(self, node: Baseline, key: object, value: object) -> None:
        part, last = node.parts.get(key), node.changes.get(key)
        is_old = node.items is not None or _is_same(node.entries.get(key, ABSENT), value)
        if not node.path and value is sys.modules.get(f"{node.holder.module}.{key}", _REPLACED):
            return  # the import of a submodule sets this
        if is_old and last is None and not (part and part.is_replaced()):
            self._pending += filter(None, [part])
            return
        try:
            parcel = _parcel_of(value, last and last.parcel, node.holder)
            change = (
                last
                if last and last.parcel is parcel
                else _change(node, key, parcel, self._made_by)
            )
        except Exception as error:
            self._keep_workers_own(node, key, value, error)
            return
        self._parcels.add(parcel)
        self.code += parcel.code
        self._pending += filter(None, [parcel.root, *parcel.shared])
        self.bindings[change.binding.address] = change.binding

    def _keep_workers_own(self, node: Baseline, key: object, value: object, why: Exception) -> None:
        self.code.append(type(value))
        part, last = node.parts.get(key), node.changes.get(key)
        alike = part and part.entries and type(part.value) is type(value)
        if part and alike:  # its other entries can still go one by one
            part = copy.copy(part)
            part.value = value
        if part and (alike or part.items is None):
            self._pending.append(part)
        name = f"{node.holder.module}.{node.variable(key) or key}"
        self.is_partial = True
        if not (alike or node.holder.copied):
            self.refused.append(f"{name} ({why})")
        # The key itself may not pickle. Then no worker has this entry, or can be told of it.
        with contextlib.suppress(Exception):
            if last is None or last.parcel is not None:
                last = _change(node, key, None)
            self.bindings[last.binding.address] = last.binding


def _parcel_of(value: object, last: _NewValue | None, holder: Holder) -> _NewValue:
    if holder.copied:
        # A copy is no parcel's value, so a change inside it cannot be sent alone.
        if last and last.is_of(value):
            inside = last.root.survey().bindings if last.root else ()
            if all(address[0].parcel != last.version for address in inside):
                return last
        return _NewValue(value, holder)
    for known in (last, _parcels.get(id(value))):
        if known and known.is_of(value):
            return known
    parcel = _NewValue(value, holder)
    if parcel.root:
        _parcels[id(value)] = parcel
    return parcel


def _change(node: Baseline, key: object, parcel: _NewValue | None, made_by: str = "") -> _Change:
    global last_change
    holder, variable = node.holder, node.variable(key)
    number = last_change = _new_version()
    binding = Binding(holder, lift((*node.path, key), ())[0], variable, number, 0, WORKERS_OWN)
    if parcel is not None:
        shared = tuple((each.holder, lift(each.path, ())[0]) for each in parcel.shared)
        binding = binding._replace(
            version=parcel.version, payload=parcel.payload, shared=shared, made_by=made_by
        )
    if not holder.parcel:
        latest.setdefault(holder, {})[variable] = number
    change = node.changes[key] = _Change(parcel, binding)
    return change
