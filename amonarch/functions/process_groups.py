"""Handles for `torch.distributed` groups on the workers.

A group works in a function that was given it, or given an `OpaqueRef` that was made or mutated with
it. Its members wait for each other at the end of each such call.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

from amonarch.errors import UsageError, WrongMesh
from amonarch.handles.handle import OpaqueHandle
from amonarch.handles.mesh import Mesh, layout_of, world_of
from amonarch.handles.place import Place
from amonarch.handles.refs import Ref
from amonarch.protocol.commands import GroupSpec
from amonarch.protocol.geometry import Layout

if TYPE_CHECKING:
    # So that a remote function can annotate its parameter as what it receives.
    from torch.distributed import ProcessGroup as _OnWorkers

else:
    _OnWorkers = object


class ProcessGroup(_OnWorkers):
    """Pass it to a remote function, where it is each rank's `torch.distributed` group.

    `mesh` and `dims` are those that it was made from.
    """

    def __init__(self, mesh: Mesh, dims: tuple[str, ...]) -> None:
        self.mesh = mesh
        self.dims = dims

    def __repr__(self) -> str:
        return f"ProcessGroup({self.dims} of {self.mesh})"

    def __reduce__(self) -> NoReturn:
        raise UsageError("a process group can be passed to a remote function, and nowhere else")

    def __deepcopy__(self, memo: object) -> ProcessGroup:
        return self

    def size(self) -> int:
        """The number of ranks in each group."""
        return self.mesh.size(self.dims)

    def _handle_at(self, place: Place) -> GroupHandle:
        spec = GroupSpec(layout_of(self.mesh), self.dims)
        if spec not in place.groups or place.world is not world_of(self.mesh):
            if place.world is not world_of(self.mesh) or not _whole(spec, place.layout):
                raise WrongMesh(
                    f"the function runs on {place.mesh}, which does not hold whole groups of "
                    f"{self}; make the group from the mesh that the function runs on"
                )
            ref = place.define(spec)
            ref.signature = place.signature(None)
            place.groups[spec] = GroupHandle(ref, spec)
        handle: GroupHandle = place.groups[spec]
        return handle


class GroupHandle(OpaqueHandle):
    """A process group at one place."""

    def __init__(self, ref: Ref, spec: GroupSpec) -> None:
        super().__init__(ref)
        self.spec = spec
        self.size = spec.layout.size(spec.dims)


def _whole(spec: GroupSpec, layout: Layout) -> bool:
    ranks = set(layout.ranks)
    if not ranks.issubset(spec.layout.ranks):
        return False
    while ranks:
        group = spec.layout.group(next(iter(ranks)), spec.dims)
        if not ranks.issuperset(group):
            return False
        ranks.difference_update(group)
    return True
