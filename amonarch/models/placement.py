"""Which mesh dimensions split each parameter of a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from amonarch.errors import UsageError
from amonarch.handles.mesh import Mesh, layout_of
from amonarch.handles.spread import Copies, Split, Spread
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
    if options.tp or options.plan or options.dtype:
        raise UsageError("parallelize() does not take `tp`, `plan` or `dtype` yet")
    fsdp = layout_of(mesh).dims(options.fsdp) if options.fsdp else ()
    spread = tuple(Split(0) if name in fsdp else Copies.EQUAL for name in mesh.names)
    return {id(parameter): spread for parameter in model.parameters() if parameter.dim()}
