"""Streams: ordered queues that run side by side on every worker."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from amonarch.handles import scope
from amonarch.movement.borrow import Borrow, lend

if TYPE_CHECKING:
    from amonarch.api.tensor import Tensor


class Stream:
    """An ordered queue on every worker. A name stands for one stream, wherever it is made."""

    name: str

    def __new__(cls, name: str) -> Stream:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a stream's name must be a non-empty string, not {name!r}")
        stream = super().__new__(cls)
        stream.name = name
        return _by_name.setdefault(name, stream)

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self.name,)

    # Two threads that make one name at once may each get an object.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"

    @contextlib.contextmanager
    def activate(self) -> Iterator[Stream]:
        """Inside, this task's work goes on this stream."""
        with scope.changed(stream=self.name, backward_chose_stream=scope.current().backward):
            yield self

    def borrow(self, tensor: torch.Tensor, mutable: bool = False) -> tuple[Tensor, Borrow]:
        """Lends `tensor` to this stream.

        Until the borrow is dropped, both streams may read it and neither may write it. With
        `mutable`, this stream alone may touch it. The same goes for its aliases.
        """
        return lend(tensor, self.name, bool(mutable))


_by_name: weakref.WeakValueDictionary[str, Stream] = weakref.WeakValueDictionary()
_MAIN = Stream("main")  # which is never retired


def is_held(name: str) -> bool:
    """Whether the program still has the `Stream`, and so is likely to use it again."""
    return name in _by_name


def get_active_stream() -> Stream:
    return Stream(scope.current().stream)
