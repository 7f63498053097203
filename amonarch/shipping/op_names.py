"""Ops travel by name. One that torch does not ship comes with a pickled way to get it."""

from __future__ import annotations

import contextlib
import importlib
import pickle
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from amonarch.errors import RequiresGrad, UsageError
from amonarch.shipping import trees
from amonarch.torch_compat.autograd import any_requires_grad
from amonarch.torch_compat.dispatcher import Args, Function, Kwargs
from amonarch.torch_compat.operators import OpOverload

_extending = threading.Lock()

_ANY_DEVICE = (
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
    "CompositeImplicitAutograd",
)
KERNEL_KEYS = ("CPU", "CUDA", *_ANY_DEVICE)


def find_op(name: str) -> OpOverload:
    """The op whose `str` is `name`."""
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def load_op(name: str, source: bytes | None) -> Any:
    """The op, or a `ShippedOp` that stands for it."""
    return find_op(name) if source is None else pickle.loads(source)


def call_op(
    name: str,
    source: bytes | None,
    args: Args,
    kwargs: Kwargs,
    outs: Mapping[str, tuple[torch.dtype, str]],
) -> object:
    """Runs, as a function, an op whose results the controller cannot predict.

    `outs` gives the dtype and device of its `out=` arguments, which are made here.
    """
    fresh = {key: torch.empty(0, dtype=dtype, device=on) for key, (dtype, on) in outs.items()}
    return load_op(name, source)(*args, **kwargs, **fresh)


def import_op(
    name: str,
    path: Sequence[str],
    modules: Sequence[str],
    libraries: Sequence[str],
    shipped: bytes | None,
) -> object:
    """Gets an op as the controller did, by loading the code that defines it, or else by value."""
    extend_path(path)
    steps: list[tuple[Function, str]] = [(importlib.import_module, module) for module in modules]
    steps += [(torch.ops.load_library, library) for library in libraries]
    cause = None
    for load, what in steps:
        if load is torch.ops.load_library and _is_defined(name):
            break  # the other libraries are for other ops
        try:
            load(what)
        except (ImportError, OSError) as error:
            cause = error
    if _is_defined(name) and name not in _published:
        return find_op(name)
    if shipped is None:
        raise UsageError(
            f"the worker could not get the op {name}. Define it in a module that workers can "
            "import, or after `import amonarch` and with kernels that cloudpickle can carry"
        ) from cause
    return pickle.loads(shipped)


def unpickle_op(path: Sequence[str], shipped: bytes) -> object:
    extend_path(path)
    return pickle.loads(shipped)


def extend_path(path: Sequence[str]) -> None:
    with _extending:  # two streams that invalidate at once can get a KeyError from importlib
        sys.path.extend(entry for entry in path if entry not in sys.path)
        importlib.invalidate_caches()


def _is_defined(name: str) -> bool:
    with contextlib.suppress(AttributeError):
        return find_op(name) is not None
    return False


class ShippedOp:
    """An op's Python kernels, by dispatch key.

    It stays out of the dispatcher, so that queued calls keep their kernel when the op is redefined.
    `helpers` are the ops that the kernels look up in `torch.ops`, as name, schema and op.
    """

    def __init__(self, name: str, kernels: dict[str, Function]) -> None:
        self.name = name
        self.kernels = kernels
        self.helpers: list[tuple[str, str, Function]] = []

    def __call__(self, *args: object, **kwargs: object) -> object:
        leaves = trees.find((args, kwargs), (torch.Tensor, torch.device), objects=False)
        devices = (leaf.device if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves)
        on_gpu = any(isinstance(on, torch.device) and on.type == "cuda" for on in devices)
        keys = ("CUDA" if on_gpu else "CPU", *_ANY_DEVICE)
        kernel = next((self.kernels[key] for key in keys if key in self.kernels), None)
        if kernel is None:
            raise NotImplementedError(f"{self.name} has no kernel for {keys[0]}")
        if torch.is_grad_enabled() and any_requires_grad(*leaves):
            raise RequiresGrad(
                f"{self.name} came to the worker without its autograd formula; to differentiate "
                "it in a remote function, define it in a module that workers can import"
            )
        for helper in self.helpers:
            _publish(*helper)
        with torch.no_grad():
            return kernel(*args, **kwargs)


_published: dict[str, Function] = {}
_libraries: list[torch.library.Library] = []  # an op lives as long as its library


def _publish(name: str, schema: str, op: Function) -> None:
    if not _is_defined(name):
        namespace, _, signature = schema.partition("::")
        library = torch.library.Library(namespace, "FRAGMENT")
        _libraries.append(library)
        library.define(signature)
        library.impl(
            signature.partition("(")[0],
            lambda *args, **kwargs: _published[name](*args, **kwargs),
            "CompositeExplicitAutograd",
        )
    elif name not in _published:
        return
    _published[name] = op
