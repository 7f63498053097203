"""What an autograd graph keeps alive unseen by Python's collector, and CUDA graphs' loose ends."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch
from torch.autograd.graph import Node


def is_node(value: object) -> bool:
    kind: type = type(value)
    return _saved_names(kind) is not None


def parts_of_node(node: Node) -> Iterator[object]:
    """The nodes before it, its leaf, and what it has saved. No hook runs, and none recomputes."""
    with contextlib.suppress(RuntimeError):  # a custom function's node may have been freed
        yield from (earlier for earlier, _ in node.next_functions)
    yield getattr(node, "variable", None)
    for name in _saved_names(type(node)) or ():
        with contextlib.suppress(RuntimeError):  # backward has freed it
            saved = getattr(node, name)
            yield from [one.data for one in (saved if isinstance(saved, tuple) else (saved,))]


def enlist_generators(graph: torch.cuda.CUDAGraph, generators: Iterable[torch.Generator]) -> None:
    """Before a capture that draws from them. Later releases find them, and warn of this call."""
    for generator in generators if torch.__version__ < (2, 14) else ():  # type: ignore[operator]
        graph.register_generator_state(generator)


def abandon_capture(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    """If CUDA has spoiled the capture, torch raises before it takes the stream off the pool."""
    try:
        graph.capture_end()
    except RuntimeError:
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str] | None:
    if not issubclass(kind, Node):
        return None
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
