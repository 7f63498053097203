"""Which mesh dimensions split each parameter of a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from amonarch.errors import UsageError
from amonarch.handles.mesh import Mesh, layout_of
from amonarch.handles.spread import Copies, Split, Spread
from amonarch.models.plans import split_dims
from amonarch.protocol.geometry import Dims


class Parallelism(NamedTuple):
    """The options of `parallelize`."""

    fsdp: Dims | None = None
    tp: Dims | None = None
    plan: Mapping[str, str] | None = None
    dtype: torch.dtype | None = None
    keep_gathered: bool = False


def choose_spreads(model: nn.Module, mesh: Mesh, options: Parallelism) -> dict[int, Spread]:
    """By the id of a parameter. Every rank has a copy of the tensors that are left out.

    It checks the options and changes nothing. The parameters may have no values yet.
    """
    layout = layout_of(mesh)
    fsdp, tp = (
        [*map(layout.axis, layout.dims(dims))] if dims else []
        for dims in (options.fsdp, options.tp)
    )
    if shared := [mesh.names[axis] for axis in tp if axis in fsdp]:
        raise UsageError(
            f"`fsdp` and `tp` both name the mesh dimension {shared[0]!r}. Give each its own, as in "
            "local_mesh(dp=2, tp=2) with fsdp='dp' and tp='tp'"
        )
    if options.plan is not None and not tp:
        raise UsageError("`plan` needs the mesh dimension to split along, as in tp='tp'")
    planned = split_dims(model, options.plan) if tp else {}

    def spread(parameter: nn.Parameter) -> Spread:
        dim = planned.get(id(parameter))
        splits = {} if dim is None else dict.fromkeys(tp, Split(dim))
        # An earlier mesh dimension splits first, and cannot be gathered under a later one's split.
        if dim != 0 or max(tp) < min(fsdp, default=0):
            splits |= dict.fromkeys(fsdp, Split(0))
        elif parameter.dim() > 1:
            splits |= dict.fromkeys(fsdp, Split(1))
        return tuple(splits.get(axis, Copies.EQUAL) for axis in range(len(mesh.names)))

    shaped = (p for p in model.parameters() if not nn.parameter.is_lazy(p) and p.dim())
    return {id(parameter): spread(parameter) for parameter in shaped}
