"""Notices a function's writes to its arguments.

Writes through `.data`, numpy or a collective bump no version. So a small argument is compared, and
a large one, which would take too long, is followed on its ways out of autograd's sight.
"""

from __future__ import annotations

import threading
import zlib

import torch

from amonarch.protocol.data import memory_of
from amonarch.protocol.metadata import Meta
from amonarch.torch_compat.data_attribute import DataAttribute
from amonarch.torch_compat.dispatcher import Function, NoFunctionHooks
from amonarch.torch_compat.patches import Patch
from amonarch.torch_compat.tensors import storage_key, version_of
from amonarch.worker.hosted.forwarding import written_by_collective

_COMPARED_BYTES = 1 << 20

#: The checks of large, read-only arguments of the functions that are running, by their storages.
_followed: dict[int, frozenset[WriteCheck]] = {}
_lock = threading.Lock()


class WriteCheck:
    """For one argument of one call, which runs between `open` and `close`."""

    def __init__(self, tensor: torch.Tensor, read_only: bool) -> None:
        self.storage = storage_key(tensor)
        self._tensor = tensor
        self._view = tensor.detach()
        self._versions = {id(tensor): (tensor, version_of(tensor))}
        self._checksum: int | None = None
        small = read_only and tensor.is_cpu and tensor.nbytes <= _COMPARED_BYTES
        self._bytes = _bytes_of(tensor) if small else None
        self._is_followed = read_only and not small

    def open(self) -> None:
        if self._is_followed:
            _follow_ways_out()
            with _lock:
                _followed[self.storage] = _followed.get(self.storage, frozenset()) | {self}

    def close(self) -> None:
        if self._is_followed:
            with _lock:
                if others := _followed.get(self.storage, frozenset()) - {self}:
                    _followed[self.storage] = others
                else:
                    _followed.pop(self.storage, None)

    def note_alias(self, alias: torch.Tensor) -> None:
        """It has a version counter of its own."""
        if not alias.is_inference():
            self._versions.setdefault(id(alias), (alias, version_of(alias)))

    def note_export(self) -> None:
        if self._checksum is None and self._view.is_cpu:
            self._checksum = _checksum_of(self._view)

    def was_written(self) -> bool:
        if self._bytes is not None:
            return self._bytes != _bytes_of(self._view)
        if self._checksum is not None and self._checksum != _checksum_of(self._view):
            return True
        bumped = any(version_of(alias) != then for alias, then in self._versions.values())
        return bumped or written_by_collective(self.storage)

    def was_rebound(self) -> bool:
        tensor = self._tensor
        return storage_key(tensor) != self.storage or Meta.of(tensor) != Meta.of(self._view)


def _bytes_of(tensor: torch.Tensor) -> bytes:
    plain = tensor.resolve_conj().resolve_neg().contiguous()
    return bytes(memory_of(plain, plain.nbytes))


def _checksum_of(tensor: torch.Tensor) -> int:
    """Of the memory that it spans, which takes no copy."""
    return zlib.crc32(memory_of(tensor, Meta.of(tensor).extent * tensor.itemsize))


@Patch.ARGUMENT_WRITES.once
def _follow_ways_out() -> None:
    Patch.ARGUMENT_WRITES.set(torch.Tensor, "data", DataAttribute(_got_data, _set_data))
    for name in ("numpy", "__dlpack__"):
        Patch.ARGUMENT_WRITES.wrap(torch.Tensor, name, _export)


def _checks_of(tensor: object) -> tuple[WriteCheck, ...]:
    if not _followed or not isinstance(tensor, torch.Tensor):
        return ()
    try:
        with NoFunctionHooks():
            return tuple(_followed.get(storage_key(tensor), ()))
    except RuntimeError:  # it has no storage, as a sparse tensor has not
        return ()


def _got_data(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """A `detach()` differs only in that it shares the version counter."""
    return tensor.detach() if _checks_of(tensor) else data


def _set_data(setter: Function, tensor: torch.Tensor, value: torch.Tensor) -> None:
    setter(tensor, value)
    for check in _checks_of(tensor):
        check.note_alias(tensor)


def _export(export: Function, tensor: torch.Tensor, *args: object, **kwargs: object) -> object:
    for check in () if torch.compiler.is_compiling() else _checks_of(tensor):
        check.note_export()
    return export(tensor, *args, **kwargs)
