"""Python objects that hold tensors: pickled as a skeleton, with the tensors lifted into slots."""

from __future__ import annotations

import functools
import importlib
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
import types
import weakref
from collections.abc import MutableSet, Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any, ForwardRef, NamedTuple

import cloudpickle
import torch

from amonarch.shipping import opaque
from amonarch.shipping.generators import AnyGenerator, reduce_shared, reduce_torchs

_COMPILED_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
#: What later versions write depends on reference counts, so equal code could give other bytes.
_STEADY_MARSHAL = 2


class Slot(NamedTuple):
    """Stands for a lifted object when two skeletons are compared."""

    number: int


def slot(number: int) -> Slot:
    return Slot(number)


class _Lifted:
    def __init__(self, number: int) -> None:
        self.number = number

    def __reduce__(self) -> tuple[object, ...]:
        return slot, (self.number,)


def _parameter(value: object, requires_grad: bool) -> object:
    """A module's parameters stay parameters."""
    return torch.nn.Parameter(value, requires_grad) if isinstance(value, torch.Tensor) else value


def with_gradient(
    tensor: torch.Tensor, is_parameter: bool, requires_grad: bool, grad: torch.Tensor | None
) -> torch.Tensor:
    """An argument as autograd has it on the controller."""
    if is_parameter and type(tensor) is torch.Tensor:
        tensor.__class__ = torch.nn.Parameter  # the same object, which the worker watches
    elif is_parameter:
        tensor = torch.nn.Parameter(tensor, requires_grad)
    tensor.requires_grad_(requires_grad).grad = grad
    return tensor


_own_classes: weakref.WeakSet[type] = weakref.WeakSet()


def is_plumbing(obj: object) -> bool:
    """Whether it is a function that pickles are made of, which needs no closer look."""
    return (
        type(obj) is types.FunctionType
        and obj.__module__ in (__name__, "cloudpickle.cloudpickle")
        and obj.__globals__.get(obj.__qualname__) is obj
    )


class Lifter(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one object, without the instances of `kinds` in it."""

    def __init__(self, kinds: tuple[type, ...]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self.kinds = kinds
        self.parameters: set[int] = set()
        self._lifted: list[Any] = []

    def lift(self, obj: object) -> tuple[bytes, list[Any]]:
        """The skeleton, and what was left out of it, each once."""
        try:
            self.dump(obj)
            return self._file.getvalue(), self._lifted
        finally:
            # A pickler is freed by the cycle collector alone; it must not keep tensors until then.
            self._lifted = []
            self.clear_memo()
            self._file.close()

    def take(self, obj: object) -> _Lifted:
        """Gives `obj` a slot. The result unpickles as what fills that."""
        self._lifted.append(obj)
        return _Lifted(len(self._lifted) - 1)

    def reducer_override(self, obj: object) -> object:
        if type(obj) is types.FunctionType:
            return NotImplemented if is_plumbing(obj) else self._reduce_function(obj)
        if type(obj) is types.CodeType:
            return _reduce_code(obj)
        if isinstance(obj, self.kinds):
            if id(obj) in self.parameters and isinstance(obj, torch.Tensor):
                return _parameter, (self.take(obj), obj.requires_grad)
            return self.take(obj).__reduce__()
        if isinstance(obj, torch.nn.Module):
            self.parameters.update(map(id, obj.parameters(recurse=False)))
        elif isinstance(obj, type):
            if (home := _home_of_native(obj)) is not None:
                return pkgutil.resolve_name, (f"{home}:{obj.__name__}",)
            if not opaque.in_worker:
                _own_classes.add(obj)
        elif isinstance(obj, types.ModuleType):
            # Cloudpickle knows modules by their exact type, which `torch.backends.cudnn` lacks.
            if type(obj) is not types.ModuleType and sys.modules.get(obj.__name__) is obj:
                return importlib.import_module, (obj.__name__,)
        elif isinstance(obj, AnyGenerator) and (reduced := reduce_shared(obj)):
            return reduced
        elif type(obj) is torch.Generator:
            return reduce_torchs(obj)
        elif type(obj) is ForwardRef:  # which from Python 3.14 on holds its module's globals
            unbound = functools.partial(ForwardRef, module=obj.__forward_module__)
            return unbound, (obj.__forward_arg__,)
        return super().reducer_override(obj)

    def _reduce_function(self, function: Any) -> object:
        try:
            return super().reducer_override(function)
        except NameError:
            # From Python 3.14 on, an annotation may name what only a type checker imports.
            annotate, function.__annotations__ = function.__annotate__, {}
            try:
                return super().reducer_override(function)
            finally:
                function.__annotate__ = annotate


def token_of(kind: type) -> str:
    """What a class that goes by value is known by, in every process that gets it."""
    return str(cloudpickle.cloudpickle._get_or_create_tracker_id(kind))


def class_with(token: str) -> type | None:
    kind: type | None = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(token)
    return kind


def reduce_with_globals(function: types.FunctionType) -> tuple[object, ...]:
    """A function by value, whose globals are those of its module where it is unpickled."""
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    names = ("__defaults__", "__kwdefaults__", "__dict__", "__module__", "__name__", "__qualname__")
    state = cells, {name: getattr(function, name) for name in names}
    arguments = function.__code__, function.__globals__["__name__"]
    return _empty_function, arguments, state, None, None, _fill_function


def _empty_function(code: types.CodeType, module: str) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _fill_function(
    function: types.FunctionType, state: tuple[list[object], dict[str, object]]
) -> None:
    for cell, value in zip(function.__closure__ or (), state[0], strict=True):
        cell.cell_contents = value
    for name, value in state[1].items():
        setattr(function, name, value)


_native_homes: weakref.WeakKeyDictionary[type, str | None] = weakref.WeakKeyDictionary()


def _home_of_native(kind: type) -> str | None:
    """A module that has this class, if it is compiled and is not where it claims to be.

    Cloudpickle would send such a class by value, and it would arrive empty.
    """
    if attributes_of(sys.modules.get(kind.__module__)).get(kind.__name__) is kind:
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
            if attributes_of(module).get(kind.__name__) is kind
            and attributes_of(module).get("__spec__")
            if name != "__main__"
        ]
        _native_homes[kind] = min(homes)[2] if homes else None
    return _native_homes[kind]


def attributes_of(value: object) -> dict[str, Any]:
    """Its `__dict__`, without waking a proxy, or a lazy module."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return found if isinstance(found, dict) else {}


def _is_extension(module: object) -> bool:
    return str(attributes_of(module).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))


