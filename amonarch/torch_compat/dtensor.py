"""Asks torch's DTensor how it would split an op, with no process group.

Importing DTensor takes about a second, so it waits for the first question.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from amonarch.torch_compat.dispatcher import Args, Kwargs
from amonarch.torch_compat.operators import OpOverload


@dataclass(frozen=True, slots=True)
class TensorArgument:
    """A tensor argument. `dim` is the dimension that is split, if any."""

    shape: Sequence[int]
    stride: Sequence[int]
    dtype: torch.dtype
    dim: int | None


def split_with(
    op: OpOverload, args: Args, kwargs: Kwargs, ranks: int
) -> tuple[list[int | None], list[int | None]] | None:
    """The split dimension of each `TensorArgument` and of each result, as DTensor wants them.

    `None` if it has no rule, or if its plan takes more than running the same call on the parts.
    """
    if not torch.distributed.is_available():
        return None
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
    from torch.distributed.tensor._op_schema import OpSchema

    mesh = DeviceMesh("cpu", torch.arange(ranks), _init_backend=False, _rank=0)

    def spec(value: object) -> object:
        if not isinstance(value, TensorArgument):
            return value
        meta = TensorMeta(torch.Size(value.shape), tuple(value.stride), value.dtype)
        return DTensorSpec(mesh, (Replicate() if value.dim is None else Shard(value.dim),), meta)

    asked = OpSchema(op, tuple(map(spec, args)), dict(kwargs))
    try:
        answer = DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding_non_cached(asked)
    except Exception:  # each version has its own ways to say that it has no rule
        return None
    if answer.use_val_from_redistribute_schema:
        return None
    wanted = answer.redistribute_schema if answer.needs_redistribute else asked
    made = answer.output_spec if isinstance(answer.output_spec, Sequence) else [answer.output_spec]
    inputs = [each.placements[0] for each in (wanted or asked).args_spec]
    outputs = [each.placements[0] if each else Replicate() for each in made]
    if any(type(placement) not in (Shard, Replicate) for placement in (*inputs, *outputs)):
        return None
    return [getattr(p, "dim", None) for p in inputs], [getattr(p, "dim", None) for p in outputs]
