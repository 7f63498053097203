"""The variables that one run of a body read and wrote, and the objects from outside it that it met.

An object is from outside if it was the value of such a variable. The others were made by the body
and follow from what it read, so they need no guards.
"""

from __future__ import annotations

import functools
import gc
import re
import types
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from amonarch.recording.state.checks import Guard
from amonarch.recording.state.logs import Addition, Log, are_all_that_changed, logs
from amonarch.recording.state.tracing import Follow, policy_of
from amonarch.recording.state.variables import (
    ABSENT,
    ATOMS,
    BUFFERS,
    CONTAINERS,
    PLAIN_CONTAINERS,
    Use,
    Variable,
    assign,
    base_of,
    contents_of,
    data_of,
    hides_state,
    in_cell,
    is_local_tensor,
    keys_of,
    size_of,
    value_of,
)
from amonarch.shipping.generators import restorer
from amonarch.torch_compat.dispatcher import NoFunctionHooks

# These never change what they hold, and hand it out in C.
_WRAPPERS: tuple[type, ...] = (
    *(tuple, frozenset, slice, property, staticmethod, classmethod, types.MappingProxyType),
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
_ATTRIBUTE_TABLE = re.compile(r"vars\((.+)\)|(.+)\._(?:modules|parameters|buffers)")
_LONGEST_NAME = 160


class Touch(NamedTuple):
    """What the body did first with a variable, unless it has read the first value since."""

    use: Use
    first: Guard


class Findings(NamedTuple):
    """A replay must check `guards`, and leaves out `logs`. It repeats the rest."""

    guards: list[Guard]
    assignments: list[tuple[Variable, object]]
    counts: list[tuple[Variable, int]]
    additions: list[Addition]
    logs: list[Log]


class Footprint:
    """`met` hears of each object from outside, before the body uses it."""

    def __init__(self, met: Callable[[object], None]) -> None:
        self.unguarded: str | None = None
        #: What it has done that a second run for the same call would do twice, if anything.
        self.spent: str | None = None
        #: Whether it asked a generator for its seed, which is a stand-in while it is recorded.
        self.saw_a_seed = False
        #: The ids of the cells that the body's own frames have made.
        self.new_cells: set[int] = set()
        self._met = met
        self._outside: dict[int, tuple[object, str]] = {}
        self._touches: dict[Hashable, Touch] = {}
        self._written: dict[Hashable, Variable] = {}
        self._counting: set[Hashable] = set()
        self._added: dict[Hashable, list[Addition]] = {}
        self._unguarded_tables: set[int] = set()
        self._consumed: set[int] = set()
        #: Each takes back the draws from a generator.
        self._restorers: list[Callable[[], None]] = []
        #: Whether it may have changed something that `undo` does not know of.
        self._is_obscure = False

    def name_of(self, value: object) -> str | None:
        """How the body reached an object, if that is from outside."""
        known = self._outside.get(id(value))
        return known and known[1]

    def objects(self) -> dict[int, tuple[object, str]]:
        """Those from outside that another footprint need not meet for itself, with their names."""
        kinds = (torch.Tensor, torch.Generator, torch.optim.Optimizer, types.FunctionType)
        return {key: pair for key, pair in self._outside.items() if not isinstance(pair[0], kinds)}

    def go_on_from(self, objects: Mapping[int, tuple[object, str]], cells: set[int]) -> None:
        """For a backward, which reaches the forward's objects and closures through C code."""
        self._outside.update(objects)
        self.new_cells.update(cells)

    def missed(self, what: str) -> None:
        self.unguarded = self.unguarded or f"reads {what}"
        self._is_obscure = True

    def spend(self, deed: str) -> None:
        self.unguarded, self.spent = self.unguarded or deed, self.spent or deed
        self._is_obscure = True

    def leave_to_others(self, table: Mapping[str, object]) -> None:
        self._unguarded_tables.add(id(table))

    def leave_out(self, variable: Variable) -> None:
        """It needs no guard."""
        self._touches[_key_of(variable)] = Touch(Use.SHOWN, Guard(variable, None, ""))

    def found(self, value: Any, name: str) -> None:
        kind = type(value)
        if kind in ATOMS or id(value) in self._outside:
            return
        if len(name) > _LONGEST_NAME:
            name = f"{name[:40]}...{name[-80:]}"
        self._outside[id(value)] = value, name
        self._met(value)
        if kind is types.FunctionType:
            self._found_function(value, name)
        elif kind is types.MethodType:
            self.found(value.__self__, name.rpartition(".")[0] or "self")
            self.found(value.__func__, name)
        elif issubclass(kind, functools.partial):
            self.found((value.func, value.args), name)
            self.found(value.keywords, f"{name}.keywords")
            self.read_contents(value.keywords)
        elif issubclass(kind, tuple):
            for index, item in enumerate(tuple.__iter__(value)):
                self.found(item, f"{name}[{index}]")
        elif issubclass(kind, _WRAPPERS):
            for held in gc.get_referents(value):
                self.found(held, name)

    def _found_function(self, function: types.FunctionType, name: str) -> None:
        policy = policy_of(function.__globals__.get("__name__"))
        if policy is not Follow.ALWAYS:  # it may run unseen, and call what it wraps
            for cell in function.__closure__ or ():
                self.found(in_cell(cell), name)
        if policy in (Follow.ALWAYS, Follow.FROM_BODY):
            for part in ("__code__", "__defaults__", "__kwdefaults__"):
                self.read((getattr, function, part, ABSENT), f"{name}.{part}")
            self.read_contents(function.__kwdefaults__)

    def read(self, variable: Variable, name: str, use: Use = Use.READ) -> object:
        """The variable's value."""
        key, value = _key_of(variable), value_of(variable)
        if use is Use.SHOWN and type(value) in ATOMS and value is not ABSENT:
            return value
        touch = self._touches.get(key)
        if touch is None and id(variable[1]) in self._unguarded_tables:
            self.found(value, name)
        elif use is Use.TALLIED and type(value) is int:
            self._counting.add(key)
            self._touches.setdefault(key, Touch(Use.TALLIED, Guard(variable, value, name)))
        elif touch is None or touch.use is Use.TALLIED:
            first = touch.first if touch else Guard(variable, value, name)
            self._touches[key] = Touch(Use.READ, first)
            if variable[0] in (contents_of, keys_of):
                self._found_items(variable[1], first.value, name)
            else:
                self.found(first.value, name)
        return value

    def _found_items(self, container: object, items: tuple[object, ...], name: str) -> None:
        keys = list(dict.keys(container)) if isinstance(container, dict) else []
        has_values = len(items) == 2 * len(keys)
        for at, item in enumerate(items):
            if type(item) not in ATOMS:
                self.found(item, item_name(name, keys[at - len(keys)] if has_values else at))

    def write(self, variable: Variable, name: str) -> None:
        """Called before the variable is assigned or deleted."""
        if id(variable[1]) not in self._unguarded_tables:
            key = _key_of(variable)
            first = Guard(variable, value_of(variable), name)
            touch = self._touches.setdefault(key, Touch(Use.WRITTEN, first))
            if touch.use is Use.TALLIED and key not in self._counting:  # the count is thrown away
                self._touches[key] = touch._replace(use=Use.WRITTEN)
            self._counting.discard(key)
            self._written[key] = variable
            if isinstance(variable[1], CONTAINERS):
                self._snapshot(variable[1], name)

    def add_to(self, addition: Addition) -> None:
        """Called before a container grows."""
        self._added.setdefault(_key_of((contents_of, addition.container)), []).append(addition)
        self._snapshot(addition.container, addition.name)

    def _snapshot(self, container: object, name: str) -> None:
        """What it held counts only if the body then looks."""
        variable = (contents_of, container)
        if _key_of(variable) not in self._touches:
            first = Guard(variable, contents_of(container), self.name_of(container) or name)
            self._touches[_key_of(variable)] = Touch(Use.TALLIED, first)

    def read_contents(self, container: object, getter: Callable[..., object] = contents_of) -> None:
        """Or only its keys or its size, unless the body has changed it."""
        if (name := self.name_of(container)) is not None:
            if self._has_snapshot(container):
                getter = contents_of
            elif getter is size_of and type(container) in PLAIN_CONTAINERS:
                getter = len
            self.read((getter, container), name)

    def read_part(self, variable: Variable, name: str, use: Use) -> None:
        """Reads an item whose position or presence a change of its container may have decided."""
        if use is not Use.TALLIED and self._has_snapshot(variable[1]):
            self.read_contents(variable[1])
        self.read(variable, name, use)

    def read_presence(self, table: Mapping[object, object], key: object, name: str) -> None:
        entry = (dict.get, table, key, ABSENT)
        # The body may have put it there itself, or be about to.
        if _key_of(entry) in self._touches or value_of(entry) is ABSENT:
            self.read(entry, name)
        else:
            self.read((dict.__contains__, table, key), name)

    def made(self, variable: Variable, name: str) -> None:
        """The body has found it absent, and has already given it a value."""
        self._touches.setdefault(_key_of(variable), Touch(Use.READ, Guard(variable, ABSENT, name)))
        self._written[_key_of(variable)] = variable

    def consume(self, values: Iterable[object]) -> None:
        """Code that is not followed gets these, and may look at all that is in them."""
        pending: list[Any] = list(values)
        seen: set[int] = set()
        while pending:
            value = pending.pop()
            kind, name = type(value), self.name_of(value)
            if kind in ATOMS or id(value) in seen or id(value) in self._consumed:
                continue
            (seen if name is None else self._consumed).add(id(value))
            if issubclass(kind, CONTAINERS):
                self.read_contents(value)
                pending += contents_of(value)
            elif issubclass(kind, _WRAPPERS):
                pending += gc.get_referents(value)
            elif name is None:
                if hasattr(kind, "__next__") and kind.__module__ in ("builtins", "itertools"):
                    pending += [] if kind is types.GeneratorType else gc.get_referents(value)
            elif issubclass(kind, BUFFERS) or is_local_tensor(value):
                self.read((data_of, value), name)
            elif issubclass(kind, functools.partial):
                pending += (value.func, value.args, value.keywords)
            elif kind is types.SimpleNamespace:
                self.found(vars(value), name)
                pending.append(vars(value))
            elif hides_state(value):
                what = f"`{name}`, a {kind.__name__} whose state is hidden in C code"
                if (restore := restorer(value)) is not None:
                    self._restorers.append(restore)
                    self.unguarded = self.unguarded or f"reads {what}"
                elif hasattr(kind, "__next__"):
                    self.spend(f"reads {what}")
                else:
                    self.missed(what)

    def finish(self) -> Findings:
        found = Findings([], [], [], [], [])
        assigned = {id(variable[1]) for variable in self._written.values()}
        targets = assigned | {id(added[0].container) for added in self._added.values()}
        for key, (use, first) in self._touches.items():
            with NoFunctionHooks():
                final = value_of(first.variable) if key in self._written else first.value
            deleted = final is ABSENT and first.value is not ABSENT and _is_a_name(first)
            if use is Use.WRITTEN or deleted:
                found.assignments.append((first.variable, final))
            if use is Use.TALLIED and type(first.value) is int:
                # Only whole numbers give the same sum however their steps are grouped.
                if key in self._written and type(final) is int:
                    found.counts.append((first.variable, final - first.value))
                else:
                    use = Use.READ
            elif use is Use.TALLIED and (added := self._added.get(key)):
                container = first.variable[1]
                if id(container) in assigned or not are_all_that_changed(added, first.value):
                    use = Use.READ
                elif not all(addition.is_mark for addition in added):
                    found.additions.extend(added)
                elif (log := logs.of(container, first.name)).is_read:
                    use = Use.READ
                else:
                    found.logs.append(log)
            if use is Use.READ:
                found.guards.append(first._replace(targets=targets, may_be_deleted=deleted))
        return found

    def take_back(self, found: Findings) -> None:
        """Undoes the counts and additions, since the call's own replay is about to make them."""
        for variable, _ in found.counts:
            assign(variable, self._touches[_key_of(variable)].first.value)
        for container in {id(a.container): a.container for a in found.additions}.values():
            _refill(container, self._touches[_key_of((contents_of, container))].first.value)

    def lasting(self) -> dict[int, object]:
        """By id, the mutable objects that the next run would find again, and not make anew."""
        kept = (value_of(v) for k, v in self._written.items() if self._touches[k].use is Use.READ)
        values = (*(value for value, _ in self._outside.values()), *kept)
        return {id(value): value for value in values if not isinstance(value, tuple)}

    def hides_data(self, value: object) -> bool:
        """Whether an object that the body made has state that a tree's copy would share."""
        if type(value) is types.FunctionType:
            return not self.new_cells.isdisjoint(map(id, value.__closure__ or ()))
        return isinstance(value, (torch.Tensor, *BUFFERS)) or hides_state(value)

    def can_undo(self, guard: Guard) -> bool:
        holder = guard.variable[1]
        is_refilled = type(holder) in PLAIN_CONTAINERS and self._has_snapshot(holder)
        return is_refilled or _key_of(guard.variable) in self._written

    def _has_snapshot(self, container: object) -> bool:
        """Whether all that it held is noted, as it is before any change."""
        return _key_of((contents_of, container)) in self._touches

    def undo(self) -> None:
        """Puts back what the body assigned, added to containers and drew from generators."""
        for restore in reversed(self._restorers):
            restore()
        for key, (_, first) in self._touches.items():
            getter, holder = first.variable[:2]
            if key in self._written and type(holder) not in PLAIN_CONTAINERS:
                assign(first.variable, first.value)
            elif getter is contents_of and type(holder) in PLAIN_CONTAINERS:
                _refill(holder, first.value)

    def is_as_found(self) -> bool:
        """Whether nothing that the body has done still shows, as a read of an iterator would."""
        firsts = (first for use, first in self._touches.values() if use is not Use.SHOWN)
        with NoFunctionHooks():
            return not self._is_obscure and all(first.holds() for first in firsts)


def _refill(container: object, contents: tuple[object, ...]) -> None:
    now = contents_of(container)
    if len(now) == len(contents) and all(a is b for a, b in zip(now, contents, strict=True)):
        return
    if isinstance(container, dict):  # never emptied, as it may be a module's globals
        half = len(contents) // 2
        before = dict(zip(contents[:half], contents[half:], strict=True))
        for key in container.keys() - before.keys():
            del container[key]
        container.update(before)
    else:
        base = base_of(container)
        base.clear(container)
        getattr(base, "update" if base is set else "extend")(container, contents)


def _is_a_name(guard: Guard) -> bool:
    """A global or a captured variable, as against an item or an attribute."""
    return guard.name.isidentifier()


def _key_of(variable: Variable) -> Hashable:
    getter, holder, *rest = variable
    if getter in (dict.get, dict.__contains__, set.__contains__):
        return getter, id(holder), rest[0]
    return getter, id(holder), *(part if type(part) in ATOMS else id(part) for part in rest)


def item_name(container: str, key: object) -> str:
    """As the user would write it, so a module's own tables are left out."""
    if type(key) is str and (table := _ATTRIBUTE_TABLE.fullmatch(container)):
        return f"{table[1] or table[2]}.{key}"
    return f"{container}[{key!r:.40}]" if type(key) in ATOMS else f"{container}[...]"
