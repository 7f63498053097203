"""How a worker gets an op that torch does not ship: by import if it can, else by value.

An op of a compiled library comes from the package that has its namespace's name, or from the path
that `torch.ops.load_library` loaded. Each call of a custom op is seeded like a random op, and so
advances the controller's generator.
"""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import re
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Iterable, Iterator

import cloudpickle
import torch

from amonarch.errors import UsageError
from amonarch.protocol.codec import CallWhenUnpickled
from amonarch.shipping.op_names import (
    KERNEL_KEYS,
    ShippedOp,
    find_op,
    import_op,
    load_op,
    unpickle_op,
)
from amonarch.torch_compat.dispatcher import Function
from amonarch.torch_compat.operators import (
    CustomOpDef,
    OpOverload,
    OpOverloadPacket,
    custom_op_kernels,
    is_registering,
    overload_of,
    registrations_of,
    schema_of,
    users_kernel,
)
from amonarch.torch_compat.patches import Patch
from amonarch.torch_compat.task_modes import local

_registered: dict[str, list[tuple[weakref.ref[torch.library.Library], str, Function]]] = {}
_first_kernels: dict[str, dict[str, Function]] = {}
_imported: dict[str, bytes] = {}
_redefined: set[str] = set()
_registered_outside_import: set[str] = set()


def _noting_impl(
    impl: Function,
    /,
    self: torch.library.Library,
    op_name: str | OpOverload,
    fn: Function,
    dispatch_key: str = "",
    **how: object,
) -> object:
    """The dispatcher does not give back a function that was registered with it."""
    result = impl(self, op_name, fn, dispatch_key, **how)
    name = op_name if isinstance(op_name, str) else op_name.name()
    name = name if "::" in name else f"{self.ns}::{name}"
    key = dispatch_key or self.dispatch_key or "CompositeImplicitAutograd"
    if key in KERNEL_KEYS and not name.startswith("aten::") and not how.get("with_keyset"):
        entries = _registered.setdefault(name, [])
        if any(key == earlier for _, earlier, _ in entries):
            _redefined.add(name)
        if not _importing():
            _registered_outside_import.add(name)
        entries[:] = [*filter(_in_force, entries), (weakref.ref(self), key, fn)]
    return result


# A script defines its ops before it has a mesh, so this cannot wait for one.
Patch.LIBRARY_IMPL.wrap(torch.library.Library, "impl", _noting_impl)


def _importing() -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return any(file.startswith("<frozen importlib") for file in files)


def _in_force(entry: tuple[Callable[[], object], str, Function]) -> bool:
    return is_registering(entry[0]())


def source_of(op: OpOverload) -> bytes | None:
    """Unpickles as the op. It changes when the op's kernels do, or anything that they refer to."""
    if op.namespace == "aten":
        return None
    name, kernels = op.name(), _kernels_of(op)
    if _first_kernels.setdefault(name, kernels) != kernels:
        _redefined.add(name)
    if not _is_importable(op, kernels):
        return pickle.dumps(CallWhenUnpickled(unpickle_op, list(sys.path), _by_value(op, kernels)))
    if name not in _imported:
        _imported[name] = _by_import(op, kernels, None)  # a kernel may refer to its own op
        if kernels:  # for when it was registered before we watched, and not by an import
            with contextlib.suppress(UsageError):
                _imported[name] = _by_import(op, kernels, _by_value(op, kernels))
    return _imported[name]


def _is_importable(op: OpOverload, kernels: dict[str, Function]) -> bool:
    if op.name() in _redefined or op.name() in _registered_outside_import:
        return not kernels
    return all(map(_module_of, kernels.values()))


def _kernels_of(op: OpOverload) -> dict[str, Function]:
    """The op's kernels that are Python functions."""
    kernels = {key: fn for _, key, fn in filter(_in_force, _registered.get(op.name(), ()))}
    for device, kernel in custom_op_kernels(op.name()).items():
        kernels[device.upper() if device else "CompositeExplicitAutograd"] = kernel
    return {key: users_kernel(kernel) for key, kernel in kernels.items() if key in KERNEL_KEYS}


