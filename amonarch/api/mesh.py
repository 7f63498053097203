"""Meshes: named dimensions over workers."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Self, cast

import anyio

from amonarch.api.tensor import Tensor
from amonarch.controller.future import Future
from amonarch.debugger import stacks
from amonarch.debugger.api import Debugger
from amonarch.debugger.desk import Desk
from amonarch.debugger.stacks import Stacks
from amonarch.debugger.status.survey import MeshStatus
from amonarch.debugger.status.watch import Watch, watch
from amonarch.debugger.trace import Trace
from amonarch.dispatch import activation, nans
from amonarch.errors import UsageError
from amonarch.functions.process_groups import ProcessGroup
from amonarch.handles import scope
from amonarch.handles.capture import open_capture
from amonarch.handles.mesh import Mesh, controller_of, layout_of, place_on, world_of
from amonarch.handles.restarting import inventories
from amonarch.movement.parts import coordinate
from amonarch.movement.traffic import Traffic, watching
from amonarch.protocol.commands import Variation
from amonarch.protocol.geometry import Dims
from amonarch.protocol.messages import AskStatus


class DeviceMesh(Mesh):
    """Workers arranged along named dimensions. Get one from `local_mesh`."""

    @contextlib.contextmanager
    def activate(self) -> Iterator[Self]:
        """Inside, this task and its children make new tensors on this mesh."""
        controller_of(self).check_open()
        with activation.activated(self):
            yield self

    @contextlib.contextmanager
    def vary_rng(self, *dims: str) -> Iterator[None]:
        """Inside, ranks that differ along `dims` draw different random numbers."""
        variation = Variation(layout_of(self), layout_of(self).dims(dims))
        with scope.changed(variations=(*scope.current().variations, variation)):
            yield

    def rank(self, dims: Dims = ()) -> Tensor:
        """Each rank's coordinate, row-major over `dims`, as a 0-d int64 tensor.

        It is on the active mesh if that is part of this one, and else on this one.
        """
        names, active = layout_of(self).dims(dims), scope.active_mesh()
        mesh = active if active is not None and _contains(self, active) else self
        place = place_on(mesh, scope.current().stream)
        return cast(Tensor, coordinate(place, layout_of(self), names))

    def traffic(self) -> contextlib.AbstractContextManager[Traffic]:
        """Lists the collectives and sends that the block issues, if they involve these ranks.

        It includes those of replays, but not those of process groups.
        """
        return watching(self)

    def process_group(self, dims: Dims = ()) -> ProcessGroup:
        """In a remote function, this is each rank's `torch.distributed` group along `dims`."""
        return ProcessGroup(self, layout_of(self).dims(dims))

    def status(self) -> Future[MeshStatus]:
        """What each rank holds and is doing, as a list with a `RankStatus` for each.

        It answers while streams are busy.
        """
        layout, chronicle = layout_of(self), desk_of(self).chronicle
        return controller_of(self).ask(
            layout.ranks, AskStatus, lambda answers: chronicle.status(layout, answers[0])
        )

    def watch(self) -> Watch:
        """Shows the status in a notebook, and keeps it up to date while other cells run.

        Outside a notebook, this only logs the command that shows the same in a terminal.
        """
        return watch(desk_of(self).chronicle, layout_of(self))

    @property
    def debugger(self) -> Debugger:
        """Talks to the ranks that are paused at a `breakpoint()`."""
        return Debugger(desk_of(self).sessions, layout_of(self))

    def detect_nan(self, inf: bool = False) -> contextlib.AbstractContextManager[None]:
        """Inside, the first op on these ranks that makes a NaN from inputs that have none fails.

        With `inf`, so does one that makes an infinity. Awaiting the result raises a
        `FloatingPointError`. It applies to this task and to its children.
        """
        return nans.detecting(self, inf)

    def stacks(self) -> Future[Stacks]:
        """The Python stack of every busy stream, as text, with equal ones merged."""
        return stacks.stacks(controller_of(self), layout_of(self).ranks)

    def interrupt(self) -> Future[list[int]]:
        """Raises `KeyboardInterrupt` in the remote functions now running. Gives their ranks."""
        return stacks.interrupt(controller_of(self), layout_of(self).ranks)

    def trace(self, path: str | os.PathLike[str]) -> Trace:
        """Writes a trace of a `with` or `async with` block, in a file that Perfetto opens."""
        return Trace(controller_of(self), layout_of(self).ranks, path)

    def restart(self) -> Future[None]:
        """Replaces this mesh's lost workers. Work that is issued from now on waits for them.

        What they held stays an error until it is overwritten whole.
        """
        if (capture := open_capture()) is not None:
            raise UsageError(f"restart() cannot be part of {capture.name}; call it afterwards")
        controller = controller_of(self)
        return controller.restart(layout_of(self).ranks, functools.partial(inventories, controller))

    def close(self) -> Future[None]:
        """Finishes queued work and stops all workers, even if this is a slice of the mesh.

        It raises a failure that nobody has seen.
        """
        return stop_workers(self, drain=True)

    def exit(self) -> None:
        """Does what `close()` does, and blocks until it is done."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        try:
            try:
                if raised is None:
                    self.close().result()
            finally:
                controller_of(self).meet_obligations().result()
        finally:
            stop_workers(self, drain=False).result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, raised: type[BaseException] | None, *_: object) -> None:
        try:
            try:
                if raised is None:
                    await self.close()
            finally:  # also if the task is cancelled while it closes
                if not (met := controller_of(self).meet_obligations()).done():
                    with anyio.CancelScope(shield=True):  # a second Ctrl-C still gets through
                        await met
        finally:
            # Not awaited: a cancelled task could not wait, and this takes milliseconds.
            stop_workers(self, drain=False).result()


def _contains(mesh: Mesh, other: Mesh) -> bool:
    return other is mesh or (
        world_of(other) is world_of(mesh)
        and set(layout_of(other).ranks) <= set(layout_of(mesh).ranks)
    )


def stop_workers(mesh: Mesh, *, drain: bool) -> Future[None]:
    """With `drain`, they first finish their work, and a failure that nobody has seen is raised."""
    stopped = controller_of(mesh).stop(drain=drain)
    world_of(mesh).closed()
    default = scope.default.mesh
    if default is not None and world_of(default) is world_of(mesh):
        scope.default.mesh = None
    activation.tidy()
    return stopped


def get_active_mesh() -> DeviceMesh | None:
    """The mesh on which new tensors are made, or `None` if they are local."""
    return cast(DeviceMesh | None, scope.active_mesh())


def desk_of(mesh: Mesh) -> Desk:
    return cast(Desk, controller_of(mesh).observer)


def facade_of(mesh: Mesh) -> DeviceMesh:
    """The same object, for those who got it from a package below and need all of its methods."""
    assert isinstance(mesh, DeviceMesh)
    return mesh
