"""Local tensors to handles."""

from __future__ import annotations

import functools
import operator
import types
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from amonarch.errors import UsageError, WrongMesh
from amonarch.handles import scope
from amonarch.handles.capture import Step, open_capture
from amonarch.handles.handle import Handle, mark_replica, offset_of, place_of, wrap
from amonarch.handles.issue import submit
from amonarch.handles.mesh import Mesh, place_on
from amonarch.handles.place import Place
from amonarch.handles.spread import Copies, Split, Spread
from amonarch.movement.chunks import chunks_of, takers_of
from amonarch.movement.libraries import guard_savers
from amonarch.movement.linear import handle_in
from amonarch.movement.optimizers import watch_for_left_behind
from amonarch.movement.regions import Region, overlapping
from amonarch.movement.twins import (
    Splits,
    Twin,
    carry_hooks,
    note_twin,
    twins_in_memory_of,
    twins_of,
)
from amonarch.protocol.commands import Upload
from amonarch.protocol.data import Data
from amonarch.protocol.metadata import Meta, check_plain
from amonarch.shipping import trees
from amonarch.torch_compat.modules import module_tables
from amonarch.torch_compat.task_modes import local
from amonarch.torch_compat.tensors import storage_key

T = TypeVar("T")

# Modules are moved in place. The rest stay with the controller, along with the tensors in them.
NOT_COPIED = (nn.Module, Optimizer, DataLoader, Dataset)
_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))
_ITS_OWN = "its own memory: `module.weight = nn.Parameter(module.weight.clone())`"


def upload(place: Place, tensor: torch.Tensor, device: str, split: Splits | None = None) -> Handle:
    """A handle to a snapshot of `tensor`, of which each rank is sent only its chunk."""
    spread, whole = _spread_for(place, tensor, split) if split else place.equal, None
    relations = zip(place.layout.names, spread, strict=True)
    with local():
        if cuts := {name: each.dim for name, each in relations if isinstance(each, Split)}:
            whole = _whole_of(Meta.of(tensor), device)
        else:
            cuts = {name: dim for name, dim in (split or {}).items() if isinstance(dim, int)}
        chunks = [*map(Data.snapshot, chunks_of(place.layout, tensor, cuts))]
        first = chunks[0]
        meta = first.meta._replace(device=device)
        known = not meta.shape and device == "cpu" and open_capture() is None
        constant = first.tensor.clone() if known else None
    ref = place.new_ref(meta, spread, whole)
    takers = takers_of(place.layout, (*cuts,)) if cuts else [place.layout]
    steps = [
        Step(place.lane_on(ranks), Upload((ref.id,), data, meta), results=[ref], nbytes=meta.nbytes)
        for ranks, data in zip(takers, chunks, strict=True)
    ]
    submit(place.controller, steps)
    if constant is not None:
        ref.shared_storage().update(constant=constant)
    return wrap(ref)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def _whole_of(meta: Meta, device: str) -> Meta:
    return meta.dense()._replace(device=device)


def _spread_for(place: Place, tensor: torch.Tensor, split: Splits) -> Spread:
    def relation(dim: int | Split | None) -> Copies | Split:
        if isinstance(dim, Split):
            return Split(dim.dim % tensor.dim()) if tensor.dim() else Copies.EQUAL
        return Copies.EQUAL if dim is None else Copies.DIFFER

    return tuple(relation(split.get(name)) for name in place.layout.names)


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
    dims = {name: operator.index(dim) for name, dim in dict(split or {}).items()}
    return upload_tree(obj, Mover(place_on(mesh, scope.current().stream), dims))


def upload_tree(obj: T, mover: Mover) -> T:
    if isinstance(obj, torch.Tensor):  # as a batch often is, at every step
        return mover.move([obj], [])[0]  # type: ignore[return-value]
    modules = trees.find(obj, nn.Module, closed=NOT_COPIED)
    if modules:
        guard_savers()
    entries = list(entries_of(modules))
    held = [table[name] for table, name in entries]
    tensors, skeleton = trees.extract((obj, held), torch.Tensor, closed=NOT_COPIED)
    if not (tensors or modules or isinstance(obj, Mapping | list | tuple | deque)):
        raise TypeError(
            f"{mover.name} takes tensors and modules, alone or in containers, and a "
            f"{type(obj).__name__} has none that it can upload; convert it with torch.as_tensor(), "
            "or to a list or a dict"
        )
    trees.refuse_iterators(obj, skeleton)
    handles = mover.move(tensors, trees.find(held, torch.Tensor, closed=NOT_COPIED))
    moved: T
    moved, held = skeleton.fill(handles)
    for (table, name), value in zip(entries, held, strict=True):
        table[name] = value
    return moved


