"""Meshes: named dimensions over workers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import anyio
import torch

from amonarch.api.stream import Stream, is_held
from amonarch.api.tensor import Tensor
from amonarch.controller.controller import Controller
from amonarch.controller.future import Future
from amonarch.controller.ledger import Answers
from amonarch.debugger import stacks
from amonarch.debugger.api import Debugger
from amonarch.debugger.desk import Desk
from amonarch.debugger.stacks import Stacks
from amonarch.debugger.trace import Trace
from amonarch.dispatch import activation
from amonarch.errors import UsageError
from amonarch.fake_cuda.support import handle_type_for
from amonarch.functions.process_groups import ProcessGroup
from amonarch.handles import scope
from amonarch.handles.capture import Step, open_capture
from amonarch.handles.issue import submit
from amonarch.handles.place import Place, wrap
from amonarch.handles.restarting import inventories
from amonarch.protocol.commands import AskStatus, Coordinate, Variation
from amonarch.protocol.geometry import Dims, Layout
from amonarch.protocol.metadata import Meta


class World:
    """One controller's workers. It has one mesh for each layout, so equal meshes are identical."""

    def __init__(
        self, controller: Controller, device: str, handle_type: type[Tensor] | None = None
    ) -> None:
        self.controller = controller
        self.handle_type = handle_type or handle_type_for(device)
        self.device = torch.device(device)
        self.desk = Desk(controller)
        self._meshes: dict[Layout, DeviceMesh] = {}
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

    def mesh(self, layout: Layout) -> DeviceMesh:
        return self._meshes.setdefault(layout, DeviceMesh(self, layout))


@dataclasses.dataclass(frozen=True)
class RankStatus:
    """`tensors` and `tensor_bytes` count what is live. `running` has the streams that are busy."""

    rank: int
    coords: dict[str, int]
    host: str
    pid: int
    tensors: int
    tensor_bytes: int
    first_uncompleted_ident: dict[str, int]
    running: dict[str, str]

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


class MeshStatus(list[RankStatus]):
    """One entry a rank. A notebook shows it as a table."""


