"""What torch has registered for an op: its schema and its kernels, also those of a custom op."""

from __future__ import annotations

import inspect
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch.library import CustomOpDef as CustomOpDef

from amonarch.torch_compat.dispatcher import Args, Function, Kwargs, NoFunctionHooks
from amonarch.torch_compat.tensors import TensorBase

_native: Any = torch._C

_COMPOSITE = _native.DispatchKey.CompositeImplicitAutograd


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def takes_keyword(op: OpOverload, name: str) -> bool:
    return any(argument.kwarg_only and argument.name == name for argument in op._schema.arguments)


def kernel_of(op: OpOverload) -> Function:
    """The op without its Python wrapper, which costs a microsecond."""
    return op._op


def binding_spaces() -> tuple[object, ...]:
    """Where torch's C++ bindings of aten ops live."""
    return TensorBase, _native._VariableFunctions, _native._nn


def is_composite(op: OpOverload) -> bool:
    """Whether the op is only defined in terms of other ops."""
    name = op.name()
    return bool(
        _native._dispatch_has_kernel(name)
        and _native._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)
        and not _native._dispatch_has_kernel_for_dispatch_key(name, "CPU")
    )


def has_autocast_rule(op: OpOverload) -> bool:
    name, has_kernel = op.name(), _native._dispatch_has_kernel_for_dispatch_key
    return bool(_native._dispatch_has_kernel(name)) and any(
        has_kernel(name, key) for key in ("AutocastCPU", "AutocastCUDA")
    )


def run_composite(op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def run_composite_tracked(op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    """Where inference skips autograd, torch still follows views and writes, and refuses some."""
    with NoFunctionHooks():
        first = args[0] if args else None
        is_inference = isinstance(first, torch.Tensor) and first.is_inference()
    if not (is_inference or torch.is_inference_mode_enabled()):
        return run_composite(op, args, kwargs)
    with _native._SetExcludeDispatchKeyGuard(_native.DispatchKey.ADInplaceOrView, False):
        return run_composite(op, args, kwargs)


def overload_of(definition: CustomOpDef) -> OpOverload:
    """The op behind a `torch.library.custom_op`."""
    return definition._opoverload


def custom_op_kernels(qualified_name: str) -> dict[str | None, Function]:
    """A `torch.library.custom_op`'s functions by device type. Empty for any other op."""
    definition = torch._library.custom_ops.OPDEFS.get(qualified_name)
    if definition is None:
        return {}
    return {
        device: definition._init_fn if device in definition._disabled_kernel else kernel
        for device, kernel in definition._backend_fns.items()
    }


def users_kernel(kernel: Function) -> Function:
    """The user's function, without the closure that hides it from torch's compiler."""
    inner = getattr(kernel, "__wrapped__", None)
    files = (torch.library.__file__, inspect.getfile(CustomOpDef))
    if not isinstance(inner, types.FunctionType) or inner.__code__.co_filename not in files:
        return kernel
    cells = dict(zip(inner.__code__.co_freevars, inner.__closure__ or (), strict=True))
    return (cells.get("fn") or cells["func"]).cell_contents


def is_registering(library: object) -> bool:
    """Whether it is a `Library` whose kernels are still in force."""
    return getattr(library, "m", None) is not None


def has_fake_kernel(op: OpOverload) -> bool:
    return bool(_native._dispatch_has_kernel_for_dispatch_key(op.name(), "Meta"))


def registrations_of(op: OpOverload) -> str:
    """Text that has `registered at FILE:LINE` for the op's schema and each of its kernels."""
    return str(_native._dispatch_dump(op.name()))


def register_kernel(op: OpOverload, key: str, kernel: Function) -> Callable[[], None]:
    """Returns what takes the kernel away again. So does dropping that."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        library.impl(op, kernel, key, with_keyset=True)
    return library._destroy
