"""Repeats on a worker the changes that the controller has made in the user's modules."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import math
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from amonarch.errors import UsageError
from amonarch.protocol.shipments import DELETED, WORKERS_OWN, Binding, Holder, Prelude, Reading
from amonarch.shipping.objects import class_with, fill
from amonarch.shipping.plain_values import ABSENT, read_entry, write_entry


class _Root:
    """A module or a parcel's value, with the bindings that have been applied inside it, by path."""

    def __init__(self, value: object) -> None:
        self.value = value
        self.applied: dict[bytes, _Applied] = {}
        self.originals: dict[tuple[int, object], object] = {}

    def find(self, path: Sequence[object]) -> object:
        found = self.value
        for key in path:
            found = self.originals.get((id(found), key), read_entry(found, key))
        return found


class _Applied(NamedTuple):
    binding: Binding
    target: object = ABSENT
    key: object = None
    parcel: _Root | None = None


_modules: dict[Holder, _Root] = {}
_parcels: weakref.WeakValueDictionary[int, _Root] = weakref.WeakValueDictionary()
_reloaded: dict[str, int] = {}
#: The modules whose latest reload has failed here, with the errors as text.
_stale: dict[str, str] = {}
_running: dict[int, Sequence[Reading]] = {}
_changed = threading.Condition()

#: The functions that came by value, and that an `OpaqueRef` may have kept.
copies: weakref.WeakSet[types.FunctionType] = weakref.WeakSet()


def catch_up(reloads: Iterable[tuple[str, int]]) -> None:
    """Reloads the modules that the controller has reloaded."""
    for name, number in reloads:
        if _reloaded.get(name, 0) < number:
            with _changed:
                _reload(name, number)


def check_reloaded(modules: Iterable[str]) -> None:
    """Only the calls that use such a module fail, so that the others can still save their work."""
    for name in modules if _stale else ():
        if (error := _stale.get(name)) is not None:
            raise ImportError(
                f"this worker could not reload {name} ({error}), and has only its old code. "
                "Mend the module, and reload it again"
            )


def _reload(name: str, number: int) -> None:
    try:
        if name in sys.modules and _reloaded.get(name, 0) < number:
            importlib.reload(sys.modules[name])
            _stale.pop(name, None)
    except Exception as error:
        _stale[name] = repr(error)
    _reloaded[name] = max(number, _reloaded.get(name, 0))
    _modules.pop(Holder(name), None)


@contextlib.contextmanager
def in_force(changes: Sequence[Prelude | Reading | Binding], patience: float) -> Iterator[None]:
    """Gives variables these values, and keeps other streams from changing them meanwhile.

    Each is applied once, so what functions put there stays until the controller's next change.
    """
    if not changes:
        yield
        return
    thread = threading.get_ident()
    bindings = [change for change in changes if isinstance(change, Binding)]
    readings = [change for change in changes if isinstance(change, Reading)]
    with _changed:
        for change in changes:
            if isinstance(change, Prelude) and change.holder.module not in sys.modules:
                _import(change, patience)
        _apply_all(_due(lambda: _with_undone(bindings, _later_than(readings)), patience))
        _running[thread] = readings
    try:
        yield
    finally:
        with _changed:
            del _running[thread]
            _changed.notify_all()


def _later_than(readings: Sequence[Reading]) -> Iterator[_Applied]:
    """The changes that came after a call was made, as by another stream, or since a recording."""
    for reading in readings:
        holder = reading.holder
        root = _parcels.get(holder.parcel) if holder.parcel else _modules.get(holder)
        if root is not None and root.applied:
            numbers = reading.variables()
            for applied in root.applied.values():
                if applied.binding.number > numbers.get(applied.binding.variable, math.inf):
                    yield applied


def _with_undone(bindings: Sequence[Binding], others: Iterable[_Applied]) -> Iterable[Binding]:
    wanted = {binding.address: binding for binding in bindings}
    for binding, *_ in others:
        if binding.address not in wanted:
            wanted[binding.address] = binding._replace(number=0, version=0, payload=WORKERS_OWN)
    return wanted.values()


