"""Closes the meshes that a cell has replaced.

Reference counts cannot tell: `Out`, old tensors and tracebacks all keep an old mesh referenced.
So this goes by what the user did, and by which variables hold the mesh itself.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from amonarch.api.mesh import DeviceMesh, facade_of, stop_workers
from amonarch.dispatch.activation import set_default_mesh
from amonarch.handles import scope
from amonarch.handles.mesh import controller_of, world_of

_DEFAULT = "the default mesh"  # a home like a variable, for a mesh that has no other
_SEARCHED_ITEMS = 1000
_REPLACED = (
    "this mesh was closed when a cell started another in its place. Run the cells that made this "
    "tensor or mesh again. To have both meshes, keep the first in a variable of its own"
)


@dataclass
class _CellsMesh:
    mesh: DeviceMesh
    #: What identifies the cell that started it: its source, and its id if it has one.
    cell: set[str] = field(default_factory=set)
    #: The variables in which that cell left the mesh, or views of it.
    homes: dict[str, DeviceMesh] = field(default_factory=dict)


class Meshes:
    """Those that cells have started and left open."""

    def __init__(self) -> None:
        self._old: list[_CellsMesh] = []
        self._new: list[_CellsMesh] = []

    def started(self, mesh: DeviceMesh) -> None:
        self._new.append(_CellsMesh(mesh))

    def open(self) -> list[DeviceMesh]:
        return [started.mesh for started in _still_open(self._old + self._new)]

    def cell_ended(self, cell: set[str], variables: dict[str, object]) -> None:
        new, self._new = _still_open(self._new), []
        meshes = {name: value for name, value in variables.items() if _is_mesh(value)}
        default = scope.default.mesh
        if default and not any(world_of(mesh) is world_of(default) for mesh in meshes.values()):
            meshes[_DEFAULT] = facade_of(default)
        for started in new:
            started.cell = cell
            started.homes = {
                n: m for n, m in meshes.items() if world_of(m) is world_of(started.mesh)
            }
        taken = {name: mesh for started in new for name, mesh in started.homes.items()}
        for old in _still_open(self._old) if new else ():
            again = bool(old.cell & cell)
            if (again or old.homes.keys() & taken) and not _is_kept(old, variables, again):
                _close(old, taken)
        self._old = _still_open(self._old) + new


def _is_mesh(value: object) -> TypeGuard[DeviceMesh]:
    return issubclass(type(value), DeviceMesh)  # `isinstance` would wake lazy proxies


def _still_open(meshes: list[_CellsMesh]) -> list[_CellsMesh]:
    return [started for started in meshes if controller_of(started.mesh).closed is None]


def _is_kept(old: _CellsMesh, variables: dict[str, object], same_cell: bool) -> bool:
    # When the same cell runs again, objects that later cells built on its mesh are merely stale.
    wanted = {id(mesh) for mesh in (old.mesh, *old.homes.values())}
    held = (item for value in variables.values() for item in _contents(value, not same_cell))
    return any(id(item) in wanted for item in held)


def _contents(value: Any, attributes: bool) -> Iterator[object]:
    yield value
    kind = type(value)
    if issubclass(kind, list | tuple | set | dict):
        if len(value) <= _SEARCHED_ITEMS:
            yield from list(value.values() if issubclass(kind, dict) else value)
    elif attributes and kind.__dictoffset__ and not str(kind.__module__).startswith("amonarch."):
        yield from list(object.__getattribute__(value, "__dict__").values())


def _close(old: _CellsMesh, taken: dict[str, DeviceMesh]) -> None:
    default, notice = scope.default.mesh, f"Closed the earlier {old.mesh}, which this cell replaces"
    controller_of(old.mesh).refuse_more(_REPLACED)
    try:
        controller_of(old.mesh).meet_obligations().result()  # its saves
    finally:
        stop_workers(old.mesh, drain=False).result()
    if default is not None and world_of(default) is world_of(old.mesh):
        heirs = [taken[name] for name, m in old.homes.items() if m is default and name in taken]
        set_default_mesh(heirs[0] if heirs else None)
        notice += "; the new one is the default" if heirs else "; there is now no default mesh"
    print(f"{notice}.", file=sys.stderr)
