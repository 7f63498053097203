"""Watches a mocked function run on shape-only tensors, so that the simulator can charge for it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from amonarch.handles.fakes import meta_of_fake
from amonarch.handles.mesh import World
from amonarch.protocol.commands import Rehearsal, flatten_returns
from amonarch.protocol.metadata import Meta
from amonarch.shipping import trees
from amonarch.torch_compat.dispatcher import Args, DispatchMode, Kwargs, NoFunctionHooks
from amonarch.torch_compat.operators import OpOverload, is_composite, run_composite
from amonarch.torch_compat.tensors import storage_key

T = TypeVar("T")

# Fake tensors ask for their device with one, and optimizers mark their steps with the other.
_NO_WORK = ("prim", "profiler")


class Audience(DispatchMode):
    def __init__(self, world: World) -> None:
        super().__init__()
        self._device = world.device.type
        self._decompose = world.stand_ins.decompose if world.stand_ins else run_composite
        self._ops: list[Any] = []
        self._live: dict[int, int] = {}
        self._peak = 0

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = dict(kwargs or {})
        if is_composite(op):  # these arrive whole under inference mode
            with self:
                return self._decompose(op, args, kwargs)
        returned = op(*args, **kwargs)
        if op.namespace not in _NO_WORK:
            with NoFunctionHooks():
                self._note(str(op), (args, kwargs), flatten_returns(returned))
        return returned

    def _note(self, name: str, arguments: tuple[Args, Kwargs], results: list[Any]) -> None:
        metas = [self._meta(r) if isinstance(r, torch.Tensor) else None for r in results]
        tensors, skeleton = trees.extract(arguments, torch.Tensor)
        self._ops.append((name, *skeleton.fill([*map(self._meta, tensors)]), metas))
        given = set(map(storage_key, tensors))
        for result, meta in zip(results, metas, strict=True):
            if meta and meta.device == self._device and (key := storage_key(result)) not in given:
                self._live[key] = result.untyped_storage().nbytes()
                weakref.finalize(result.untyped_storage(), self._live.pop, key, None)
        self._peak = max(self._peak, sum(self._live.values()))

    def _meta(self, tensor: torch.Tensor) -> Meta:
        meta = meta_of_fake(tensor)
        return meta._replace(device=self._device) if meta.device == "meta" else meta

    def run(self, function: Callable[..., T], /, *args: object, **kwargs: object) -> T:
        with self:
            result = function(*args, **kwargs)
        self.rehearsal = Rehearsal(tuple(self._ops), self._peak - sum(self._live.values()))
        return result