def entries_of(modules: list[nn.Module]) -> Iterator[tuple[dict[str, object], str]]:
    """Where these modules, and the modules in them, keep tensors or objects that have some."""
    unvisited, visited = deque(modules), set[int]()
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
                        contents[id(value)] = _contents_of(value, visited)
                    unvisited += [m for m in contents[id(value)] if isinstance(m, nn.Module)]
                    if any(isinstance(leaf, torch.Tensor) for leaf in contents[id(value)]):
                        yield table, name


def _contents_of(value: object, owners: set[int]) -> list[torch.Tensor | nn.Module]:
    """An object that leads back to the model, as a trainer does, is no part of the model."""
    kinds: trees.Kinds[torch.Tensor | nn.Module] = (torch.Tensor, nn.Module)
    found = trees.find(value, kinds, closed=NOT_COPIED)
    return found if owners.isdisjoint(map(id, found)) else trees.find(value, kinds, objects=False)


class _Tie(NamedTuple):
    """What an earlier call made of a tensor itself, or of its memory.

    `missed` has the values for `handle`, if the local memory has been written since.
    """

    twin: Twin
    handle: Handle
    is_itself: bool
    missed: torch.Tensor | None


class Mover:
    """One call of `distribute`. It checks everything before it changes anything.

    `made` has, by the id of a local tensor, a handle that takes its place with no upload.
    """

    name = "distribute()"

    def __init__(self, place: Place, split: Splits, made: Mapping[int, Handle] = {}) -> None:
        self.place = place
        self._made = made
        self._split = split
        self._sizes = {name: place.layout.size([name]) for name in split}
        self._uploaded: dict[tuple[int, Region], Handle] = {}
        # The rest are by the id of a local tensor.
        self._ties: dict[int, _Tie] = {}
        #: The region to upload, for a tensor that shares memory with other views.
        self._spans: dict[int, Region] = {}
        #: Its attributes and its gradient.
        self._extras: dict[int, tuple[list[torch.Tensor], trees.Skeleton]] = {}

    def move(self, tensors: list[torch.Tensor], in_modules: list[torch.Tensor]) -> list[Handle]:
        """A handle for each tensor. Those `in_modules` are replaced, and the others only copied."""
        replaced = set(map(id, in_modules))
        everything = self._check_all(tensors, replaced)
        for twin, handle, _, missed in {tie.twin: tie for tie in self._ties.values()}.values():
            if missed is not None:
                handle.detach().copy_(self._upload(missed))
                twin.note_equal(missed, handle)
        remote = [tensor for tensor in everything if _is_remote(tensor)]
        everything = [tensor for tensor in everything if not _is_remote(tensor)]
        handles = {id(tensor): self._handle_for(tensor) for tensor in everything}
        if remote:
            handles |= zip(map(id, remote), self.move_remote(remote, replaced), strict=True)
        for tensor in everything:
            handle, replaces = handles[id(tensor)], id(tensor) in replaced
            if id(tensor) in self._extras:
                leaves, skeleton = self._extras[id(tensor)]
                attributes, grad = skeleton.fill([handles[id(leaf)] for leaf in leaves])
                vars(handle).update(attributes | vars(handle))
                if grad is not None:
                    handle.grad = grad
            if not (replaces or tensor.requires_grad or isinstance(tensor, nn.Parameter)):
                continue
            carry_hooks(tensor, handle, replaces)
            if replaces and isinstance(tensor, nn.Parameter):
                mark_replica(handle)
            tie = self._ties.get(id(tensor))
            if tensor.is_leaf and not (tie and tie.is_itself and tie.twin.replaces):
                note_twin(tensor, handle, self._split, replaces)
                watch_for_left_behind()
        return [handles[id(tensor)] for tensor in tensors]

    def _check_all(self, tensors: list[torch.Tensor], replaced: set[int]) -> list[torch.Tensor]:
        """These and the tensors that hang on them."""
        everything, seen, untied = list(tensors), set(map(id, tensors)), []
        for tensor in everything:
            if _is_remote(tensor):
                self.check_remote(tensor)
                continue
            grad = tensor.grad if tensor.is_leaf else None
            if id(tensor) not in self._made:
                self._check(tensor)
            if id(tensor) in self._made:
                grad = None
            elif id(tensor) in replaced or isinstance(tensor, nn.Parameter):
                if (tie := self._earlier_tie(tensor, id(tensor) in replaced)) is None:
                    untied.append(tensor)
                else:
                    self._ties[id(tensor)] = tie
                    # A twin has had the gradient already, and may have added to it.
                    grad = None if tie.is_itself else grad
            self._check_attributes(tensor)
            if grad is not None or vars(tensor):
                leaves, _ = self._extras[id(tensor)] = trees.extract(
                    (vars(tensor), grad), torch.Tensor, closed=NOT_COPIED, objects=False
                )
                everything += [leaf for leaf in leaves if id(leaf) not in seen]
                seen.update(map(id, leaves))
        for span, views in overlapping(untied) if untied else ():
            if self._split or not all(span.holds(Region.of(view)) for view in views):
                raise UsageError(
                    f"tensors of shapes {[tuple(view.shape) for view in views]} share memory, "
                    "which they cannot if they are split or differ in dtype. Distribute them with "
                    f"no split, or give each {_ITS_OWN}"
                )
            self._spans |= dict.fromkeys(map(id, views), span)
        return everything

    def check_remote(self, tensor: torch.Tensor) -> None:
        if (mesh := place_of(handle_in(tensor)).mesh) is not self.place.mesh:
            raise WrongMesh(
                f"distribute() takes local tensors, and one is on {mesh} already; "
                "move it with to_mesh()"
            )
        if self._split:
            raise WrongMesh(
                "distribute() splits local tensors, and one is on this mesh already. While a "
                "mesh is active or the default, make it inside `with no_mesh.activate():`"
            )

    def move_remote(self, tensors: list[torch.Tensor], in_modules: set[int]) -> Sequence[Handle]:
        return cast(list[Handle], tensors)

    def _check(self, tensor: torch.Tensor) -> None:
        check_plain(tensor)
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise UsageError("a meta or lazy tensor has no values to upload; initialise it first")
        self.check_dims(tensor)

    def spread_for(self, tensor: torch.Tensor) -> Spread:
        return _spread_for(self.place, tensor, self._split)

    def check_dims(self, tensor: torch.Tensor) -> None:
        shape = list(tensor.shape)
        for name, split in self._split.items():
            dim = split.dim if isinstance(split, Split) else split
            if not -len(shape) <= dim < len(shape) and (shape or dim is split):
                raise IndexError(
                    f"a tensor of shape {tuple(tensor.shape)} has no dimension {dim} to split over "
                    f"{name}; pass it to {self.name} in a call of its own, with no such split"
                )
            if isinstance(split, Split):
                continue
            if tensor.size(dim) and shape[dim] % self._sizes[name]:
                raise ValueError(
                    f"dimension {dim} of a tensor of shape {tuple(tensor.shape)} does not split "
                    f"evenly over {name}={self._sizes[name]}; pad or trim it, or make a global "
                    "tensor of it with shard(), which splits any size"
                )
            shape[dim] //= self._sizes[name]

    def _check_attributes(self, tensor: torch.Tensor) -> None:
        names = list(vars(tensor))
        if kind := _parameter_subclass(tensor):
            names += dir(kind)
            for hook in ("__torch_function__", "__torch_dispatch__"):
                if getattr(kind, hook) is not getattr(nn.Parameter, hook):
                    raise UsageError(
                        f"a {kind.__name__} has a {hook} of its own, and so has a remote tensor. "
                        "Use a plain nn.Parameter, or keep the module behind an OpaqueRef"
                    )
        for name in names:
            ours = name == "_ref" or hasattr(self.place.world.facades.tensor, name)
            if ours and not hasattr(torch.Tensor, name):
                raise UsageError(
                    f"a tensor of shape {tuple(tensor.shape)} has an attribute {name!r}, and "
                    "remote tensors use that name themselves; rename the attribute"
                )

    def _earlier_tie(self, tensor: torch.Tensor, replaced: bool) -> _Tie | None:
        """Modules stay tied to each other, and to parameters that were passed outside them."""
        own, region = twins_of(tensor), Region.of(tensor)
        refusal: UsageError | None = None
        for twin in (*own, *twins_in_memory_of(tensor)):
            handle, is_itself = twin.handle, twin in own
            if handle is None or not (twin.replaces or (replaced and twin.is_parameter)):
                continue
            place, in_modules = place_of(handle), replaced and twin.replaces
            tied = f"a tensor of shape {tuple(tensor.shape)} is tied to one that is on {place.mesh}"
            if place.mesh is not self.place.mesh or twin.split != self._split:
                # Each device gets its own buffer, as it does from `Module.to()`.
                if in_modules and (twin.is_parameter or isinstance(tensor, nn.Parameter)):
                    refusal = WrongMesh(
                        f"{tied}{f' with split={twin.split}' if twin.split else ''} already, and "
                        "one parameter cannot be in two places. Distribute both modules alike, or "
                        f"give this one {_ITS_OWN}"
                    )
                continue
            if place is not self.place and not (in_modules and twin.is_parameter):
                continue  # and so does each stream
            is_view = place is self.place and not twin.split and twin.region.holds(region)
            if not (is_itself or twin.region == region or is_view):
                refusal = UsageError(
                    f"{tied} already, and is no view of that one. Distribute both in one call, or "
                    f"give this one {_ITS_OWN}"
                )
                continue
            values = tensor if is_itself else twin.region.read(tensor.untyped_storage())
            written_here, written_there = twin.written(values, handle)
            if written_here and written_there:
                raise UsageError(
                    f"{tied} already, and both have been written since, so neither has the right "
                    "values; distribute both modules before you change either"
                )
            return _Tie(twin, handle, is_itself, values if written_here else None)
        if refusal is not None:
            raise refusal
        return None

    def _handle_for(self, tensor: torch.Tensor) -> Handle:
        tie, region = self._ties.get(id(tensor)), Region.of(tensor)
        if tie is not None and tie.is_itself:
            return tie.handle
        span = self._spans.get(id(tensor), region)
        key = storage_key(tensor), span
        if id(tensor) in self._made:
            handle = _view_of(self._made[id(tensor)], region, region)
        elif tie is not None:
            handle = _view_of(tie.handle, tie.twin.region, region)
        elif key in self._uploaded:
            handle = _view_of(self._uploaded[key], span, region)
        else:
            source = tensor if span is region else span.read(tensor.untyped_storage())
            whole = self._uploaded[key] = self._upload(source)
            handle = whole if span is region else _view_of(whole, span, region)
        if isinstance(tensor, nn.Parameter):
            handle = cast(Handle, nn.Parameter(handle, tensor.requires_grad))
            if kind := _parameter_subclass(tensor):
                handle.__class__ = _joined(type(handle), kind)
        elif tensor.requires_grad:
            handle.requires_grad_()
        return handle

    def _upload(self, tensor: torch.Tensor) -> Handle:
        return upload(self.place, tensor, self.place.mesh.device.type, self._split)


def _is_remote(tensor: torch.Tensor) -> bool:
    return isinstance(handle_in(tensor), Handle)


def _view_of(copy: Handle, whole: Region, part: Region) -> Handle:
    """`copy` has the values of `whole`."""
    view = copy.detach()
    if part != whole:
        offset = offset_of(copy) + (part.start - whole.start) // part.meta.dtype.itemsize
        view = view.as_strided(part.meta.shape, part.meta.stride, offset).detach()
    assert isinstance(view, Handle)
    return view


def _parameter_subclass(tensor: torch.Tensor) -> type[nn.Parameter] | None:
    kind = type(tensor)
    return kind if issubclass(kind, nn.Parameter) and kind is not nn.Parameter else None


@functools.cache
def _joined(handle_type: type[Handle], kind: type[nn.Parameter]) -> type[Handle]:
    """A class of handles that have the methods of `kind`, and are instances of it."""
    return types.new_class(kind.__name__, (handle_type, kind))
