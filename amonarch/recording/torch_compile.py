"""`torch.compile` has nothing to compile where tensors have no data, so there it runs eagerly."""

from __future__ import annotations

import types

from amonarch.dispatch.intercept import MESH_MODE
from amonarch.handles.handle import HANDLE_TYPES, Handle
from amonarch.shipping import trees
from amonarch.torch_compat.compiler import keep_compiler_out
from amonarch.torch_compat.dispatcher import count_function_modes, function_mode_at


def run_torch_compile_eagerly() -> None:
    keep_compiler_out(_is_remote)


def _is_remote(frame: types.FrameType) -> bool:
    """Whether it is amonarch's own, may make tensors on a mesh, or can reach one that is there."""
    if str(frame.f_globals.get("__name__")).partition(".")[0] == "amonarch":
        return True
    if any(function_mode_at(at) is MESH_MODE for at in range(count_function_modes())):
        return True
    values = [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
    return not HANDLE_TYPES.isdisjoint(map(type, values)) or bool(trees.find(values, Handle))
