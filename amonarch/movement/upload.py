"""Local tensors to handles."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from amonarch.errors import UsageError, WrongMesh
from amonarch.handles import scope
from amonarch.handles.capture import Step, open_capture
from amonarch.handles.handle import Handle, place_of, ref_of, wrap
from amonarch.handles.issue import submit
from amonarch.handles.mesh import Mesh, place_on
from amonarch.handles.place import Place
from amonarch.movement.optimizers import watch_for_left_behind
from amonarch.movement.twins import Twin, carry_hooks, note_twin, twins_of
from amonarch.protocol.commands import Upload
from amonarch.protocol.data import Data
from amonarch.protocol.metadata import Meta, check_plain
from amonarch.shipping import trees
from amonarch.torch_compat.private import module_tables, storage_key
from amonarch.torch_compat.task_modes import local

T = TypeVar("T")

# Modules are moved in place. The rest stay with the controller, along with the tensors in them.
_NOT_COPIED = (nn.Module, Optimizer, DataLoader, Dataset)
_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))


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


def distribute(obj: T, mesh: Mesh, split: Mapping[str, int] | None = None) -> T:
    """Uploads the tensors in `obj`, and returns a copy that has handles in their places.

    Modules are changed in place. Every rank gets a copy. With `split={"dp": 0}`, each `dp`
    coordinate gets its chunk of tensor dimension 0 instead.
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(f"distribute() needs a mesh as its second argument, not {mesh!r}")
    if isinstance(split, str | int):
        raise TypeError(
            f"split maps mesh dimensions to tensor dimensions, as in {{'dp': 0}}, not {split!r}"
        )
    mover = _Mover(place_on(mesh, scope.current().stream), dict(split or {}))
    if isinstance(obj, torch.Tensor):  # as a batch often is, at every step
        return mover.move([obj], [])[0]  # type: ignore[no-any-return]
    modules = trees.find(obj, nn.Module, closed=_NOT_COPIED)
    entries = list(_entries_of(modules))
    held = [table[name] for table, name in entries]
    tensors, skeleton = trees.extract((obj, held), torch.Tensor, closed=_NOT_COPIED)
    if not (tensors or modules or isinstance(obj, Mapping | list | tuple | deque)):
        raise TypeError(
            f"distribute() takes tensors and modules, alone or in containers, and a "
            f"{type(obj).__name__} has none that it can upload; convert it with torch.as_tensor(), "
            "or to a list or a dict"
        )
    trees.refuse_iterators(obj, skeleton)
    handles = mover.move(tensors, trees.find(held, torch.Tensor, closed=_NOT_COPIED))
    moved: T
    moved, held = skeleton.fill(handles)
    for (table, name), value in zip(entries, held, strict=True):
        table[name] = value
    return moved


def _entries_of(modules: list[nn.Module]) -> Iterator[tuple[dict[str, Any], str]]:
    """Where these modules, and the modules in them, keep tensors or containers of tensors."""
    unvisited, visited = deque(modules), set()
    contents: dict[int, list[torch.Tensor | nn.Module]] = {}
    while unvisited:
        module = unvisited.popleft()
        if id(module) in visited:
            continue
        visited.add(id(module))
        unvisited += module.children()
        for table in module_tables(module):
            for name, value in table.items():
                if isinstance(value, torch.Tensor):
                    yield table, name
                elif name not in _TORCHS_ATTRIBUTES and not isinstance(value, nn.Module):
                    if id(value) not in contents:
                        kinds = (torch.Tensor, nn.Module)
                        contents[id(value)] = trees.find(value, kinds, objects=False)
                    unvisited += [m for m in contents[id(value)] if isinstance(m, nn.Module)]
                    if any(isinstance(leaf, torch.Tensor) for leaf in contents[id(value)]):
                        yield table, name


