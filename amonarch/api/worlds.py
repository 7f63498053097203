"""Gives a controller the classes that users hold."""

from __future__ import annotations

from collections.abc import Generator
from typing import Self

from amonarch.api.mesh import DeviceMesh, facade_of
from amonarch.api.stream import Stream
from amonarch.api.tensor import Tensor
from amonarch.controller.backend import Backend
from amonarch.debugger.desk import Desk
from amonarch.dispatch import host_reads, nans
from amonarch.dispatch.optimizers import choose_lists_to_step
from amonarch.fake_cuda.handle import StandInHandle
from amonarch.handles import scope
from amonarch.handles.handle import OpaqueHandle
from amonarch.handles.mesh import Facades, StandIns, World
from amonarch.movement.fetch import ready
from amonarch.recording.torch_compile import run_torch_compile_eagerly
from amonarch.sharding.ops.routes import run_global
from amonarch.shipping.custom_ops import teach_cloudpickle
from amonarch.torch_compat.modules import allow_foreach
from amonarch.torch_compat.patches import Patch, after_fork
from amonarch.torch_compat.views import tie_where_no_hook_is_called


class StandInTensor(StandInHandle, Tensor):  # type: ignore[misc]
    """A `Tensor` on a GPU that this process cannot see."""


class AwaitableOpaque(OpaqueHandle):
    def __await__(self) -> Generator[object, None, Self]:
        return ready(self).__await__()


_allow_foreach = Patch.FOREACH.once(allow_foreach)


def whole_mesh(controller: Backend, device: str, stand_ins: StandIns | None) -> DeviceMesh:
    """All of the controller's workers, which have a `device` of this type."""
    Desk(controller)
    tensor = Tensor if stand_ins is None else StandInTensor
    _allow_foreach(tensor)
    choose_lists_to_step()
    after_fork(scope.forget_after_fork)
    host_reads.install()
    tie_where_no_hook_is_called()
    nans.follow_anomaly_mode()
    run_torch_compile_eagerly()
    teach_cloudpickle()
    facades = Facades(DeviceMesh, Stream, tensor, AwaitableOpaque, run_global)
    return facade_of(World(controller, device, facades, stand_ins).mesh(controller.layout))
