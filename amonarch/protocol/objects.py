"""Python objects that hold tensors: pickled as a skeleton, with the tensors lifted into slots."""

from __future__ import annotations

import contextlib
import importlib
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any, NamedTuple

import cloudpickle
import numpy
import torch

from amonarch.protocol import opaque

_COMPILED_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_COMPARED_AT_ONCE = 1 << 18


class Slot(NamedTuple):
    """Stands for a lifted object when two skeletons are compared."""

    number: int


def _slot(number: int) -> Slot:
    return Slot(number)


class _Lifted:
    def __init__(self, number: int) -> None:
        self.number = number

    def __reduce__(self) -> tuple[Any, ...]:
        return _slot, (self.number,)


def _parameter(value: Any, requires_grad: bool) -> Any:
    """A module's parameters stay parameters."""
    return torch.nn.Parameter(value, requires_grad) if isinstance(value, torch.Tensor) else value


_own_classes: weakref.WeakSet[type] = weakref.WeakSet()


class _Lifter(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, kinds: tuple[type, ...]) -> None:
        super().__init__(file, protocol=5)
        self.kinds = kinds
        self.lifted: list[Any] = []
        self.parameters: set[int] = set()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, self.kinds):
            self.lifted.append(obj)
            if id(obj) in self.parameters and isinstance(obj, torch.Tensor):
                return _parameter, (_Lifted(len(self.lifted) - 1), obj.requires_grad)
            return _slot, (len(self.lifted) - 1,)
        if isinstance(obj, torch.nn.Module):
            self.parameters.update(map(id, obj.parameters(recurse=False)))
        if isinstance(obj, type):
            if (home := _home_of_native(obj)) is not None:
                return pkgutil.resolve_name, (f"{home}:{obj.__name__}",)
            if not opaque.in_worker:
                _own_classes.add(obj)
        elif isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType:
            # Such as `torch.backends.cudnn`. Cloudpickle knows modules by their exact type.
            if sys.modules.get(obj.__name__) is obj:
                return importlib.import_module, (obj.__name__,)
        if type(obj) is types.CodeType:
            # Cloudpickle may blank the file's name, which tracebacks and the debugger need.
            return _code, (marshal.dumps(obj, 2), _unsaved_source(obj.co_filename))
        return super().reducer_override(obj)


_native_homes: weakref.WeakKeyDictionary[type, str | None] = weakref.WeakKeyDictionary()


def _home_of_native(kind: type) -> str | None:
    """A module that has this class, if it is compiled and is not where it claims to be.

    Cloudpickle would send such a class by value, and it would arrive empty.
    """
    if _names_of(sys.modules.get(kind.__module__)).get(kind.__name__) is kind:
        return None
    if kind not in _native_homes:
        compiled = kind.__module__ == "builtins" or any(
            isinstance(member, _COMPILED_METHODS) or type(member).__name__ == "instancemethod"
            for member in vars(kind).values()
        )
        modules = sys.modules.copy() if compiled else {}
        homes = [
            (not _is_extension(module), len(name), name)
            for name, module in modules.items()
            if _names_of(module).get(kind.__name__) is kind and _names_of(module).get("__spec__")
            if name != "__main__"
        ]
        _native_homes[kind] = min(homes)[2] if homes else None
    return _native_homes[kind]


def _names_of(module: object) -> dict[str, Any]:
    """With no attribute lookup, which would make a lazy module import what it stands for."""
    if not issubclass(type(module), types.ModuleType):
        return {}
    names: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return names


def _is_extension(module: object) -> bool:
    return str(_names_of(module).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))


def _unsaved_source(filename: str) -> list[str] | None:
    """The lines of a notebook's cell, or of anything else that a worker could not read."""
    entry = linecache.cache.get(filename, ())
    return entry[2] if len(entry) == 4 and entry[1] is None else None


def _code(marshalled: bytes, source: list[str] | None) -> types.CodeType:
    code: types.CodeType = marshal.loads(marshalled)
    if source is not None:
        linecache.cache[code.co_filename] = (0, None, source, code.co_filename)
    return code


class _Filler(pickle.Unpickler):
    def __init__(self, skeleton: bytes, slots: Sequence[Any] | None) -> None:
        super().__init__(io.BytesIO(skeleton))
        self.slots = slots

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, "_slot"):
            return self.slots.__getitem__ if self.slots is not None else _slot
        found = super().find_class(module, name)
        if module.startswith("cloudpickle") and name == "_class_setstate":
            # A class that went by value comes back as itself, and must not get its copy's methods.
            return lambda kind, state: kind if kind in _own_classes else found(kind, state)
        return found


