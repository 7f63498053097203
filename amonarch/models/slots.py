"""Where a model keeps its tensors, and what takes their places."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn

from amonarch.handles.handle import Handle
from amonarch.handles.place import Place
from amonarch.handles.spread import Split, Spread
from amonarch.movement.upload import upload
from amonarch.torch_compat.modules import module_tables
from amonarch.torch_compat.task_modes import local


class TensorSlot(NamedTuple):
    """A parameter, a buffer or a plain attribute of a module. `path` is its dotted name."""

    path: str
    table: dict[str, object]
    name: str
    tensor: torch.Tensor


def slots_of(model: nn.Module) -> list[TensorSlot]:
    """A tied tensor has several."""
    return [
        TensorSlot(f"{prefix}.{name}" if prefix else name, table, name, value)
        for prefix, module in model.named_modules()
        for table in module_tables(module)
        for name, value in table.items()
        if isinstance(value, torch.Tensor)
    ]


def is_blank(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, Handle) and tensor.is_meta


def blank_like(tensor: torch.Tensor) -> torch.Tensor:
    shape, dtype = tensor.shape, tensor.dtype
    with local():
        blank = torch.empty(shape, dtype=dtype, device="meta")
    return dressed_like(tensor, blank)


def dressed_like(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """`value`, as a parameter if `tensor` is one."""
    return nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value


def upload_parts(place: Place, tensor: torch.Tensor, spread: Spread) -> Handle:
    splits = {n: r for n, r in zip(place.layout.names, spread, strict=True) if isinstance(r, Split)}
    return upload(place, tensor, place.mesh.device.type, splits)


def tensors_in_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """The state dict's own tensors, not detached."""
    state = model.state_dict(keep_vars=True)
    return {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
