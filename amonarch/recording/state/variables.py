"""A variable is one piece of Python state: a getter and its arguments, with no user code run."""

from __future__ import annotations

import array
import collections
import contextlib
import enum
import gc
import itertools
import operator
import types
from collections.abc import Container
from typing import Any

import numpy
import torch

from amonarch.handles.handle import Handle
from amonarch.torch_compat.task_modes import local

Variable = tuple[Any, ...]

ABSENT: object = type("Absent", (), {"__repr__": lambda _: "nothing"})()
#: The types whose values are the same for a body if they are equal.
ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(ABSENT), types.CodeType}
    | {torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}
)
CONTAINERS = (dict, list, set, collections.deque)
PLAIN_CONTAINERS = (*CONTAINERS, collections.OrderedDict, collections.defaultdict)
BUFFERS = (numpy.ndarray, bytearray, array.array, memoryview)
IMMUTABLE_TYPE = 1 << 8  # in `__flags__`
# The C types of these packages either have rules of their own, or hold no data.
_HARMLESS = (
    "builtins",
    "torch",
    "pybind11",
    "_thread",
    "types",
    "_abc",
    "_asyncio",
    "_contextvars",
)
_SEQUENCES = (list, tuple, collections.deque)


class Use(enum.Enum):
    """What a body does with a variable."""

    READ = enum.auto()
    WRITTEN = enum.auto()
    #: Added to, as a count or a log is, which tells the body nothing.
    TALLIED = enum.auto()
    #: Fetched only to be printed or logged.
    SHOWN = enum.auto()


def value_of(variable: Variable) -> Any:
    return variable[0](*variable[1:])


def in_cell(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def in_slot(holder: object, slot: types.MemberDescriptorType) -> object:
    try:
        return slot.__get__(holder)
    except AttributeError:
        return ABSENT


def in_list(items: list[object], index: int) -> object:
    return list.__getitem__(items, index) if -len(items) <= index < len(items) else ABSENT


def in_class(kind: type, name: str) -> object:
    return vars(kind).get(name, ABSENT)


def in_cache(function: object, result: object) -> object:
    """The result, if a `functools.lru_cache` still holds it. A call would make it anew."""
    held = gc.get_referents(function)
    values = (value for table in held if type(table) is dict for value in table.values())
    return result if any(value is result for value in itertools.chain(held, values)) else ABSENT


def size_of(container: object) -> int:
    return int(base_of(container).__len__(container))


def keys_of(container: object) -> tuple[object, ...]:
    return tuple(base_of(container).__iter__(container))


def contents_of(container: object) -> tuple[object, ...]:
    if not isinstance(container, dict):
        return keys_of(container)
    base = base_of(container)
    return (*base.__iter__(container), *base.values(container))


def base_of(container: object) -> Any:
    """A subclass's own methods are followed like any other code."""
    if type(container) in PLAIN_CONTAINERS:
        return type(container)
    return next(b for b in (collections.OrderedDict, *CONTAINERS) if isinstance(container, b))


def data_of(values: object) -> tuple[object, ...]:
    """Not torch's version counter, which misses a write through `.data` or numpy."""
    if isinstance(values, numpy.ndarray):
        data = tuple(values.flat) if values.dtype == object else values.tobytes()
        return values.dtype.str, values.shape, data
    if not isinstance(values, torch.Tensor):
        return (bytes(values),) if isinstance(values, BUFFERS) else ()
    with local():
        about = (values.dtype, values.shape, values.device, values.requires_grad)
        if values.is_meta:
            return about
        flat = values.detach().to_dense().resolve_conj().resolve_neg().cpu().reshape(-1)
        flat = flat.clone(memory_format=torch.contiguous_format)
        return *about, flat.view(torch.uint8).numpy().tobytes()


def is_local_tensor(value: object) -> bool:
    return issubclass(type(value), torch.Tensor) and not issubclass(type(value), Handle)


def hides_state(value: object) -> bool:
    """Whether no getter can see its data, as with an iterator or a random generator."""
    kind = type(value)
    if isinstance(getattr(kind, "__next__", None), types.WrapperDescriptorType):
        return True
    native = next(base for base in kind.__mro__ if _is_native(base))
    is_constant = callable(value) or native.__hash__ not in (None, object.__hash__)
    return not is_constant and not native.__module__.startswith(_HARMLESS)


def _is_native(kind: type) -> bool:
    own = vars(kind).get("__new__")
    is_bound = type(kind).__name__ == "pybind11_type" and "_pybind11_conduit_v1_" in vars(kind)
    return bool(kind.__flags__ & IMMUTABLE_TYPE) or is_bound or type(own) is types.BuiltinMethodType


def assign(variable: Variable, value: object) -> None:
    getter, holder, *rest = variable
    with contextlib.suppress(KeyError, AttributeError, IndexError):  # it is gone already
        if getter is in_cell:
            _set_attribute(holder, "cell_contents", value)
        elif getter is in_class:
            _set_attribute(holder, rest[0], value)
        elif getter is in_slot:
            rest[0].__delete__(holder) if value is ABSENT else rest[0].__set__(holder, value)
        elif getter is in_cache:  # which cannot forget one result
            holder.cache_clear()
        elif getter is set.__contains__:
            (set.add if value else set.discard)(holder, rest[0])
        elif value is ABSENT:
            base_of(holder).__delitem__(holder, rest[0])
        else:
            base_of(holder).__setitem__(holder, rest[0], value)


def _set_attribute(holder: object, name: str, value: object) -> None:
    delattr(holder, name) if value is ABSENT else setattr(holder, name, value)


def alike(a: Any, b: Any, targets: Container[int] = ()) -> bool:
    """Whether a body would do the same with either. `targets` has the ids of what it changes."""
    kind = type(a)
    if a is b or kind is not type(b) or id(a) in targets:
        return a is b
    if kind in (float, complex) or isinstance(a, numpy.generic):
        return repr(a) == repr(b)  # NaN equals NaN, and 0.0 is not -0.0
    if kind in ATOMS or kind in (types.MethodType, types.BuiltinMethodType):
        return bool(a == b)
    if kind in (dict, set, frozenset):
        ours, theirs = (contents_of(c) if kind is dict else tuple(c) for c in (a, b))
        return alike(ours, theirs, targets)
    if kind in _SEQUENCES and len(a) == len(b):
        return all(map(operator.is_, a, b)) or all(map(alike, a, b, itertools.repeat(targets)))
    return False
