"""Torch's global settings as a value, which each op's definition and each call carries.

So a command runs under the settings of the moment when it was issued, on any stream, in a replay,
and on a worker that has been replaced.
"""

from __future__ import annotations

import contextlib
import functools
import struct
import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from amonarch.torch_compat.patches import Patch

DEFAULT_DTYPE = "default dtype"
DETERMINISM = ("deterministic algorithms", "fill_uninitialized_memory")
#: The one setting that belongs to a thread.
FLUSH_DENORMAL = "flush_denormal"

_native: Any = torch._C
# It is false while the processor takes denormals for zero. Torch has no getter for that.
_DENORMAL: float = struct.unpack("<d", b"\1\0\0\0\0\0\0\0")[0]


class Setting(NamedTuple):
    """`setters` are the functions of `owner` through which torch's own API changes it."""

    read: Callable[[], object]
    write: Callable[[Any], object]
    setters: tuple[str, ...]
    owner: object = _native


def _flag(name: str, setter: str | None = None, prefix: str = "_") -> Setting:
    """One that this build of torch lacks reads as `None`, and cannot be written."""
    setter = f"{prefix}set_{setter or name}"
    write = getattr(_native, setter, lambda *_: None)
    return Setting(
        getattr(_native, f"{prefix}get_{name}", lambda: None),
        lambda value: write(*value) if type(value) is tuple else write(value),
        (setter,),
    )


# The older switches come first, since they write to the newer tree. Parents precede children.
_PRECISION_FLAGS = [
    _flag(name) for name in ("cublas_allow_tf32", "float32_matmul_precision", "cudnn_allow_tf32")
]
_PRECISION_TREE = [
    ("generic", "all"),
    *((backend, op) for op in ("all", "matmul", "conv", "rnn") for backend in ("cuda", "mkldnn")),
]


def _unless_mixed(flag: Setting) -> object:
    """Torch refuses to read an older switch that `fp32_precision` contradicts."""
    with contextlib.suppress(RuntimeError):
        return flag.read()
    return None


def _read_precision() -> tuple[tuple[object, ...], tuple[str, ...]]:
    tree = tuple(_native._get_fp32_precision_getter(*node) for node in _PRECISION_TREE)
    return tuple(map(_unless_mixed, _PRECISION_FLAGS)), tree


def _write_precision(precision: tuple[tuple[object, ...], tuple[str, ...]]) -> None:
    for flag, value in zip(_PRECISION_FLAGS, precision[0], strict=True):
        if value is not None and value != _unless_mixed(flag):
            flag.write(value)
    for node, wanted in zip(_PRECISION_TREE, precision[1], strict=True):
        for value in ("none", wanted):  # a node that can inherit its value goes on inheriting
            if _native._get_fp32_precision_getter(*node) != wanted:
                _native._set_fp32_precision_setter(*node, value)


_ATTENTION = {
    **{
        f"{kind} attention": _flag(f"{kind}_sdp_enabled", f"sdp_use_{kind}")
        for kind in ("flash", "fa3", "mem_efficient", "math", "cudnn", "overrideable")
    },
    "attention priority": Setting(
        lambda: tuple(_native._get_sdp_priority_order()),
        lambda order: _native._set_sdp_priority_order(list(order)),
        ("_set_sdp_priority_order",),
    ),
    "allow_fp16_bf16_reduction_math_sdp": _flag("math_sdp_allow_fp16_bf16_reduction"),
    "attention fast path": Setting(
        torch.backends.mha.get_fastpath_enabled,
        torch.backends.mha.set_fastpath_enabled,
        ("set_fastpath_enabled",),
        torch.backends.mha,
    ),
}
#: The settings of which a process has one.
PROCESS_WIDE = {
    DEFAULT_DTYPE: Setting(
        torch.get_default_dtype,
        torch.set_default_dtype,
        ("_set_default_dtype", "_set_default_tensor_type"),
    ),
    DETERMINISM[0]: Setting(
        lambda: (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        # The public function imports torch's compiler, which takes seconds.
        lambda value: _native._set_deterministic_algorithms(value[0], warn_only=value[1]),
        ("_set_deterministic_algorithms",),
    ),
    DETERMINISM[1]: _flag("deterministic_fill_uninitialized_memory"),
    "float32 precision": Setting(
        _read_precision,
        _write_precision,
        ("_set_fp32_precision_setter", *(flag.setters[0] for flag in _PRECISION_FLAGS)),
    ),
    "cudnn_benchmark_limit": _flag("cudnn_benchmark_limit", prefix="_cuda_"),
    **{
        name: _flag(name)
        for name in (
            *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "cudnn_depthwise_kernel"),
            *("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled", "miopen_immediate"),
            "cublas_allow_fp16_accumulation",
            "cublas_allow_fp16_reduced_precision_reduction",
            "cublas_allow_bf16_reduced_precision_reduction",
            "cpu_allow_fp16_reduced_precision_reduction",
        )
    },
    **_ATTENTION,
}
NAMES = (*PROCESS_WIDE, FLUSH_DENORMAL)
ATTENTION = tuple(_ATTENTION)


class Settings:
    """Some of the settings, by name. Made by `settings_of`, so equal ones are identical."""

    def __init__(self, row: tuple[object, ...]) -> None:
        self._row = row
        self.values = {n: value for n, value in zip(NAMES, row, strict=True) if value is not None}

    def __reduce__(self) -> tuple[Callable[..., Settings], tuple[object, ...]]:
        return settings_of, (self._row,)

    def only(self, names: Collection[str]) -> Settings:
        return _only(self, frozenset(names))

    def joined(self, other: Settings) -> Settings | None:
        """Those of both, or `None` if they disagree."""
        values = self.values | other.values
        agree = self.values.items() <= values.items()
        return settings_of(tuple(map(values.get, NAMES))) if agree else None


_interned: weakref.WeakValueDictionary[tuple[object, ...], Settings] = weakref.WeakValueDictionary()


def settings_of(row: tuple[object, ...]) -> Settings:
    """`row` has a value for each of `NAMES`, with `None` for those that do not matter."""
    return _interned.get(row) or _interned.setdefault(row, Settings(row))


@functools.lru_cache(maxsize=256)
def _only(settings: Settings, names: frozenset[str]) -> Settings:
    return settings_of(tuple(settings.values.get(n) if n in names else None for n in NAMES))


NO_SETTINGS = settings_of((None,) * len(NAMES))


def flushes_denormals() -> bool:
    return not _DENORMAL


# Reading them all costs more than an op, so the answer is kept until a setter is called.
# There is one answer for threads that flush denormals, and one for the rest.
_known: list[Settings | None] = [None, None]
_lock = threading.RLock()


def current_settings() -> Settings:
    return _known[not _DENORMAL] or _read_all()


def _read_all() -> Settings:
    with _lock:
        _watch_setters()
        flushes = flushes_denormals()
        row = (*(setting.read() for setting in PROCESS_WIDE.values()), flushes)
        settings = _known[flushes] = settings_of(row)
        return settings


def _set(setter: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    with _lock:
        _known[:] = None, None
        return setter(*args, **kwargs)


@Patch.SETTERS.once
def _watch_setters() -> None:
    for setting in PROCESS_WIDE.values():
        for name in setting.setters:
            if hasattr(setting.owner, name):
                Patch.SETTERS.wrap(setting.owner, name, _set)
    # Attributes such as `cudnn.enabled` took their setters when torch was imported.
    Patch.SETTERS.wrap(torch.backends.ContextProp, "__set__", _set)
