"""Torch's private names around `torch.compile`, and what keeps its tracer off remote tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch

from amonarch.torch_compat.dispatcher import Function
from amonarch.torch_compat.patches import Patch

#: The function behind `torch._check_tensor_all`, as its owner and name.
CHECK_TENSOR = (torch, "_check_tensor_all_with")


@Patch.DYNAMO.once
def keep_compiler_out(is_remote: Callable[[FrameType], bool]) -> None:
    """Makes `torch.compile` run each frame that `is_remote` as it is, with all that it calls."""

    def compile_after_patching(compile: Function, *args: object, **kwargs: object) -> object:
        _skip_frames(is_remote)
        return compile(*args, **kwargs)

    if "torch._dynamo" in sys.modules:
        _skip_frames(is_remote)
    else:  # which takes seconds to import
        Patch.DYNAMO.wrap(torch, "compile", compile_after_patching)


@Patch.DYNAMO.once
def _skip_frames(is_remote: Callable[[FrameType], bool]) -> None:
    from torch._dynamo import convert_frame, types
    from torch._dynamo.variables.builder import VariableBuilder

    frames: Any = torch._C._dynamo.eval_frame
    skip = types.FrameExecStrategy(types.FrameAction.SKIP, types.FrameAction.SKIP)

    def convert(original: Function, wrapper: object, frame: FrameType, *rest: object) -> object:
        if not is_remote(frame):
            return original(wrapper, frame, *rest)
        # With `fullgraph=True`, later releases refuse a call in which no frame was compiled.
        if set_count := getattr(frames, "set_fullgraph_compiled_frame_count", None):
            count = set_count(-1)
            set_count(count + (count >= 0))
        return types.ConvertFrameReturn(frame_exec_strategy=skip, apply_to_code=False)

    def build(original: Function, builder: object, value: object) -> object:
        """For a remote tensor that shows only once a frame is being traced."""
        if isinstance(value, torch.Tensor) and type(value).__module__.startswith("amonarch"):
            raise convert_frame.exc.SkipFrame("it uses a tensor of amonarch")
        return original(builder, value)

    Patch.DYNAMO.wrap(convert_frame.CatchErrorsWrapper, "__call__", convert)
    Patch.DYNAMO.wrap(VariableBuilder, "__call__", build)


def compile_graph(
    function: Function, examples: Sequence[torch.Tensor]
) -> Callable[..., Sequence[torch.Tensor]]:
    """`torch.compile`'s default backend. Shapes are fixed, so its bytecode guards are left out."""
    from torch._inductor import compile as inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch.no_grad():
        graph = make_fx(function, tracing_mode="fake")(*examples)
        return inductor(graph, list(examples))
