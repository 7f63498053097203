"""Local tensors near remote ones: which may join an op, and whose code keeps its own local."""

from __future__ import annotations

import inspect
import os
import sys
from types import CodeType, FrameType

import torch

from amonarch.dispatch.arguments import Arguments
from amonarch.dispatch.traits import Traits
from amonarch.errors import LocalTensor, UsageError
from amonarch.handles.handle import Handle, place_of
from amonarch.movement.fetch import agreed_value
from amonarch.movement.upload import upload
from amonarch.protocol.metadata import check_plain
from amonarch.shipping import trees
from amonarch.torch_compat.dispatcher import Args, Kwargs

PACKING_CODE = torch.nn.utils.rnn.__file__
#: Every optimizer's step is called from here.
_STEPPING_CODE = inspect.getfile(torch.optim.Optimizer)
_OPTIMIZERS_CODE = os.path.dirname(_STEPPING_CODE)


def called_from(files: str | tuple[str, ...], since: CodeType | None = None) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not since:
        if frame.f_code.co_filename.startswith(files):
            return True
        frame = frame.f_back
    return False


def frame_running(code: CodeType) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame


def is_added_to_counters(constant: object) -> bool:
    """An optimizer's 1 stays local, so that it can join counters on any mesh."""
    if not isinstance(constant, torch.Tensor) or constant.dim() or not constant.is_cpu:
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_code.co_filename.startswith(_OPTIMIZERS_CODE):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name.startswith("_multi_tensor_")


def updates_local_counters(traits: Traits, args: Args, kwargs: Kwargs) -> bool:
    """Whether the op writes counters that an optimizer made outside `activate()`."""
    written = args[0] if traits.writes == {"self"} else ()
    return (
        not all(isinstance(tensor, Handle) for tensor in trees.find([written], torch.Tensor))
        and not any(tensor.dim() for tensor in trees.find((args, kwargs), torch.Tensor))
        and called_from(_STEPPING_CODE)
    )


def update_counters(traits: Traits, args: Args, kwargs: Kwargs) -> object:
    """Other counters, or the number that is added to them, are on the mesh."""
    if trees.find([args[0]], Handle):
        for at in range(len(args[0])):  # type: ignore[arg-type]
            traits.op(*[[arg[at]] if isinstance(arg, list) else arg for arg in args], **kwargs)
        return None
    what = "updating an optimizer's local counter"
    args, kwargs = trees.replace((args, kwargs), Handle, lambda h: agreed_value(h, what))
    return traits.op(*args, **kwargs)


def upload_locals(
    traits: Traits, args: Args, kwargs: Kwargs, neighbour: Handle
) -> tuple[Args, Kwargs]:
    """Torch's rule for CPU tensors in a CUDA op: scalars and indices go by value."""
    bound = dict(zip(traits.names, args, strict=False)) | dict(kwargs)
    for name, value in bound.items():
        for leaf in value if isinstance(value, list | tuple) else (value,):
            _check_by_value(traits, name, leaf)

    place = place_of(neighbour)

    def send(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, Handle):
            return tensor
        return upload(place, tensor, "cpu" if tensor.is_cpu else place.mesh.device.type)

    return trees.replace((args, kwargs), torch.Tensor, send)


def _check_by_value(traits: Traits, name: str, value: object) -> None:
    label = f"argument {name!r} of {traits.label}"
    if isinstance(value, Handle):
        return
    if not isinstance(value, torch.Tensor):
        if Arguments(traits, (), {name: value}).foreign:
            raise UsageError(
                f"{label} is a {type(value).__name__}, which cannot be sent to the workers; "
                "call this op inside a remote function"
            )
        return
    check_plain(value)
    if name in traits.writes:
        raise LocalTensor(
            f"{label} is a local tensor, and a remote value cannot be written into it; upload it "
            "with distribute(), or bring the value here with fetch_shard()"
        )
    needs_upload = value.dim() and name not in traits.by_value
    # Torch's helpers for packed sequences mix their own index tensors with the user's.
    if value.is_meta or (needs_upload and not called_from(PACKING_CODE)):
        raise LocalTensor(
            f"{label} is a local tensor of shape {tuple(value.shape)} among remote ones; upload "
            "it with distribute(tensor, mesh), or make it inside mesh.activate(). To compute "
            "locally instead, make the others inside `with no_mesh.activate():`"
        )


MOVES = frozenset({torch.Tensor.to, torch.Tensor.cuda})