def _module_of(kernel: Function) -> str | None:
    """The module whose import makes `kernel`."""
    name = getattr(kernel, "__module__", None) or "__main__"
    if name == "__main__" or "<locals>" in getattr(kernel, "__qualname__", "<locals>"):
        return None
    by_value = cloudpickle.list_registry_pickle_by_value()
    return (
        name if getattr(sys.modules.get(name), "__spec__", None) and name not in by_value else None
    )


def _by_import(op: OpOverload, kernels: dict[str, Function], shipped: bytes | None) -> bytes:
    files = set(re.findall(r"registered at (.+?\.py):\d+", registrations_of(op)))
    modules = [_module_of(kernel) for kernel in kernels.values()] or [
        name
        for name, module in list(sys.modules.items())
        if name != "__main__"
        and (name == op.namespace or getattr(module, "__dict__", {}).get("__file__") in files)
    ]
    libraries = sorted(torch.ops.loaded_libraries)
    return pickle.dumps(
        CallWhenUnpickled(import_op, str(op), list(sys.path), modules, libraries, shipped)
    )


def _by_value(op: OpOverload, kernels: dict[str, Function]) -> bytes:
    file = io.BytesIO()
    # A worker may have imported a module before it was edited and reloaded.
    stale = kernels.values() if op.name() in _redefined else ()
    try:
        with local(), _whole_functions_from(filter(None, map(_module_of, stale))):
            pickler = _KernelPickler(file)
            pickler.dump(pickler.shipped(op))
    except Exception as error:
        raise UsageError(
            f"the kernel of {op} cannot be sent to the workers ({error}); define the op in a "
            "module that they can import, and pass remote tensors to it as arguments"
        ) from error
    return file.getvalue()


@contextlib.contextmanager
def _whole_functions_from(modules: Iterable[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in set(modules):
            if name.partition(".")[0] != "torch":
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


class _KernelPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes along the other custom ops that a kernel calls."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._shipped: dict[str, ShippedOp] = {}

    def shipped(self, op: OpOverload) -> ShippedOp:
        if op.name() not in self._shipped:
            shipped = self._shipped[op.name()] = ShippedOp(str(op), _kernels_of(op))
            for kernel in shipped.kernels.values():
                for helper in _ops_named_in(getattr(kernel, "__code__", None)):
                    schema = str(schema_of(helper))
                    shipped.helpers.append((str(helper), schema, self.shipped(helper)))
        return self._shipped[op.name()]

    def reducer_override(self, value: object) -> object:
        if isinstance(value, CustomOpDef):
            value = overload_of(value)
        elif isinstance(value, OpOverloadPacket) and value.overloads() == ["default"]:
            value = value.default
        if not isinstance(value, OpOverload):
            return super().reducer_override(value)
        if not _is_importable(value, _kernels_of(value)):
            return functools.partial, (self.shipped(value),)
        return load_op, (str(value), source_of(value))


def _reduce_for_function(definition: CustomOpDef) -> tuple[object, ...]:
    op = overload_of(definition)
    return load_op, (str(op), source_of(op))


@Patch.PICKLED_OPS.once
def teach_cloudpickle() -> None:
    """Remote functions may use ops too. Without this, cloudpickle fails on any that does."""
    cloudpickle.Pickler.dispatch_table[CustomOpDef] = _reduce_for_function
    cloudpickle.Pickler.dispatch_table[type(torch.ops)] = lambda _: (getattr, (torch, "ops"))


def _ops_named_in(code: types.CodeType | None) -> Iterator[OpOverload]:
    """The Python ops that `code` could reach as `torch.ops.namespace.name`."""
    if code is None:
        return
    if "ops" in code.co_names:
        for name in list(_registered):
            namespace, packet, overload, *_ = *re.split(r"::|\.", name), "default"
            if {namespace, packet} <= set(code.co_names) and any(map(_in_force, _registered[name])):
                yield find_op(f"{namespace}.{packet}.{overload}")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _ops_named_in(constant)
