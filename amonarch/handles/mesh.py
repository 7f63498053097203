"""A mesh as a plain value: named dimensions over some of a world's workers."""

from __future__ import annotations

import builtins
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn, Protocol, Self, cast

import torch

from amonarch.controller.backend import Backend
from amonarch.errors import UsageError
from amonarch.handles.handle import Handle, OpaqueHandle
from amonarch.handles.place import Place
from amonarch.handles.streams import NamedStream, is_held
from amonarch.protocol.geometry import Dims, Layout
from amonarch.torch_compat.dispatcher import Function
from amonarch.torch_compat.operators import OpOverload


class Facades(NamedTuple):
    """The classes that users hold. The packages below `api` know only their bases.

    `global_op` runs an op on global tensors for which there is no plan.
    """

    mesh: type[Mesh]
    stream: type[NamedStream]
    tensor: type[Handle]
    opaque: type[OpaqueHandle]
    global_op: Function


class StandIns(Protocol):
    """What takes the place of torch's C++ for a world whose GPUs this process cannot see."""

    def home(self, place: Place) -> object:
        """The dispatch mode that calls on its handles run under."""

    def decompose(
        self, op: OpOverload, args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        """Runs a composite op as the ops that a GPU would."""


class World:
    """One controller's workers. It has one mesh for each layout, so equal meshes are identical."""

    def __init__(
        self, controller: Backend, device: str, facades: Facades, stand_ins: StandIns | None
    ) -> None:
        self.controller = controller
        self.device = torch.device(device)
        self.facades = facades
        self.stand_ins = stand_ins
        self._meshes: dict[Layout, Mesh] = {}
        controller.stream_users = self

    def holds(self, stream: str) -> bool:
        return is_held(stream)

    def retired(self, stream: str) -> None:
        for mesh in list(self._meshes.values()):
            if (place := mesh._places.pop(stream, None)) is not None:
                place.forget_plans()

    def closed(self) -> None:
        """A handle that lives on keeps its own place, and little else."""
        for stream in {name for mesh in list(self._meshes.values()) for name in list(mesh._places)}:
            self.retired(stream)

    def mesh(self, layout: Layout) -> Mesh:
        return self._meshes.setdefault(layout, self.facades.mesh(self, layout))


class Mesh:
    """A `DeviceMesh`, less all that issues commands. Users hold it, so its parts are private."""

    def __init__(self, world: World, layout: Layout) -> None:
        self._world = world
        self._layout = layout
        self._places: dict[str, Place] = {}
        #: With those of retired streams, for as long as handles need them.
        self._live_places: weakref.WeakValueDictionary[str, Place] = weakref.WeakValueDictionary()

    def __repr__(self) -> str:
        ranks, everyone = self._layout.ranks, self._world.controller.layout.ranks
        shown = list(ranks) if len(ranks) <= 8 else ranks
        parts = [str(self._layout), "" if ranks == everyone else f"ranks={shown}"]
        return f"DeviceMesh({', '.join(filter(None, parts))})"

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "a mesh cannot be sent to a worker or pickled; pass what the function needs of it, "
            "such as mesh.rank(...), mesh.sizes or mesh.process_group(...)"
        )

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the dimensions, in order."""
        return self._layout.names

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each dimension, by name."""
        return dict(zip(self._layout.names, self._layout.sizes, strict=True))

    @property
    def device(self) -> torch.device:
        """Where `distribute` puts tensors: each rank's own GPU, or its host's memory."""
        return self._world.device

    def size(self, dims: Dims | None = None) -> int:
        """The number of ranks along `dims`, or in the whole mesh."""
        return self._layout.size(self._layout.dims(dims))

    def slice(
        self,
        selection: Mapping[str, int | builtins.slice] | None = None,
        /,
        **coords: int | builtins.slice,
    ) -> Self:
        """A view of some of these workers, which `mesh(dp=0)` also gives. An integer removes its
        dimension, and a Python `slice` keeps it.
        """
        return self._with(self._layout.slice({**(selection or {}), **coords}))

    __call__ = slice

    def split(
        self, parts: Mapping[str, Sequence[str] | int] | None = None, /, **more: Sequence[str] | int
    ) -> Self:
        """`split(host=("dp", "pp"), pp=2)` makes two dimensions of one."""
        given = {**(parts or {}), **more}
        for name, value in given.items():
            if isinstance(value, str):
                raise TypeError(f"to split {name!r}, give a tuple of names; or use rename()")
        names = {name: value for name, value in given.items() if isinstance(value, Sequence)}
        sizes = {name: value for name, value in given.items() if not isinstance(value, Sequence)}
        return self._with(self._layout.split(names, sizes))

    def flatten(self, name: str) -> Self:
        """The same workers along one dimension, `name`."""
        return self._with(self._layout.flatten(name))

    def rename(self, names: Mapping[str, str] | None = None, /, **more: str) -> Self:
        """The same workers with other names for dimensions, as in `rename(host="dp")`."""
        return self._with(self._layout.rename({**(names or {}), **more}))

    def _with(self, layout: Layout) -> Self:
        return cast(Self, self._world.mesh(layout))


def world_of(mesh: Mesh) -> World:
    return mesh._world


def layout_of(mesh: Mesh) -> Layout:
    return mesh._layout


def controller_of(mesh: Mesh) -> Backend:
    return mesh._world.controller


def place_on(mesh: Mesh, stream: str) -> Place:
    if (place := mesh._places.get(stream)) is None:
        place = mesh._live_places.get(stream) or Place(mesh, stream)
        place = mesh._live_places[stream] = mesh._places.setdefault(stream, place)
    return place