class DeviceMesh:
    """Workers arranged along named dimensions. Get one from `local_mesh`."""

    def __init__(self, world: World, layout: Layout) -> None:
        self._world = world
        self._layout = layout
        self._places: dict[str, Place] = {}
        #: With those of retired streams, for as long as handles need them.
        self._live_places: weakref.WeakValueDictionary[str, Place] = weakref.WeakValueDictionary()

    def _place(self, stream: str) -> Place:
        if (place := self._places.get(stream)) is None:
            world = self._world
            place = self._live_places.get(stream)
            place = place or Place(world.controller, self, Stream(stream), world.handle_type)
            place = self._live_places[stream] = self._places.setdefault(stream, place)
        return place

    def __repr__(self) -> str:
        ranks, everyone = self._layout.ranks, self._world.controller.layout.ranks
        shown = list(ranks) if len(ranks) <= 8 else ranks
        parts = [str(self._layout), "" if ranks == everyone else f"ranks={shown}"]
        return f"DeviceMesh({', '.join(filter(None, parts))})"

    def __reduce__(self) -> Any:
        raise UsageError(
            "a mesh cannot be sent to a worker or pickled; pass what the function needs of it, "
            "such as mesh.rank(...), mesh.sizes or mesh.process_group(...)"
        )

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @property
    def names(self) -> tuple[str, ...]:
        return self._layout.names

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self._layout.names, self._layout.sizes, strict=True))

    @property
    def device(self) -> torch.device:
        """Where `distribute` puts tensors: each rank's own GPU, or its host's memory."""
        return self._world.device

    def size(self, dims: Dims | None = None) -> int:
        return self._layout.size(self._layout.dims(dims))

    def slice(
        self, selection: Mapping[str, int | Any] | None = None, /, **coords: int | Any
    ) -> DeviceMesh:
        """A part of this mesh. An integer removes its dimension, and a `slice` keeps it."""
        return self._world.mesh(self._layout.slice({**(selection or {}), **coords}))

    __call__ = slice

    def split(
        self, parts: Mapping[str, Sequence[str] | int] | None = None, /, **more: Sequence[str] | int
    ) -> DeviceMesh:
        """`split(host=("dp", "pp"), pp=2)` makes two dimensions of one."""
        given = {**(parts or {}), **more}
        for name, value in given.items():
            if isinstance(value, str):
                raise TypeError(f"to split {name!r}, give a tuple of names; or use rename()")
        names = {name: value for name, value in given.items() if isinstance(value, Sequence)}
        sizes: dict[str, Any] = {name: given[name] for name in given.keys() - names.keys()}
        return self._world.mesh(self._layout.split(names, sizes))

    def flatten(self, name: str) -> DeviceMesh:
        return self._world.mesh(self._layout.flatten(name))

    def rename(self, names: Mapping[str, str] | None = None, /, **more: str) -> DeviceMesh:
        return self._world.mesh(self._layout.rename({**(names or {}), **more}))

    @contextlib.contextmanager
    def activate(self) -> Iterator[Self]:
        """Inside, this task and its children make new tensors on this mesh."""
        self._world.controller.check_open()
        with activation.activated(self):
            yield self

    @contextlib.contextmanager
    def vary_rng(self, *dims: str) -> Iterator[None]:
        """Inside, ranks that differ along `dims` draw different random numbers."""
        variation = Variation(self._layout, self._layout.dims(dims))
        with scope.changed(variations=(*scope.current().variations, variation)):
            yield

    def rank(self, dims: Dims = ()) -> Tensor:
        """Each rank's coordinate, row-major over `dims`, as a 0-d int64 tensor.

        It is on the active mesh if that is part of this one, and else on this one.
        """
        names, active = self._layout.dims(dims), scope.get_active_mesh()
        mesh = active if active is not None and self._contains(active) else self
        place = mesh._place(scope.current().stream)
        ref = place.new_ref(Meta((), (), torch.int64, "cpu"))
        command = Coordinate((ref.id,), self._layout, names)
        submit(place.controller, [Step(place.lane, command, results=[ref])])
        return wrap(ref)  # type: ignore[no-any-return]

    def process_group(self, dims: Dims = ()) -> ProcessGroup:
        """In a remote function, this is each rank's `torch.distributed` group along `dims`."""
        return ProcessGroup(self, self._layout.dims(dims))

    def _contains(self, other: DeviceMesh) -> bool:
        return other is self or (
            other._world is self._world and set(other._layout.ranks) <= set(self._layout.ranks)
        )

    def status(self) -> Future[list[RankStatus]]:
        """What each rank holds and is doing. It answers while streams are busy."""
        layout = self._layout

        def finish(answers: Answers) -> list[RankStatus]:
            return MeshStatus(
                RankStatus(r, layout.coords(r), **answers[0][r]) for r in layout.ranks
            )

        return self._world.controller.ask(layout.ranks, AskStatus, finish)

    @property
    def debugger(self) -> Debugger:
        """Talks to the ranks that are paused at a `breakpoint()`."""
        return Debugger(self._world.desk.sessions, self._layout)

    def stacks(self) -> Future[Stacks]:
        """The Python stack of every busy stream, as text, with equal ones merged."""
        return stacks.stacks(self._world.controller, self._layout.ranks)

    def interrupt(self) -> Future[list[int]]:
        """Raises `KeyboardInterrupt` in the remote functions now running. Gives their ranks."""
        return stacks.interrupt(self._world.controller, self._layout.ranks)

    def trace(self, path: str | os.PathLike[str]) -> Trace:
        """Use with `async with` or `with`. Writes a trace of the block that Perfetto opens."""
        return Trace(self._world.controller, self._layout.ranks, path)

    def restart(self) -> Future[None]:
        """Replaces this mesh's lost workers. Work that is issued from now on waits for them.

        What they held stays an error until it is overwritten whole.
        """
        if (capture := open_capture()) is not None:
            raise UsageError(f"restart() cannot be part of {capture.name}; call it afterwards")
        controller = self._world.controller
        return controller.restart(self._layout.ranks, functools.partial(inventories, controller))

    def close(self) -> Future[None]:
        """Finishes queued work and stops all workers. Raises a failure that nobody has seen."""
        return self._stop(drain=True)

    def exit(self) -> None:
        """`close()`, blocking."""
        self.__exit__(None)

    def _stop(self, drain: bool) -> Future[None]:
        stopped = self._world.controller.network.stop(drain=drain)
        self._world.closed()
        default = scope.default.mesh
        if default is not None and default._world is self._world:
            scope.default.mesh = None
        activation.tidy()
        return stopped

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        try:
            try:
                if raised is None:
                    self.close().result()
            finally:
                self._world.controller.meet_obligations().result()
        finally:
            self._stop(drain=False).result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, raised: type[BaseException] | None, *_: object) -> None:
        try:
            try:
                if raised is None:
                    await self.close()
            finally:  # also if the task is cancelled while it closes
                if not (met := self._world.controller.meet_obligations()).done():
                    with anyio.CancelScope(shield=True):  # a second Ctrl-C still gets through
                        await met
        finally:
            # Not awaited: a cancelled task could not wait, and this takes milliseconds.
            self._stop(drain=False).result()
