"""Local tensors to handles."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from amonarch.errors import UsageError, WrongMesh
from amonarch.protocol.commands import Upload
from amonarch.protocol.data import Data
from amonarch.protocol.metadata import Meta, check_plain
from amonarch.protocol.torch_private import module_tables, pytree, storage_key
from amonarch.tensors import scope
from amonarch.tensors.capture import Step, open_capture
from amonarch.tensors.issue import submit
from amonarch.tensors.optimizers import leave_behind
from amonarch.tensors.place import Handle, Place, local, place_of, wrap

if TYPE_CHECKING:
    from amonarch.tensors.mesh import DeviceMesh

T = TypeVar("T")


def upload(
    place: Place, tensor: torch.Tensor, device: str, split: Mapping[str, int] | None = None
) -> Handle:
    """A handle to a snapshot of `tensor`, or of each coordinate's chunk of it."""
    with local():
        chunks = [(at, Data.snapshot(chunk)) for at, chunk in _chunks(place, tensor, split or {})]
        first = chunks[0][1]
        meta = first.meta._replace(device=device)
        known = not meta.shape and device == "cpu" and open_capture() is None
        constant = first.tensor.clone() if known else None
    ref = place.new_ref(meta)
    lanes = [place.lane_on(place.layout.slice(at) if at else place.layout) for at, _ in chunks]
    steps = [
        Step(lane, Upload((ref.id,), data, meta), results=[ref], nbytes=meta.nbytes)
        for lane, (_, data) in zip(lanes, chunks, strict=True)
    ]
    submit(place.controller, steps)
    if constant is not None:
        ref.shared_storage().update(constant=constant)
    return wrap(ref)  # type: ignore[no-any-return]


def _chunks(
    place: Place, tensor: torch.Tensor, split: Mapping[str, int]
) -> Iterator[tuple[dict[str, int], torch.Tensor]]:
    sizes = [place.layout.size([name]) for name in split]
    for coords in itertools.product(*map(range, sizes)):
        chunk = tensor.detach()
        for dim, size, coord in zip(split.values(), sizes, coords, strict=True):
            length = chunk.size(dim) // size
            chunk = chunk.narrow(dim, coord * length, length)
        yield dict(zip(split, coords, strict=True)), chunk


def distribute(obj: T, mesh: DeviceMesh, split: Mapping[str, int] | None = None) -> T:
    """Uploads a tensor, a pytree or, in place, an `nn.Module`, and returns it.

    Every rank gets a copy. With `split={"dp": 0}`, each `dp` coordinate gets its chunk of tensor
    dimension 0 instead.
    """
    if not hasattr(mesh, "_place"):
        raise TypeError(f"distribute() needs a mesh as its second argument, not {mesh!r}")
    if isinstance(split, str | int):
        raise TypeError(
            f"split maps mesh dimensions to tensor dimensions, as in {{'dp': 0}}, not {split!r}"
        )
    mover = _Mover(mesh._place(scope.current().stream), dict(split or {}))
    leaves, spec = pytree.tree_flatten(obj)
    modules = {m: None for leaf in leaves if isinstance(leaf, nn.Module) for m in leaf.modules()}
    attributes = [
        (module, name, value)
        for module in modules
        for table in module_tables(module)
        for name, value in table.items()
        if isinstance(value, torch.Tensor)
    ]
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if spec.is_leaf() and not (tensors or modules):
        raise TypeError(
            f"distribute() takes a tensor, an nn.Module or a pytree of them, not a "
            f"{type(obj).__name__}; convert it with torch.as_tensor(), or to a dict"
        )
    for tensor in (*tensors, *(value for _, _, value in attributes)):
        mover.check(tensor)
    for module, name, value in attributes:
        setattr(module, name, mover.move(value, with_grad=True))
        if isinstance(value, nn.Parameter) and not isinstance(value, Handle):
            leave_behind(value)
    moved = [mover.move(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    return pytree.tree_unflatten(moved, spec)  # type: ignore[no-any-return]


class _Mover:
    """Uploads each tensor once, so that tied ones stay tied."""

    def __init__(self, place: Place, split: dict[str, int]) -> None:
        self._place = place
        self._split = split
        self._sizes = {name: place.layout.size([name]) for name in split}
        self._moved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._uploaded: dict[Any, Handle] = {}

    def check(self, tensor: torch.Tensor) -> None:
        if isinstance(tensor, Handle):
            if place_of(tensor).mesh is not self._place.mesh:
                raise WrongMesh(
                    f"distribute() takes local tensors, and one is on {place_of(tensor).mesh} "
                    "already; move it with to_mesh()"
                )
            if self._split:
                raise WrongMesh(
                    "distribute() splits local tensors, and one is on this mesh already. While a "
                    "mesh is active or the default, make it inside `with no_mesh.activate():`"
                )
            return
        check_plain(tensor)
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise UsageError("a meta or lazy tensor has no values to upload; initialise it first")
        shape = list(tensor.shape)
        for name, dim in self._split.items():
            if not -len(shape) <= dim < len(shape):
                raise IndexError(
                    f"a tensor of shape {tuple(tensor.shape)} has no dimension {dim} to split over "
                    f"{name}; distribute it in a call of its own, with no split"
                )
            if tensor.size(dim) and shape[dim] % self._sizes[name]:
                raise ValueError(
                    f"dimension {dim} of a tensor of shape {tuple(tensor.shape)} does not split "
                    f"evenly over {name}={self._sizes[name]}; pad or trim it"
                )
            shape[dim] //= self._sizes[name]

    def move(self, tensor: torch.Tensor, with_grad: bool = False) -> torch.Tensor:
        if isinstance(tensor, Handle):
            return tensor
        if id(tensor) not in self._moved:
            view = (storage_key(tensor), tensor.storage_offset(), Meta.of(tensor))
            if view not in self._uploaded:
                device = self._place.mesh.device.type
                self._uploaded[view] = upload(self._place, tensor, device, self._split)
            handle: torch.Tensor = wrap(self._uploaded[view]._ref)
            if isinstance(tensor, nn.Parameter):
                handle = nn.Parameter(handle, tensor.requires_grad)
                vars(handle).update(vars(tensor))
                if with_grad and tensor.grad is not None:
                    handle.grad = self.move(tensor.grad)
            elif tensor.requires_grad:
                handle.requires_grad_()
            self._moved[id(tensor)] = (tensor, handle)
        return self._moved[id(tensor)][1]