def lift(obj: object, kinds: tuple[type, ...]) -> tuple[bytes, list[Any]]:
    """Pickles `obj` without the instances of `kinds` in it, and lists those, each once."""
    file = io.BytesIO()
    lifter = _Lifter(file, kinds)
    lifter.dump(obj)
    # A pickler is freed by the cycle collector alone; it must not keep tensors until then.
    lifted, lifter.lifted = lifter.lifted, []
    lifter.clear_memo()
    return file.getvalue(), lifted


def fill(skeleton: bytes, slots: Sequence[Any]) -> Any:
    return _Filler(skeleton, slots).load()


def outline(skeleton: bytes) -> Any:
    """The object with a `Slot` in place of each lifted one."""
    return _Filler(skeleton, None).load()


def match(ours: bytes, theirs: bytes, count: int) -> list[int] | None:
    """For each of our `count` slots, the one in its place in theirs; `None` if they differ."""
    if ours == theirs:
        return list(range(count))
    pairs: dict[int, int] = {}

    def pair(a: Slot, b: Slot) -> bool:
        return pairs.setdefault(a.number, b.number) == b.number

    if same(outline(ours), outline(theirs), pair) and len(pairs) == count:
        return [pairs[number] for number in range(count)]
    return None


def same(a: Any, b: Any, slots: Callable[[Slot, Slot], bool] = Slot.__eq__) -> bool:
    """Deep equality in which NaN equals NaN. Equal objects need not pickle to equal bytes."""
    seen: dict[tuple[int, int], object] = {}

    def compare(a: Any, b: Any) -> bool:
        if a is b or (id(a), id(b)) in seen:
            return True
        if type(a) is not type(b):
            return False
        if isinstance(a, Slot):
            return slots(a, b)
        if isinstance(a, numpy.ndarray):
            if (a.dtype, a.shape) != (b.dtype, b.shape):
                return False
            if type(a) is not numpy.ndarray:  # it may have more than its elements, such as a mask
                return compare(_contents(a), _contents(b))
            return compare(a.tolist(), b.tolist()) if a.dtype.hasobject else _same_elements(a, b)
        if isinstance(a, float | complex | numpy.generic):
            return bool(a == b or (a != a and b != b))
        if isinstance(a, int | str | bytes | set | frozenset | type):
            return bool(a == b)
        if isinstance(a, types.FunctionType | types.ModuleType):
            return bool(cloudpickle.dumps(a) == cloudpickle.dumps(b))
        seen[id(a), id(b)] = (a, b)  # held, so that the ids stay theirs
        if isinstance(a, dict):
            return a.keys() == b.keys() and all(compare(a[key], b[key]) for key in a)
        if isinstance(a, list | tuple):
            return len(a) == len(b) and all(map(compare, a, b))
        try:
            return compare(_contents(a), _contents(b))
        except TypeError:
            return bool(a == b)

    return compare(a, b)


def _same_elements(a: numpy.ndarray[Any, Any], b: numpy.ndarray[Any, Any]) -> bool:
    if a.dtype.names:
        return all(_same_elements(a[name], b[name]) for name in a.dtype.names)
    for start in range(0, a.size, _COMPARED_AT_ONCE):
        x, y = (array.flat[start : start + _COMPARED_AT_ONCE] for array in (a, b))
        if not ((x == y) | ((x != x) & (y != y))).all():
            return False
    return True


def _contents(value: Any) -> Any:
    """What pickle would write of it."""
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced
    return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]


def text_of(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


# The slot itself, which a subclass may hide behind a property or freeze.
_ARGS = vars(BaseException)["args"]


def pickle_error(error: BaseException) -> bytes:
    """Empty if it cannot be done. Many errors pickle, and then their constructor fails to load."""
    args = _ARGS.__get__(error)
    texts = tuple(map(text_of, args))
    for candidate in (error, _Bare(error, args, vars(error)), _Bare(error, texts, {})):
        with contextlib.suppress(Exception):
            payload: bytes = cloudpickle.dumps(candidate)
            if text_of(pickle.loads(payload)) == text_of(error):
                return payload
    return b""


class _Bare:
    """Unpickles as an error that was made without its constructor."""

    def __init__(self, error: BaseException, args: tuple[Any, ...], state: dict[str, Any]) -> None:
        self._parts = (type(error), args, state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _bare_error, self._parts


def _bare_error(kind: type[BaseException], args: Any, state: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    _ARGS.__set__(error, args)
    vars(error).update(state)
    return error
