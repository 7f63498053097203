"""`compile`, for a function or a module."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import overload

from torch import nn

from amonarch.recording.compiled import Compiled, P, T
from amonarch.recording.modules.twin import Model, compile_module


@overload
def compile(  # type: ignore[overload-overlap]
    fn: Model, *, verify: bool = True, warmup: int = 0, backend: str | None = None
) -> Model: ...
@overload
def compile(
    fn: Callable[P, T], *, verify: bool = True, warmup: int = 0, backend: str | None = None
) -> Compiled[P, T]: ...
@overload
def compile(
    *, verify: bool = True, warmup: int = 0, backend: str | None = None
) -> Callable[[Callable[P, T]], Compiled[P, T]]: ...
def compile(
    fn: Callable[P, T] | None = None,
    *,
    verify: bool = True,
    warmup: int = 0,
    backend: str | None = None,
) -> object:
    """Records a function once for each signature, and then replays it with one message. Given a
    module, it returns one with the same state whose forward and backward are each a replay.

    It is also a decorator. A change to the arguments' metadata, to torch's modes or to any Python
    state that the body reads makes a new recording. The last 64 are kept, and keep the tensors that
    they capture alive.

    Args:
        warmup: How many calls run eagerly at first, and again if an optimizer loses its state.
        verify: The first reuse records once more, and raises `RuntimeError` if the ops differ.
        backend: "inductor" fuses ops with torch's compiler, which may change their rounding and
            needs a C++ compiler. "cudagraphs" captures the whole step as one CUDA graph.
    """
    if fn is None:
        return functools.partial(compile, verify=verify, warmup=warmup, backend=backend)
    if isinstance(fn, nn.Module):
        return compile_module(fn, verify, warmup, backend)
    return Compiled(fn, verify, warmup, backend)
