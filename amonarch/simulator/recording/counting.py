"""An op's FLOPs and bytes, from its arguments' metadata."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from amonarch.dispatch.traits import Traits, traits_of
from amonarch.protocol.metadata import Meta
from amonarch.shipping import trees
from amonarch.shipping.op_names import find_op
from amonarch.simulator.model.record import OpArguments
from amonarch.simulator.model.work import Free, OpWork
from amonarch.torch_compat.task_modes import undisturbed

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# These read no more of their first argument than they return.
_GATHERERS = {"embedding", "index", "_unsafe_index", "index_select", "gather", "take"}
# These touch no more of their first argument than their other arguments hold.
_SCATTERERS = {
    *("index_put_", "_index_put_impl_", "index_add_", "index_copy_", "index_fill_"),
    *("scatter_", "scatter_add_", "scatter_reduce_", "put_"),
}
# Torch has no formula for the first of each pair, whose leading arguments are the second's.
_SAME_FLOPS = {
    "_scaled_dot_product_flash_attention_for_cpu": "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu_backward": (
        "_scaled_dot_product_flash_attention_backward"
    ),
    "addmm_": "addmm",
    "baddbmm_": "baddbmm",
    "_int_mm": "mm",
}


def count(
    name: str, given: OpArguments, results: Sequence[Meta | None], device: str
) -> OpWork | Free:
    """`results` follows the flattened returns."""
    traits = traits_of(find_op(name))
    is_view = bool(traits.aliases) and all(traits.aliases) and not traits.writes
    if is_view or traits.changes_metadata or traits.name in _ALLOCATORS:
        return Free(name)
    bound = dict(zip(traits.names, given[0], strict=False)) | given[1]
    inputs = metas_in(list(bound.values()))
    made = [] if any(traits.aliases) else metas_in(results)
    traffic = _traffic(traits, bound, made)
    # A matrix product's operands say more than its result, which may be wider.
    inexact = [meta for meta in (*inputs, *made) if meta.dtype.is_floating_point and meta.shape]
    computed = next(iter(inexact or inputs or made), None)
    return OpWork(
        name=name,
        flops=_flops(traits, given, results),
        nbytes=sum(nbytes for on, nbytes in traffic if on == device),
        host_bytes=sum(nbytes for on, nbytes in traffic if on != device),
        dtype=computed.dtype if computed else torch.float32,
        shapes=tuple(meta.shape for meta in inputs),
        causal=bound.get("is_causal") is True,
    )


def _traffic(traits: Traits, bound: dict[str, object], made: list[Meta]) -> list[tuple[str, int]]:
    """The device and the size of each read and write."""
    traffic = [(meta.device, _touched(meta)) for meta in made]
    written = traits.written(bound)
    for name, value in bound.items():
        passes = (name not in traits.overwrites) + (name in written)
        for meta in metas_in(value):
            nbytes = _touched(meta)
            if name == traits.names[0]:
                nbytes = min(nbytes, _limit_of_first(traits, bound, made))
            traffic.append((meta.device, passes * nbytes))
    return traffic


def _limit_of_first(traits: Traits, bound: dict[str, object], made: list[Meta]) -> int:
    if traits.takes_only_shape:
        return 0
    if traits.name in _GATHERERS and made:
        return made[0].nbytes
    if traits.name in _SCATTERERS:
        return max((meta.nbytes for meta in metas_in(list(bound.values())[1:])), default=0)
    return 1 << 62


def storage_bytes(meta: Meta, offset: int = 0) -> int:
    return (offset + meta.extent) * meta.dtype.itemsize if meta.extent else 0


def _touched(meta: Meta) -> int:
    """An expanded tensor has fewer elements in memory than it shows."""
    return min(meta.numel, meta.extent) * meta.dtype.itemsize


def metas_in(value: object) -> list[Meta]:
    if isinstance(value, Meta):
        return [value]
    if isinstance(value, list | tuple):
        return [meta for item in value for meta in metas_in(item)]
    return []


def _ungrouped(args: Sequence[Any], query: int) -> list[object]:
    """Attention's arguments with a key and a value for each head, as torch 2.11's formulas need."""
    heads, ungrouped = args[query].shape[1], [*args]
    for at in (query + 1, query + 2):
        ungrouped[at] = args[at].new_empty(len(args[at]), heads, *args[at].shape[2:])
    return ungrouped


def _flops(traits: Traits, given: OpArguments, results: Sequence[Meta | None]) -> int:
    from torch.utils.flop_counter import flop_registry  # slow to import, and few programs simulate

    if traits.name == "_grouped_mm":  # however the groups fall, each row or column is in one
        left, right = metas_in(given[0])[:2]
        rows = left.numel if len(right.shape) == 3 else math.prod(left.shape[-2:])
        return 2 * rows * right.shape[-1]
    twin = _SAME_FLOPS.get(traits.name)
    formula = flop_registry.get(getattr(torch.ops.aten, twin) if twin else traits.op.overloadpacket)
    if formula is None:
        return 0
    with undisturbed():
        returned = results[0] if len(results) == 1 else results
        args, named, out = trees.replace((*given, returned), Meta, lambda meta: meta.empty("meta"))
        if traits.name.startswith("_scaled_dot_product"):
            args = _ungrouped(args, traits.names.index("query"))
        try:
            return int(formula(*args, **named, out_val=out))
        except Exception as error:
            warnings.warn(
                f"the FLOP formula of {traits.label} failed ({error!r}), so the simulator charges "
                "only its bytes; give it a cost with Hardware(op_costs=...)",
                stacklevel=1,
            )
            return 0
