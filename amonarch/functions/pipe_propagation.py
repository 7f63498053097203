"""Runs a pipe's propagator on shape-only tensors, for a promise of each message."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Sequence

import torch

from amonarch.errors import UsageError
from amonarch.functions.propagation import promise_of
from amonarch.handles.fakes import fake, fake_mode
from amonarch.handles.handle import Handle, meta_of
from amonarch.handles.place import Place
from amonarch.protocol.commands import Promise
from amonarch.protocol.metadata import Meta
from amonarch.shipping.objects import fill

_KEPT_SENDS = 4096


class _ShapePipe:
    """The pipe as its propagator sees it: shape-only copies of what was sent."""

    def __init__(self, place: Place) -> None:
        self.sizes = place.mesh.sizes
        self.ranks = dict.fromkeys(self.sizes, 0)
        self.sent: deque[tuple[bytes, list[Meta]]] = deque()
        self.overflowed = False

    def note(self, skeleton: bytes, handles: Sequence[Handle]) -> None:
        self.overflowed |= len(self.sent) >= _KEPT_SENDS
        if not self.overflowed:
            self.sent.append((skeleton, [meta_of(handle).dense() for handle in handles]))

    def recv(self) -> object:
        if not self.sent:
            raise UsageError(
                "the pipe's propagator reads a message that has not been sent, or one more than "
                f"{_KEPT_SENDS} sends back; call send() before the recv() that depends on it"
            )
        skeleton, metas = self.sent.popleft()
        return fill(skeleton, [fake(meta._replace(device="cpu")) for meta in metas])


class PipePropagator:
    def __init__(
        self, place: Place, propagator: object, arguments: bytes, handles: Sequence[Handle]
    ) -> None:
        pipe = _ShapePipe(place)
        self.note_sent = pipe.note
        with fake_mode():
            metas = (meta_of(handle).dense()._replace(device="cpu") for handle in handles)
            args, kwargs = fill(arguments, list(map(fake, metas)))
            if not inspect.isgeneratorfunction(propagator):
                raise TypeError("a pipe's propagator must be a generator that yields its messages")
            self._messages = propagator(pipe, *args, **kwargs)

    def next_promise(self) -> Promise | None:
        """`None` once the propagator has returned."""
        with fake_mode(), torch.no_grad():
            try:
                message = next(self._messages)
            except StopIteration:
                return None
            return promise_of(message, None, 0, "cpu")
