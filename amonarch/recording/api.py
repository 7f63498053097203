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

    It is also a decorator, bare or with options. The arguments and results of a compiled module may
    require grad, and those of a function may not.

    A change to any of these makes a new recording, and the last 64 recordings are kept:

    - The globals, captured variables, defaults and attributes that the body reads, in your code or
      in libraries. That covers `training`, a model's configuration, hooks, replaced functions,
      `os.environ` and a logger's level.
    - An item or the length of a container, if the body looks at no more. Otherwise, its contents.
    - The values of the local tensors and numpy arrays that it reads, which each call compares.
    - Which tensors on the mesh it captures, with their `requires_grad` and hooks. After
      `p.data = x`, `p` counts as another tensor.
    - The arguments of the remote functions that it calls, and the variables that they name.
    - The shape, strides, dtype, device, mesh and stream of tensor arguments, and what each aliases.
      A row at another offset, or a borrowed tensor, reuses the recording.
    - Other arguments. Numbers, containers and dataclasses count by value, and other objects by
      identity and by what the body reads of them.
    - Grad mode, autocast, torch's settings, the active mesh and stream, and `vary_rng`.

    Reads are found with `sys.settrace`, and from Python 3.12 on with `sys.monitoring` too. A
    debugger or a coverage tool still gets its events. After a `breakpoint()` in the body, the rest
    of that run cannot be followed, so its recording is used only once. C code is not followed, so a
    C function is judged by its arguments:

    - Given containers, arrays or tensors, it reads all of their contents and nothing else.
    - Given only numbers and strings, it is asked again before each replay if its name starts with
      `get`, `is` or `current_`, as `torch.get_num_threads` does. Any other such function makes the
      body run eagerly, unless it is Python's, numpy's or torch's.
    - Given an object whose state is hidden in C, it makes the body run eagerly.

    Args:
        warmup: This many first calls run eagerly, and do so again if an optimizer loses its state.
            Even with none, a call in which an optimizer makes its state is undone and run eagerly.
        verify: The first reuse records once more. If the ops differ because a variable changed, a
            `RuntimeError` shows both lines and the variable, since such a function would probably
            never be reused. A change of the arguments, or of a model's tensors or `training` flag,
            does not raise.
        backend: "inductor" fuses runs of pure ops with torch's compiler, and needs a C++ compiler.
            A run ends at a collective, a remote function, a random op, a write to a tensor from
            outside it, or an op on integers, since a bad index in a fused kernel would abort the
            worker. If a run cannot be compiled, the worker says so and runs it unfused.
            "cudagraphs" captures the whole step as one CUDA graph.
    """
    if fn is None:
        return functools.partial(compile, verify=verify, warmup=warmup, backend=backend)
    if isinstance(fn, nn.Module):
        return compile_module(fn, verify, warmup, backend)
    return Compiled(fn, verify, warmup, backend)
