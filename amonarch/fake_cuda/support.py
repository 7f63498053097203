"""What must change in torch for stand-ins to work. Nothing does until the first one is needed."""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from amonarch.dispatch.optimizers import keep_counters_on_mesh
from amonarch.fake_cuda import autocast, devices, kernels
from amonarch.fake_cuda.fakes import StandInFakeMode, rewriting
from amonarch.fake_cuda.handle import StandInHome
from amonarch.handles import fakes, scope
from amonarch.handles.handle import Handle
from amonarch.handles.mesh import Mesh, StandIns, world_of
from amonarch.movement.upload import distribute
from amonarch.protocol.metadata import STAND_IN
from amonarch.torch_compat.cuda import CUDA_START, GROUP_BY_DEVICE, TRUNCATED_NORMAL
from amonarch.torch_compat.dispatcher import Function
from amonarch.torch_compat.modules import MODULE_APPLY, module_tables
from amonarch.torch_compat.patches import Patch

Convert = Callable[[torch.Tensor], torch.Tensor]

#: For tests: use the stand-in even where there is a GPU.
forced = False

#: Libraries choose kernels by these, as transformers does for a mixture of experts.
_H100 = types.SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)

_lock = threading.Lock()
_users = 0


class CudaStandIns:
    home = staticmethod(StandInHome)
    decompose = staticmethod(kernels.decompose)


def stand_ins_for(device: str) -> StandIns | None:
    """`None` if torch can make a new world's handles as they are."""
    if device != "cuda":
        return None
    if torch.cuda.is_available() and not forced:
        keep_counters_on_mesh()
        return None
    _acquire()  # for good: a handle may outlive its mesh
    return CudaStandIns()


@contextlib.contextmanager
def supported() -> Iterator[None]:
    """Beside a real GPU the changes are undone afterwards, since they slow its autocast."""
    global _users
    _acquire()
    try:
        yield
    finally:
        with _lock:
            _users -= torch.cuda.is_available()
            if not _users:
                Patch.STAND_INS.undo()


def _acquire() -> None:
    global _users
    with _lock:
        _users += 1
        _install()


@Patch.STAND_INS.once
def _install() -> None:
    keep_counters_on_mesh()
    patch = Patch.STAND_INS
    autocast.register(patch)
    kernels.register(patch, "AutogradMeta")
    patch.wrap(torch, "clear_autocast_cache", _clear_autocast_cache)
    patch.wrap(*GROUP_BY_DEVICE, _group_by_device)
    patch.wrap(*TRUNCATED_NORMAL, _truncated_normal)
    patch.wrap(nn.Module, "cuda", _module_cuda)
    patch.wrap(nn.Module, "to", _module_to)
    patch.wrap(nn.Module, "to_empty", _module_to_empty)
    if not torch.cuda.is_available():
        _pose_as_gpu()


@Patch.NO_GPU.once
def _pose_as_gpu() -> None:
    kernels.register(Patch.NO_GPU, "AutogradCUDA")  # for propagators' tensors
    fakes.use_fake_mode(StandInFakeMode, rewriting)
    wrap = Patch.NO_GPU.wrap
    wrap(*MODULE_APPLY, _convert_fake_module)
    wrap(*CUDA_START, lambda start: None if devices.thread.intercepting else start())
    wrap(torch.cuda.amp.common, "amp_definitely_not_available", lambda _: False)
    wrap(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    wrap(torch.cuda, "current_device", lambda _: 0)
    wrap(torch.cuda, "get_device_properties", lambda *_, **__: _H100)
    wrap(torch.cuda, "synchronize", lambda *_, **__: None)  # no work is on a GPU here


def _clear_autocast_cache(clear: Function) -> None:
    autocast.forget_casts()
    clear()


def _group_by_device(
    group: Callable[..., Mapping[tuple[torch.device, torch.dtype], object]],
    *args: object,
    **kwargs: object,
) -> object:
    """Optimizers and gradient clipping choose their multi-tensor ops by these keys."""
    return {
        (torch.device("cuda", 0) if device == STAND_IN else device, dtype): members
        for (device, dtype), members in group(*args, **kwargs).items()
    }


def _truncated_normal(
    by_rejection: Function, tensor: torch.Tensor, *args: object, **kwargs: object
) -> object:
    sample: Function = kernels.truncated_normal if kernels.stands_in(tensor) else by_rejection
    return sample(tensor, *args, **kwargs)


def _convert_fake_module(
    apply: Function, module: nn.Module, fn: Convert, recurse: bool = True
) -> object:
    """Torch would swap fake parameters' contents, which their mode's weak references forbid."""
    if not fakes.in_fake_mode():
        return apply(module, fn, recurse)
    return _replace_tensors(module, fn, recurse)


def _replace_tensors(module: nn.Module, fn: Convert, recurse: bool) -> nn.Module:
    converted: dict[torch.Tensor, torch.Tensor] = {}
    for part in module.modules() if recurse else [module]:
        for table in module_tables(part)[:2]:
            for name, old in table.items():
                if old is not None and old not in converted:
                    new = fn(old.detach())
                    is_parameter = isinstance(old, nn.Parameter)
                    converted[old] = nn.Parameter(new, old.requires_grad) if is_parameter else new
                table[name] = converted.get(old)
    return module


def _module_cuda(cuda: Function, module: nn.Module, *args: object, **kwargs: object) -> object:
    _upload_if_local(module)
    return cuda(module, *args, **kwargs)


def _module_to(to: Function, module: nn.Module, *args: object, **kwargs: object) -> object:
    if devices.moves_to_gpu(args, kwargs):
        _upload_if_local(module)
    return to(module, *args, **kwargs)


def _module_to_empty(
    to_empty: Function, module: nn.Module, *, device: object, recurse: bool = True
) -> object:
    if devices.names_gpu(device) and _mesh_to_move_to(module) is not None:
        return _replace_tensors(module, lambda old: torch.empty_like(old, device=device), recurse)
    return to_empty(module, device=device, recurse=recurse)


def _upload_if_local(module: nn.Module) -> None:
    if (mesh := _mesh_to_move_to(module)) is not None:
        distribute(module, mesh)


def _mesh_to_move_to(module: nn.Module) -> Mesh | None:
    """For a module with local tensors, which cannot become handles in place as torch would wish."""
    mesh, tensors = scope.mesh_for_factories(), (*module.parameters(), *module.buffers())
    if mesh is None or world_of(mesh).stand_ins is None or fakes.in_fake_mode():
        return None
    return None if all(isinstance(tensor, Handle) for tensor in tensors) else mesh
