"""Where the objects of each class keep other values, and how `trees.py` reads and makes them."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections import OrderedDict, UserList, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from torch import nn

T = TypeVar("T")
Kind = TypeVar("Kind", bound=type)


class _Native(NamedTuple):
    """How to read and write the items of a built-in type, and so of its subclasses.

    `write` fills what `empty` made. For an immutable type, it takes the class and makes the value.
    """

    read: Callable[[Any], list[object]]
    write: Callable[[Any, list[Any]], object]
    empty: Callable[[Any], object] | None = None


def _read_mapping(base: Any, mapping: object) -> list[object]:
    return [part for item in base.items(mapping) for part in item]


def _write_mapping(base: Any, mapping: object, items: list[object]) -> None:
    for at in range(0, len(items), 2):
        base.__setitem__(mapping, items[at], items[at + 1])


def _write_defaultdict(mapping: Any, items: list[Any]) -> None:
    defaultdict.__init__(mapping, items[0])
    _write_mapping(dict, mapping, items[1:])


def _as_dict(items: list[T]) -> dict[T, T]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _mapping(base: Any) -> _Native:
    read, write = functools.partial(_read_mapping, base), functools.partial(_write_mapping, base)
    return _Native(read, write, base.__new__)


NATIVES: dict[type, _Native] = {
    tuple: _Native(lambda value: [*tuple.__iter__(value)], tuple.__new__),
    frozenset: _Native(lambda value: [*frozenset.__iter__(value)], frozenset.__new__),
    list: _Native(list.copy, list.extend, list.__new__),
    set: _Native(lambda value: [*set.__iter__(value)], set.update, set.__new__),
    dict: _mapping(dict),
    OrderedDict: _mapping(OrderedDict),
    defaultdict: _Native(
        lambda value: [value.default_factory, *_read_mapping(dict, value)],
        _write_defaultdict,
        defaultdict.__new__,
    ),
    deque: _Native(
        lambda value: [value.maxlen, *deque.__iter__(value)],
        lambda value, items: deque.__init__(value, items[1:], items[0]),
        deque.__new__,
    ),
    types.MappingProxyType: _Native(
        functools.partial(_read_mapping, types.MappingProxyType),
        lambda kind, items: kind(_as_dict(items)),
    ),
    # A view has no life without its dict, so its copy is a list.
    **{
        type(view): _Native(list, lambda _, items: items)
        for mapping in (dict[int, int](), OrderedDict[int, int]())
        for view in (mapping.values(), mapping.items())
    },
}
_STRUCT_SEQUENCE = _Native(list, lambda kind, items: kind(items))  # such as `torch.max` returns
_OBJECTS: dict[type, _Native] = {
    object: _Native(lambda _: [], lambda *_: None, object.__new__),
    types.SimpleNamespace: _Native(lambda _: [], lambda *_: None, types.SimpleNamespace.__new__),
    types.MethodType: _Native(
        lambda method: [method.__func__, method.__self__], lambda kind, items: kind(*items)
    ),
    functools.partial: _Native(
        lambda call: [call.func, len(call.args), *call.args, *_read_mapping(dict, call.keywords)],
        lambda kind, items: functools.partial.__new__(
            kind, items[0], *items[2 : 2 + items[1]], **_as_dict(items[2 + items[1] :])
        ),
    ),
}

# Their objects are parts of the running process. A copy would be of no use, and all is reachable.
_MACHINERY = frozenset(
    {"amonarch", "asyncio", "concurrent", "enum", "logging", "multiprocessing", "queue"}
    | {"threading", "trio", "weakref"}
)


class Anatomy:
    """Where the instances of one class keep other values: as items, in slots and in `__dict__`."""

    def __init__(self, kind: type, native: _Native, is_collection: bool) -> None:
        self.kind = kind
        self.native = native
        self.always_copied = is_collection or issubclass(kind, nn.Module)
        self.is_container = (
            is_collection
            or dataclasses.is_dataclass(kind)
            or issubclass(kind, Mapping | UserList | types.SimpleNamespace)
        )
        self._has_dict = bool(kind.__dictoffset__)
        self._slots = [
            member
            for base in kind.__mro__
            if "__slots__" in vars(base)
            for member in vars(base).values()
            if isinstance(member, types.MemberDescriptorType)
        ]

    def open(self, value: object) -> tuple[tuple[object, ...], list[object]]:
        children = self.native.read(value)
        if not (self._has_dict or self._slots):
            return (), children
        attributes = object.__getattribute__(value, "__dict__") if self._has_dict else {}
        # Some dicts are their own `__dict__`, so that their keys are attributes.
        found: dict[object, object] = (
            {_OWN_DICT: value} if attributes is value else dict(attributes)
        )
        for slot in self._slots:
            try:
                found[slot] = slot.__get__(value)
            except AttributeError:
                continue
        return tuple(found), [*children, *found.values()]

    def build(self, value: object, names: tuple[object, ...], children: list[object]) -> object:
        count = len(children) - len(names)
        if self.native.empty is None:
            value = self.native.write(self.kind, children[:count])
        else:
            self.native.write(value, children[:count])
        for name, child in zip(names, children[count:], strict=True):
            if name is _OWN_DICT:
                object.__setattr__(value, "__dict__", child)
            elif isinstance(name, types.MemberDescriptorType):
                name.__set__(value, child)
            else:
                object.__getattribute__(value, "__dict__")[name] = child
        return value


_OWN_DICT = object()
_HAS_NO_CONSTRUCTOR = 1 << 7  # Py_TPFLAGS_DISALLOW_INSTANTIATION, which `torch.dtype` has
_plain_dicts: set[type] = set()


def copied_as_plain_dict(kind: Kind) -> Kind:
    """Marks a subclass of `dict` of which a tree has only the items, and none of the attributes."""
    _plain_dicts.add(kind)
    return kind


@functools.lru_cache(maxsize=1024)
def anatomy_of(kind: type) -> Anatomy | None:
    """`None` for a class whose instances are never opened."""
    if kind in _plain_dicts:
        return anatomy_of(dict)
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    if packages & _MACHINERY and not issubclass(kind, nn.Module):
        return None
    for base in kind.__mro__:
        if base in NATIVES:
            return Anatomy(kind, NATIVES[base], True)
        if base in _OBJECTS:
            return Anatomy(kind, _OBJECTS[base], False)
        if base.__flags__ & _HAS_NO_CONSTRUCTOR:
            return None
        if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType):
            break  # written in C, with state that we cannot see
    is_struct = issubclass(kind, tuple) and hasattr(kind, "n_sequence_fields")
    return Anatomy(kind, _STRUCT_SEQUENCE, False) if is_struct else None
