"""Streams: ordered queues that run side by side on every worker."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

import torch

from amonarch.handles import scope
from amonarch.handles.streams import NamedStream
from amonarch.movement.borrow import Borrow, lend

if TYPE_CHECKING:
    from amonarch.api.tensor import Tensor


class Stream(NamedStream):
    """An ordered queue on every worker. A name stands for one stream, wherever it is made."""

    @contextlib.contextmanager
    def activate(self) -> Iterator[Self]:
        """Inside, this task's work goes on this stream."""
        with scope.changed(stream=self.name, backward_chose_stream=scope.current().backward):
            yield self

    def borrow(self, tensor: torch.Tensor, mutable: bool = False) -> tuple[Tensor, Borrow]:
        """Lends `tensor` to this stream.

        Until the borrow is dropped, both streams may read it and neither may write it. With
        `mutable`, this stream alone may touch it. The same goes for its aliases.
        """
        return lend(tensor, self.name, bool(mutable))


_MAIN = Stream("main")  # which is never retired


def get_active_stream() -> Stream:
    return Stream(scope.current().stream)
