"""A mesh that is starting."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING

from amonarch.api.mesh import DeviceMesh, desk_of
from amonarch.api.worlds import whole_mesh
from amonarch.controller.launcher import Launcher
from amonarch.controller.shell.loop import Shell
from amonarch.fake_cuda.support import stand_ins_for
from amonarch.launch.options import Options
from amonarch.protocol.geometry import Layout

#: Told of each mesh that was started with a bare `await`, so that no block will close it.
observers: list[Callable[[DeviceMesh], None]] = []
#: Called as any mesh is about to be started.
preparations: list[Callable[[], object]] = []


class Opening:
    """Use it with `async with`, `await` or `with`. Workers start at that point.

    `address` is where workers on other hosts connect.
    """

    def __init__(
        self, layout: Layout, launcher: Launcher, options: Options, address: str | None = None
    ) -> None:
        for prepare in preparations:
            prepare()
        self.address = address
        self._launcher = launcher
        timeouts = options.lost_after, options.stall_after, options.start_timeout
        self._shell = Shell(layout, launcher, *timeouts)

    @functools.cached_property
    def _mesh(self) -> DeviceMesh:
        """Made once the workers are there, since they decide the device."""
        device = self._launcher.device
        mesh = whole_mesh(self._shell.controller, device, stand_ins_for(device))
        desk_of(mesh).open()
        return mesh

    if not TYPE_CHECKING:  # or any attribute would pass

        def __getattr__(self, name):
            raise AttributeError(
                f"this mesh has not started, so it has no {name!r}; await it, or use it in "
                "`async with` or `with`"
            )

    def __await__(self) -> Generator[object, None, DeviceMesh]:
        mesh = yield from self.__aenter__().__await__()
        for observer in observers:
            observer(mesh)
        return mesh

    async def __aenter__(self) -> DeviceMesh:
        self._shell.start()
        try:
            await self._shell.started
        except BaseException:
            self._shell.stop(drain=False).result()
            raise
        return self._mesh

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._mesh.__aexit__(kind)

    def __enter__(self) -> DeviceMesh:
        self._shell.start()
        try:
            self._shell.started.result()
        except BaseException:
            self._shell.stop(drain=False).result()
            raise
        return self._mesh

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._mesh.__exit__(kind)
