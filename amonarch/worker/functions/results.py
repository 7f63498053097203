"""A function's results: held to what was promised, or kept until the controller knows them."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from amonarch.errors import UsageError
from amonarch.protocol.commands import (
    Output,
    Promise,
    Unbundle,
)
from amonarch.protocol.metadata import Meta
from amonarch.shipping.comparing import match
from amonarch.shipping.objects import lift, outline
from amonarch.shipping.opaque import OpaqueRef
from amonarch.torch_compat.tensors import storage_key, tensors_sharing_storage
from amonarch.worker.context import Context
from amonarch.worker.ops import copy_as, relayout
from amonarch.worker.poison import Missing


class Bundle:
    """A function's result, before the controller knows it. Fetching it gives `answer`."""

    def __init__(self, answer: Any, items: Sequence[object] = ()) -> None:
        self.answer = answer
        self.items = items


def unbundle(context: Context, command: Unbundle, bundle: Bundle) -> Sequence[object]:
    if isinstance(bundle, Missing) and (failure := context.poison.failure_of(bundle)):
        return [context.poison.filler(meta, failure) for meta in command.metas]
    order = command.orders.get(context.rank, range(len(command.metas)))
    results: list[object] = []
    taken: set[int] = set()
    for position, meta in zip(order, command.metas, strict=True):
        item = bundle.items[position]
        try:
            if meta is not None and isinstance(item, torch.Tensor):
                item = copy_as(item, meta) if position in taken else relayout(item, meta)
        except Exception as error:
            item = context.poison.filler(meta, context.fail(error))
        results.append(item)
        taken.add(position)
    context.poison.doubts.cast(context.poison.doubts.about([bundle]), results)
    return results


def by_value(context: Context, result: object) -> Bundle:
    skeleton, tensors = lift(result, (torch.Tensor,))
    values: list[object] = []
    for tensor in tensors:
        try:
            values.append(context.device.download(tensor))
        except UsageError:  # sparse and the like, which torch can pickle
            values.append(pickle.dumps(tensor.detach().cpu()))
    return Bundle((skeleton, values))


def unshared(tensor: torch.Tensor, meta: Meta) -> torch.Tensor:
    """The tensor, or a copy if anything else could write to its memory."""
    storage = tensor.untyped_storage()
    alone = tensors_sharing_storage(tensor) == 1 and storage.resizable()
    exact = storage.nbytes() == meta.nbytes and Meta.of(tensor)[4:] == meta[4:]
    return relayout(tensor, meta) if alone and exact else copy_as(tensor, meta)


def keep_promise(
    name: str, promise: Promise, skeleton: bytes, found: list[object], slots: Sequence[object]
) -> list[object]:
    order = match(promise.skeleton, skeleton, len(promise.slots))
    if order is None:
        raise _broken(name, repr(outline(skeleton)), repr(outline(promise.skeleton)))
    storages = {at: storage_key(s) for at, s in enumerate(slots) if isinstance(s, torch.Tensor)}
    uses = Counter(order)
    results = []
    for output, position in zip(promise.slots, order, strict=True):
        item = found[position]
        if output is None or not isinstance(item, torch.Tensor):
            if (output is None) != isinstance(item, OpaqueRef):
                raise _broken(
                    name, type(item).__name__, str(output.meta if output else "OpaqueRef")
                )
            results.append(item)
            continue
        meta, real = output.meta, Meta.of(item)
        if (real.shape, real.dtype, real.device) != (meta.shape, meta.dtype, meta.device):
            raise _broken(name, f"a tensor of {real}", str(meta))
        if output.storage is not None and storage_key(item) not in storages.values():
            storages.setdefault(output.storage, storage_key(item))  # a new one that results share
        if output.storage is not None and storages.get(output.storage) == storage_key(item):
            results.append(_alias(name, item, output))
        else:
            results.append(copy_as(item, meta) if uses[position] > 1 else unshared(item, meta))
    return results


def _alias(name: str, tensor: torch.Tensor, output: Output) -> torch.Tensor:
    meta = output.meta
    if not meta.same_layout(tensor.stride()) or Meta.of(tensor)[4:] != meta[4:]:
        raise _broken(name, f"a view with strides {tensor.stride()}", f"strides {meta.stride}")
    return tensor.as_strided(meta.shape, meta.stride)


def _broken(name: str, real: str, promised: str) -> UsageError:
    return UsageError(
        f"{name} returned {real}, but {promised} was promised. Correct its propagator, or use "
        "propagate=None if the result depends on the data"
    )
