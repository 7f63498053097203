"""Made-up addresses, by which libraries tell tensors that share memory from those that do not."""

from __future__ import annotations

import itertools
import weakref

import torch

from amonarch.handles.handle import Handle, ref_of, shown_offset_of, whole_meta_of
from amonarch.handles.refs import Storage
from amonarch.torch_compat.task_modes import local
from amonarch.torch_compat.tensors import TensorBase, make_wrapper

# No process has memory up here, and no tensor is as large as the step.
_addresses = itertools.count(1 << 60, 1 << 40)
_storages: weakref.WeakKeyDictionary[Storage, torch.UntypedStorage] = weakref.WeakKeyDictionary()


def storage_of(handle: Handle) -> torch.UntypedStorage:
    """One object for all aliases. It has a size and an address; torch refuses to touch its data."""
    storage, meta = ref_of(handle).shared_storage(), whole_meta_of(handle)
    while storage.loan is not None and storage.loan.owned is not None:
        storage = storage.loan.owned.shared_storage()
    whole = (storage.first and storage.first.whole) or meta
    nbytes = max(
        whole.extent * whole.dtype.itemsize,
        (shown_offset_of(handle) + meta.extent) * meta.dtype.itemsize,
    )
    known = _storages.get(storage)
    if known is None or known.nbytes() < nbytes:  # it may have been resized
        layout_and_device = ref_of(handle).signature.arguments[6:]
        with local():
            memory = make_wrapper(
                type(handle), (nbytes,), (1,), 0, None, torch.uint8, *layout_and_device
            )
            known = _storages[storage] = TensorBase.untyped_storage(memory)
        address = next(_addresses) if nbytes else 0
        vars(known)["data_ptr"] = lambda: address
    return known


def address_of(handle: Handle) -> int:
    meta, offset = whole_meta_of(handle), shown_offset_of(handle)
    return storage_of(handle).data_ptr() + offset * meta.dtype.itemsize if meta.numel else 0
