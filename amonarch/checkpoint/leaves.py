"""What `save` and `load` both ask of the tensors in a user's tree."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import torch

from amonarch.checkpoint.manifest import MAX_DIMS
from amonarch.controller.backend import Backend
from amonarch.errors import UsageError, WrongMesh
from amonarch.handles.handle import Handle, ref_of, whole_meta_of
from amonarch.handles.mesh import Mesh, controller_of
from amonarch.protocol.metadata import Meta, check_plain
from amonarch.torch_compat.task_modes import local
from amonarch.torch_compat.tensors import storage_key


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors, even after `state_dict()` has detached each of them."""
    if isinstance(tensor, Handle):
        return ref_of(tensor)
    with local():
        return storage_key(tensor), tensor.storage_offset(), Meta.of(tensor)


def any_meta(tensor: torch.Tensor) -> Meta:
    return whole_meta_of(tensor) if isinstance(tensor, Handle) else Meta.of(tensor)


def check_storable(tensor: torch.Tensor, label: str) -> None:
    try:
        if not isinstance(tensor, Handle):
            check_plain(tensor)
    except UsageError:
        raise UsageError(
            f"{label} is a sparse, nested, quantized or wrapped tensor, which a checkpoint cannot "
            "hold; convert it to a plain one"
        ) from None
    if torch.nn.parameter.is_lazy(tensor) or any_meta(tensor).device == "meta":
        raise UsageError(f"{label} is a meta or lazy tensor, with no values; initialise it first")
    if len(any_meta(tensor).shape) > MAX_DIMS:
        raise UsageError(f"{label} has more than {MAX_DIMS} dimensions; reshape it")


def one_controller(meshes: Iterable[Mesh], what: str) -> Backend | None:
    controllers = set(map(controller_of, meshes))
    if len(controllers) > 1:
        raise WrongMesh(
            f"{what} was given tensors of meshes that were started separately, whose workers "
            "cannot wait for each other; give each a directory of its own"
        )
    for controller in controllers:
        controller.check_open()
    return next(iter(controllers), None)