def _unsaved_source(filename: str) -> list[str] | None:
    """The lines of a notebook's cell, or of anything else that a worker could not read."""
    entry = linecache.cache.get(filename, ())
    return entry[2] if len(entry) == 4 and entry[1] is None else None


def _reduce_code(code: types.CodeType) -> tuple[object, ...]:
    """Cloudpickle may blank the file's name, which tracebacks and the debugger need."""
    source = _unsaved_source(code.co_filename)
    try:
        return _code, (marshal.dumps(code, _STEADY_MARSHAL), source)
    except ValueError:  # from Python 3.14 on, constants include slices, which that version lacks
        bare = code.replace(co_consts=())
        return _code, (marshal.dumps(bare, _STEADY_MARSHAL), source, code.co_consts)


def _code(
    marshalled: bytes, source: list[str] | None, constants: tuple[object, ...] = ()
) -> types.CodeType:
    code: types.CodeType = marshal.loads(marshalled)
    if constants:
        code = code.replace(co_consts=constants)
    if source is not None:
        linecache.cache[code.co_filename] = (0, None, source, code.co_filename)
    return code


Copies = MutableSet[types.FunctionType]


class _Filler(pickle.Unpickler):
    def __init__(
        self, skeleton: bytes, slots: Sequence[object] | None, copies: Copies | None = None
    ) -> None:
        super().__init__(io.BytesIO(skeleton))
        self.slots = slots
        self.copies = copies

    def persistent_load(self, number: int) -> object:
        return (self.slots or ())[number]

    def find_class(self, module: str, name: str) -> object:
        if (module, name) == (__name__, "slot"):
            return self.slots.__getitem__ if self.slots is not None else slot
        found, copies = super().find_class(module, name), self.copies
        if not (module.startswith("cloudpickle") and name.endswith("_setstate")):
            return found

        def finish(copy: types.FunctionType | type, state: object) -> None:
            # A class that went by value comes back as itself, and must not get its copy's methods.
            if copy not in _own_classes:
                found(copy, state)
            if copies is not None and not isinstance(copy, type):
                copies.add(copy)

        return finish


def lift(obj: object, kinds: tuple[type, ...]) -> tuple[bytes, list[Any]]:
    """Pickles `obj` without the instances of `kinds` in it, and lists those, each once."""
    return Lifter(kinds).lift(obj)


def fill(skeleton: bytes, slots: Sequence[object], copies: Copies | None = None) -> Any:
    """`copies` gets the functions that came by value."""
    return _Filler(skeleton, slots, copies).load()


def outline(skeleton: bytes) -> object:
    """The object with a `Slot` in place of each lifted one."""
    return _Filler(skeleton, None).load()
