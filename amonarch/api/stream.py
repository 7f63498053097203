"""Streams: ordered queues that run side by side on every worker."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

import torch

from amonarch.handles import scope
from amonarch.handles.streams import NamedStream
from amonarch.movement.borrow import Borrow, lend

if TYPE_CHECKING:
    from amonarch.api.tensor import Tensor

T = TypeVar("T")


class Stream(NamedStream):
    """An ordered queue on every worker. A name stands for one stream, wherever it is made."""

    @contextlib.contextmanager
    def activate(self) -> Iterator[Self]:
        """Inside, this task's work goes on this stream."""
        with scope.changed(stream=self.name, backward_chose_stream=scope.current().backward):
            yield self

    @overload
    def borrow(self, tensor: torch.Tensor, mutable: bool = False) -> tuple[Tensor, Borrow]: ...
    @overload
    def borrow(self, tensor: T, mutable: bool = False) -> tuple[T, Borrow]: ...
    def borrow(self, tensor: object, mutable: bool = False) -> tuple[Any, Borrow]:
        """Lends a tensor or an `OpaqueRef` to this stream, or all those in a module or a tree.

        It gives the same structure with handles for this stream, and copies no data. Until the
        borrow is dropped, both streams may read them and neither may write them. With `mutable`,
        this stream alone may touch them. The same goes for their aliases.
        """
        return lend(tensor, self.name, bool(mutable))


_MAIN = Stream("main")  # which is never retired


def get_active_stream() -> Stream:
    """The stream on which this task's work goes. The default is `main`."""
    return Stream(scope.current().stream)
