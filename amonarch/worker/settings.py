"""Torch has one set of settings for a process, which a worker's streams must take turns with.

A command claims the settings that it needs while it runs. What a user's function sets stays set, as
it would in one process, unless the controller has a value of its own for that setting.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from amonarch.errors import UsageError
from amonarch.torch_compat.dispatcher import NATIVE_FILE
from amonarch.torch_compat.settings import (
    DEFAULT_DTYPE,
    FLUSH_DENORMAL,
    PROCESS_WIDE,
    Settings,
    flushes_denormals,
)

T = TypeVar("T")

_POLL = 0.0002

_lock = threading.Lock()
_defaults = {name: setting.read() for name, setting in PROCESS_WIDE.items()}
_asked = dict(_defaults)
#: Those that are known to need no change.
_met: set[Settings] = set()
_claims: list[SettingsHold] = []


class SettingsHold:
    """A kernel ends by itself. Users' code could be waiting for a stream that it holds up, so
    after `patience` seconds, that stream's command fails."""

    def __init__(self, settings: Settings, patience: float | None = None) -> None:
        self.settings = settings
        self.patience = patience
        self.dtype = settings.values.get(DEFAULT_DTYPE)
        self._in_the_way_since: float | None = None

    def take(self) -> None:
        # Listed before the check, and a switch empties `_met` before it reads the list.
        # So either this sees the switch, or the switch sees this.
        _claims.append(self)
        if self.settings not in _met or (self.dtype and torch.get_default_dtype() != self.dtype):
            _claims.remove(self)
            while not self._switch():
                time.sleep(10 * _POLL)

    def release(self) -> None:
        if self in _claims:
            _claims.remove(self)

    def _switch(self) -> bool:
        """False if a function is in the way. Its stream, and others, go on meanwhile."""
        with _lock:
            _asked[DEFAULT_DTYPE] = torch.get_default_dtype()  # results' dtypes are promised
            wanted = self.settings.values
            changes = [name for name in _asked if name in wanted and wanted[name] != _asked[name]]
            if changes:
                _met.clear()
            while rivals := [(c, n) for c in _claims[:] for n in changes if n in c.settings.values]:
                for rival, name in rivals:
                    if rival.patience is not None:
                        if rival._time_in_the_way() >= rival.patience:
                            raise _conflict(name, wanted[name])
                        return False
                time.sleep(_POLL)
            for name in changes:
                PROCESS_WIDE[name].write(wanted[name])
                _asked[name] = wanted[name]
            _met.add(self.settings)
            _claims.append(self)
            return True

    def _time_in_the_way(self) -> float:
        self._in_the_way_since = self._in_the_way_since or time.monotonic()
        return time.monotonic() - self._in_the_way_since


def under(settings: Settings, kernel: Callable[..., T]) -> Callable[..., T]:
    """`kernel`, to be run under `settings`. For most ops that is the kernel itself."""
    if settings.values.get(FLUSH_DENORMAL):
        kernel = _flushing_denormals()(kernel)
    if settings.values.keys() <= {FLUSH_DENORMAL}:
        return kernel
    claim = SettingsHold(settings)

    def run(*args: object, **kwargs: object) -> T:
        claim.take()
        try:
            result = kernel(*args, **kwargs)
        finally:
            _claims.remove(claim)
        if claim.dtype and torch.get_default_dtype() != claim.dtype:  # a function set it meanwhile
            raise _conflict(DEFAULT_DTYPE, claim.dtype)
        return result

    if not claim.dtype:
        vars(run)["unheld"] = kernel  # for a caller that holds the settings itself
    return run


@contextlib.contextmanager
def for_function(settings: Settings, patience: float) -> Iterator[None]:
    claim = SettingsHold(settings, patience)
    claim.take()
    try:
        flushes = settings.values.get(FLUSH_DENORMAL)
        with _flushing_denormals() if flushes else contextlib.nullcontext():
            yield
    finally:
        if _asked != _defaults:
            _put_back(settings)
        _claims.remove(claim)


def _put_back(settings: Settings) -> None:
    """The controller's own values. They are still claimed, so no other stream has switched them."""
    for name, setting in PROCESS_WIDE.items():
        value = settings.values.get(name, _defaults[name])
        if value != _defaults[name] and value != setting.read():
            setting.write(value)


@contextlib.contextmanager
def _flushing_denormals() -> Iterator[None]:
    before = flushes_denormals()
    _set_flush_denormal(True)
    try:
        yield
    finally:
        _set_flush_denormal(before)


_runtime = ctypes.CDLL(NATIVE_FILE)  # with the libraries that it links to


def _set_flush_denormal(on: bool) -> None:
    """Torch sets it for one thread, and its helper threads would keep what they started with."""
    torch.set_flush_denormal(on)
    if (threads := torch.get_num_threads()) > 1 and hasattr(_runtime, "GOMP_parallel"):
        environment = ctypes.create_string_buffer(128)  # room for any `fenv_t`
        _runtime.fegetenv(environment)
        _runtime.GOMP_parallel(_runtime.fesetenv, environment, threads, 0)


def _conflict(name: str, wanted: object) -> UsageError:
    return UsageError(
        f"this needs torch's {name} to be {wanted}, but a function on another stream of the worker "
        f"is still running with {PROCESS_WIDE[name].read()}, and a process has only one such "
        "setting. Await that stream's work first, or run both on one stream"
    )
