"""Keeps the user's modules on a worker in step with the controller's."""

from __future__ import annotations

import contextlib
import importlib
import logging
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from amonarch.errors import UsageError
from amonarch.protocol.shipments import DELETED, WORKERS_OWN, Binding, Holder
from amonarch.shipping.objects import class_with, fill, same

_log = logging.getLogger("amonarch")
_ABSENT = object()


class _Applied(NamedTuple):
    """What the controller last made of a variable, and what the worker had in it at first."""

    version: int
    value: object
    original: object


_applied: dict[Holder, dict[str, _Applied]] = {}
_reloaded: dict[str, int] = {}
_running: dict[int, Sequence[Binding]] = {}
_changed = threading.Condition()

#: The functions that came by value, and that an `OpaqueRef` may have kept.
copies: weakref.WeakSet[types.FunctionType] = weakref.WeakSet()


def catch_up(reloads: Iterable[tuple[str, int]]) -> None:
    """Reloads the modules that the controller has reloaded."""
    for name, number in reloads:
        if _reloaded.get(name, 0) < number:
            with _changed:
                _reload(name, number)


def _reload(name: str, number: int) -> None:
    try:
        if name in sys.modules and _reloaded.get(name, 0) < number:
            importlib.reload(sys.modules[name])
    except Exception as error:
        _log.warning("could not reload %s, so its old code will run: %r", name, error)
    _reloaded[name] = max(number, _reloaded.get(name, 0))
    for holder in [h for h in _applied if h.module == name and not h.copied]:
        del _applied[holder]


@contextlib.contextmanager
def in_force(bindings: Sequence[Binding], patience: float) -> Iterator[None]:
    """Gives variables these values, and keeps other streams from changing them meanwhile.

    A variable that the controller has not changed is left alone, with what functions put in it.
    """
    if not bindings:
        yield
        return
    thread = threading.get_ident()
    with _changed:
        # Not for ever: the other function may be waiting for this one, through another rank.
        if not _changed.wait_for(lambda: _contested(bindings) is None, min(patience, 1e9)):
            raise _conflict(bindings, patience)
        made: dict[int, object] | None = None
        for binding in bindings:
            applied = _applied.get(binding.holder, {}).get(binding.name)
            if applied is None or applied.version != binding.version:
                made = _values_by_version() if made is None else made
                _apply(binding, applied, made)
        _running[thread] = bindings
    try:
        yield
    finally:
        with _changed:
            del _running[thread]
            _changed.notify_all()


def _contested(bindings: Sequence[Binding]) -> Binding | None:
    held = {b[:2]: b.version for others in _running.values() for b in others}
    return next((b for b in bindings if held.get(b[:2], b.version) != b.version), None)


def _conflict(bindings: Sequence[Binding], patience: float) -> UsageError:
    binding = _contested(bindings)
    assert binding is not None
    return UsageError(
        f"this call needs another value of "
        f"{'.'.join((binding.holder.module, *binding.holder.path, binding.name))} than a function "
        f"on another stream, which is still running after {patience:g} s (stall_after). Pass the "
        "value as an argument, or await that function before you change it"
    )


def _values_by_version() -> dict[int, object]:
    return {
        applied.version: applied.value
        for holder, variables in _applied.items()
        for applied in variables.values()
        if not holder.copied
    }


def _apply(binding: Binding, applied: _Applied | None, made: dict[int, object]) -> None:
    holder, name, version, payload = binding
    if holder.copied:
        # A copy came with the value of its own time, so only a change concerns it.
        if applied is not None and payload != WORKERS_OWN:
            value = _ABSENT if payload == DELETED else fill(payload, (), copies)
            for copy in _copies_of(holder, name):
                _write(copy, name, value)
        _applied.setdefault(holder, {})[name] = _Applied(version, None, None)
        return
    if (target := _resolve(holder)) is _ABSENT:
        return
    current = _read(target, name)
    original = current if applied is None else applied.original
    if payload == WORKERS_OWN:
        value = original if applied is not None and current is applied.value else current
    elif payload == DELETED:
        value = _ABSENT
    elif version in made:
        value = made[version]
    else:
        value = fill(payload, ())
        # An equal object stays, since others may hold it, or compare with it by identity.
        made[version] = value = current if applied is None and _equal(current, value) else value
    if value is not current:
        _write(target, name, value)
        for inner in [h for h in _applied if _is_within(h, holder, name)]:
            del _applied[inner]
    _applied.setdefault(holder, {})[name] = _Applied(version, value, original)


def _is_within(inner: Holder, outer: Holder, name: str) -> bool:
    return inner._replace(path=inner.path[: len(outer.path) + 1]) == outer._replace(
        path=(*outer.path, name)
    )


def _equal(a: object, b: object) -> bool:
    try:
        return same(a, b)
    except Exception:
        return False


def _resolve(holder: Holder) -> object:
    try:
        target: object = importlib.import_module(holder.module)
    except Exception:  # the function will say so, if it does need that module
        return _ABSENT
    for name in holder.path:
        if isinstance(target := _read(target, name), staticmethod):
            target = target.__func__
    return target if isinstance(target, dict) or hasattr(target, "__dict__") else _ABSENT


def _copies_of(holder: Holder, name: str) -> Iterator[object]:
    if holder.path:
        yield from filter(None, [class_with(holder.path[-1])])
        return
    for function in list(copies):
        if function.__globals__.get("__name__") == holder.module and name in function.__globals__:
            yield function.__globals__


def _is_slot(target: object, name: str) -> bool:
    return isinstance(target, types.FunctionType) and name.startswith("__")


def _read(target: object, name: str) -> object:
    if _is_slot(target, name):
        return getattr(target, name)
    variables = target if isinstance(target, dict) else getattr(target, "__dict__", {})
    return variables.get(name, _ABSENT)


def _write(target: object, name: str, value: object) -> None:
    if isinstance(target, type) or _is_slot(target, name):
        base: Any = type if isinstance(target, type) else object
        if value is not _ABSENT:
            base.__setattr__(target, name, value)
        elif name in vars(target):
            base.__delattr__(target, name)
        return
    variables = target if isinstance(target, dict) else vars(target)
    if value is _ABSENT:
        variables.pop(name, None)
    else:
        variables[name] = value