class _Mover:
    """One call of `distribute`. It checks everything before it changes anything."""

    def __init__(self, place: Place, split: dict[str, int]) -> None:
        self._place = place
        self._split = split
        self._sizes = {name: place.layout.size([name]) for name in split}
        self._uploaded: dict[object, Handle] = {}

    def move(self, tensors: list[torch.Tensor], in_modules: list[torch.Tensor]) -> list[Any]:
        """A handle for each tensor. Those `in_modules` are replaced, and the others only copied."""
        replaced = set(map(id, in_modules))
        everything, extras = self._check_all(tensors, replaced)
        ties = {id(t): tie for t in in_modules if (tie := self._earlier_twin(t)) is not None}
        handles = {id(t): ties[id(t)][0] if id(t) in ties else self._new(t) for t in everything}
        for tensor in everything:
            handle, replaces = handles[id(tensor)], id(tensor) in replaced
            if handle is tensor:
                continue
            if id(tensor) in ties and ties[id(tensor)][1]:
                handle.detach().copy_(self._new(tensor).detach())
            if id(tensor) in extras:
                leaves, skeleton = extras[id(tensor)]
                attributes, grad = skeleton.fill([handles[id(leaf)] for leaf in leaves])
                vars(handle).update(attributes | vars(handle))
                if grad is not None:
                    handle.grad = grad
            if not (replaces or tensor.requires_grad or isinstance(tensor, nn.Parameter)):
                continue
            carry_hooks(tensor, handle, replaces)
            if tensor.is_leaf:
                if id(tensor) not in ties or ties[id(tensor)][1]:
                    note_twin(tensor, Twin(tensor, handle, self._split, replaces))
                watch_for_left_behind()
        return [handles[id(tensor)] for tensor in tensors]

    def _check_all(
        self, tensors: list[torch.Tensor], replaced: set[int]
    ) -> tuple[list[torch.Tensor], dict[int, tuple[list[torch.Tensor], trees.Skeleton]]]:
        """These and the tensors that hang on them; and the attributes and gradient of each."""
        everything, seen, extras = list(tensors), set(map(id, tensors)), {}
        for tensor in everything:
            self._check(tensor)
            if isinstance(tensor, Handle):
                continue
            # A twin has had the gradient already, and may have added to it.
            is_new = not any(t.replaces and t.handle is not None for t in twins_of(tensor))
            grad = tensor.grad if id(tensor) in replaced and tensor.is_leaf and is_new else None
            if grad is None and not vars(tensor):
                continue
            self._check_attributes(tensor)
            leaves, _ = extras[id(tensor)] = trees.extract(
                (vars(tensor), grad), torch.Tensor, closed=_NOT_COPIED, objects=False
            )
            everything += [leaf for leaf in leaves if id(leaf) not in seen]
            seen.update(map(id, leaves))
        return everything, extras

    def _check(self, tensor: torch.Tensor) -> None:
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

    def _check_attributes(self, tensor: torch.Tensor) -> None:
        for name in vars(tensor):
            ours = name == "_ref" or hasattr(self._place.world.facades.tensor, name)
            if ours and not hasattr(torch.Tensor, name):
                raise UsageError(
                    f"a tensor of shape {tuple(tensor.shape)} has an attribute {name!r}, and "
                    "remote tensors use that name themselves; rename the attribute"
                )

    def _earlier_twin(self, tensor: torch.Tensor) -> tuple[Handle, bool] | None:
        """What replaced it in another module, and whether that has missed a write."""
        for twin in twins_of(tensor):
            if not twin.replaces or (handle := twin.handle) is None:
                continue
            place, is_parameter = place_of(handle), isinstance(tensor, nn.Parameter)
            if not is_parameter and (place is not self._place or twin.split != self._split):
                continue  # each device gets its own buffer, as it does from `Module.to()`
            tied = f"a tensor of shape {tuple(tensor.shape)} is tied to one that is on {place.mesh}"
            if place.mesh is not self._place.mesh or twin.split != self._split:
                raise WrongMesh(
                    f"{tied}{f' with split={twin.split}' if twin.split else ''} already, and one "
                    "parameter cannot be in two places. Distribute both modules alike, or give "
                    "this one its own: `module.weight = nn.Parameter(module.weight.clone())`"
                )
            written_here, written_there = twin.written(tensor, handle)
            if written_here and written_there:
                raise UsageError(
                    f"{tied} already, and both have been written since, so neither has the right "
                    "values; distribute both modules before you change either"
                )
            return handle, written_here
        return None

    def _new(self, tensor: torch.Tensor) -> Any:
        if isinstance(tensor, Handle):
            return tensor
        view = (storage_key(tensor), tensor.storage_offset(), Meta.of(tensor))
        if view not in self._uploaded:
            device = self._place.mesh.device.type
            self._uploaded[view] = upload(self._place, tensor, device, self._split)
        handle = wrap(ref_of(self._uploaded[view]))
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(handle, tensor.requires_grad)
        return handle.requires_grad_() if tensor.requires_grad else handle