def _import(prelude: Prelude, patience: float) -> None:
    """With the modules that it uses as they were when the controller imported it."""

    def affected() -> Iterator[_Applied]:
        for holder, root in _modules.items():
            if holder.module in prelude.uses and not holder.copied:
                yield from (each for each in root.applied.values() if each.target is not ABSENT)

    due = _due(lambda: _with_undone(prelude.bindings, affected()), patience)
    now = [(each, read_entry(each.target, each.key)) for each in affected()]
    try:
        _apply_all(due)
        _root_of(prelude.holder)
    finally:
        for applied, value in now:
            write_entry(applied.target, applied.key, value)
            _root_of(applied.binding.holder).applied[applied.binding.path] = applied


def _due(wanted: Callable[[], Iterable[Binding]], patience: float) -> list[Binding]:
    """Those that are not in force, once no running function could read their variables."""
    # Not for ever: the other function may be waiting for this one, through another rank.
    deadline = time.monotonic() + min(patience, 1e9)
    while True:
        due = list(itertools.filterfalse(_is_applied, wanted()))
        readings = itertools.chain.from_iterable(_running.values() if due else ())
        held = {(reading.holder, name) for reading in readings for name in reading.variables()}
        contested = next((b for b in due if (b.holder, b.variable) in held), None)
        if contested is None:
            return due
        if not _changed.wait(deadline - time.monotonic()):
            raise UsageError(
                f"this call needs another value of {_name_of(contested)} than a function on "
                f"another stream, which is still running after {patience:g} s (stall_after). Pass "
                "the value as an argument, or await that function before you change it"
            )


def _name_of(binding: Binding) -> str:
    return f"{binding.holder.module}.{binding.variable or '*'}"


def _is_applied(binding: Binding) -> bool:
    last = _root_of(binding.holder).applied.get(binding.path)
    return last is not None and last.binding.number == binding.number


def _apply_all(bindings: Sequence[Binding]) -> None:
    for binding in bindings:
        root = _root_of(binding.holder)
        try:
            root.applied[binding.path] = _apply(root, binding)
        except Exception as error:
            raise UsageError(
                f"the controller has changed {_name_of(binding)}, and a worker cannot take the new "
                f"value ({error!r}). Make that value inside a remote function"
            ) from error


def _root_of(holder: Holder) -> _Root:
    if holder.parcel:
        return _parcels.get(holder.parcel) or _Root(ABSENT)
    if holder not in _modules:
        try:
            module = None if holder.copied else importlib.import_module(holder.module)
        except Exception:  # the function will say so, if it does need that module
            return _Root(ABSENT)
        _modules[holder] = _Root(module)
    return _modules[holder]


def _apply(root: _Root, binding: Binding) -> _Applied:
    *path, key = fill(binding.path, ())
    if binding.holder.copied:
        # A copy came with the value of its own time, so only a change concerns it.
        if binding.path in root.applied and binding.payload != WORKERS_OWN:
            value = _load(binding)
            for copy in _copies_of(binding.holder, key):
                write_entry(copy, key, value)
        return _Applied(binding)
    if (target := root.find(path)) is ABSENT:
        return _Applied(binding)
    if binding.payload == WORKERS_OWN:
        parcel, value = None, root.find((*path, key))
    else:
        is_done = binding.made_by in sys.modules and binding.path not in root.applied
        own = read_entry(target, key) if is_done else ABSENT
        parcel = _parcels.get(binding.version) or _Root(_load(binding) if own is ABSENT else own)
        _parcels[binding.version], value = parcel, parcel.value
    root.originals.setdefault((id(target), key), read_entry(target, key))
    write_entry(target, key, value)
    return _Applied(binding, target, key, parcel)


def _load(binding: Binding) -> object:
    shared = [_root_of(holder).find(fill(path, ())) for holder, path in binding.shared]
    if any(each is ABSENT for each in shared):
        raise LookupError("it holds an object that the worker's import did not make")
    return ABSENT if binding.payload == DELETED else fill(binding.payload, shared, copies)


def _copies_of(holder: Holder, name: object) -> Iterator[object]:
    if holder.token:
        yield from filter(None, [class_with(holder.token)])
        return
    for function in list(copies):
        if function.__globals__.get("__name__") == holder.module and name in function.__globals__:
            yield function.__globals__
