"""What an autograd graph keeps alive, which Python's collector cannot see."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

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


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str] | None:
    if not issubclass(kind, Node):
        return None
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
