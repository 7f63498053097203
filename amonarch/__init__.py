"""One async Python program drives PyTorch on many devices.

The names in `__all__` are the public API. Submodules are internal.
"""

from amonarch.api.mesh import DeviceMesh, get_active_mesh
from amonarch.api.mock_cuda import mock_cuda
from amonarch.api.pipe import Pipe, create_pipe, remote_generator
from amonarch.api.stream import Stream, get_active_stream
from amonarch.api.tensor import Tensor
from amonarch.checkpoint.loading import load
from amonarch.checkpoint.saving import save
from amonarch.controller.future import Future
from amonarch.debugger.api import Debugger
from amonarch.debugger.sessions import DebugSession
from amonarch.debugger.status.survey import MeshStatus, RankStatus
from amonarch.debugger.status.watch import Watch
from amonarch.dispatch.activation import no_mesh, set_default_mesh
from amonarch.errors import (
    AmonarchError,
    Borrowed,
    CheckpointError,
    Deadlock,
    Dropped,
    LocalTensor,
    MeshClosed,
    MutatingBorrow,
    NoValues,
    RanksDisagree,
    RemoteException,
    RequiresGrad,
    UsageError,
    WorkerLost,
    WouldDeadlock,
    WrongMesh,
    WrongStream,
)
from amonarch.functions.decorator import remote
from amonarch.functions.process_groups import ProcessGroup
from amonarch.functions.remote import Remote
from amonarch.launch.listening import listen_mesh
from amonarch.launch.local import local_mesh
from amonarch.launch.ray import ray_mesh
from amonarch.launch.slurm import slurm_mesh
from amonarch.models.copying import copy_weights
from amonarch.models.exporting import save_pretrained
from amonarch.models.parallelize import from_pretrained, parallelize
from amonarch.movement.borrow import Borrow
from amonarch.movement.collectives import reduce, reduce_
from amonarch.movement.fetch import fetch, fetch_all, fetch_shard, inspect, ready
from amonarch.movement.traffic import Communication, Traffic
from amonarch.movement.transfers import MeshSlice, slice_mesh, to_mesh
from amonarch.movement.upload import distribute
from amonarch.notebook import Shard, Shards, load_ipython_extension, show
from amonarch.protocol.versions import VERSION
from amonarch.recording.api import compile
from amonarch.recording.coalescing import coalescing
from amonarch.recording.compiled import Compiled
from amonarch.sharding.placing import assemble, local, shard
from amonarch.shipping.opaque import OpaqueRef
from amonarch.simulator.api import Hardware, Report, Simulator, Workload
from amonarch.simulator.model.work import OpWork
from amonarch.simulator.reports.outcome import MemoryHolder, RankReport, StreamReport

__version__ = VERSION

__all__ = [
    "AmonarchError",
    "Borrow",
    "Borrowed",
    "CheckpointError",
    "Communication",
    "Compiled",
    "Deadlock",
    "DebugSession",
    "Debugger",
    "DeviceMesh",
    "Dropped",
    "Future",
    "Hardware",
    "LocalTensor",
    "MemoryHolder",
    "MeshClosed",
    "MeshSlice",
    "MeshStatus",
    "MutatingBorrow",
    "NoValues",
    "OpWork",
    "OpaqueRef",
    "Pipe",
    "ProcessGroup",
    "RankReport",
    "RankStatus",
    "RanksDisagree",
    "Remote",
    "RemoteException",
    "Report",
    "RequiresGrad",
    "Shard",
    "Shards",
    "Simulator",
    "Stream",
    "StreamReport",
    "Tensor",
    "Traffic",
    "UsageError",
    "Watch",
    "WorkerLost",
    "Workload",
    "WouldDeadlock",
    "WrongMesh",
    "WrongStream",
    "assemble",
    "coalescing",
    "compile",
    "copy_weights",
    "create_pipe",
    "distribute",
    "fetch",
    "fetch_all",
    "fetch_shard",
    "from_pretrained",
    "get_active_mesh",
    "get_active_stream",
    "inspect",
    "listen_mesh",
    "load",
    "load_ipython_extension",
    "local",
    "local_mesh",
    "mock_cuda",
    "no_mesh",
    "parallelize",
    "ray_mesh",
    "ready",
    "reduce",
    "reduce_",
    "remote",
    "remote_generator",
    "save",
    "save_pretrained",
    "set_default_mesh",
    "shard",
    "show",
    "slice_mesh",
    "slurm_mesh",
    "to_mesh",
]
