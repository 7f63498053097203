"""A mesh that is starting."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any

from amonarch.controller.future import on_settled
from amonarch.controller.shell import Shell
from amonarch.tensors.mesh import DeviceMesh, World

#: Told of each mesh that was started with a bare `await`, so that no block will close it.
observers: list[Callable[[DeviceMesh], None]] = []


class Opening:
    """Use it with `async with`, `await` or `with`. Workers start at that point."""

    def __init__(self, shell: Shell, device: str) -> None:
        self._shell = shell
        world = World(shell.controller, device)
        self._mesh = world.mesh(shell.controller.layout)
        on_settled(shell.started, world.desk.open)

    def __await__(self) -> Generator[Any, None, DeviceMesh]:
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

    async def __aexit__(self, *raised: Any) -> None:
        await self._mesh.__aexit__(*raised)

    def __enter__(self) -> DeviceMesh:
        self._shell.start()
        try:
            self._shell.started.result()
        except BaseException:
            self._shell.stop(drain=False).result()
            raise
        return self._mesh

    def __exit__(self, *raised: Any) -> None:
        self._mesh.__exit__(*raised)
