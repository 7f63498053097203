"""The pipes that users hold, and the two ways to make one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from amonarch.api.mesh import DeviceMesh, facade_of
from amonarch.api.stream import Stream
from amonarch.functions.pipes import PipeEnd, place_of_pipe
from amonarch.functions.remote import Remote

P = ParamSpec("P")


class Pipe(PipeEnd):
    """The controller's end of a pipe. Make one with `create_pipe`."""

    @property
    def mesh(self) -> DeviceMesh:
        """Where its producers run."""
        return facade_of(place_of_pipe(self).mesh)

    @property
    def stream(self) -> Stream:
        """The stream that owns it."""
        return Stream(place_of_pipe(self).stream_name)


def create_pipe(
    fn: Callable[..., object] | str, *args: object, max_messages: int = 50, **kwargs: object
) -> Pipe:
    """Runs `fn(pipe, *args, **kwargs)` in a process beside each worker of the active mesh.

    It sends with `pipe.send` or `yield`, at most `max_messages` ahead of the reader, and receives
    with `pipe.recv`.
    """
    function = fn if isinstance(fn, Remote) else Remote(fn, None, (), None)
    return Pipe(function, args, kwargs, max_messages)


def remote_generator(
    producer: Callable[..., object] | str, max_messages: int = 50
) -> Callable[[Callable[Concatenate[Any, P], object]], Callable[P, Pipe]]:
    """Decorates a generator of shape-only messages into a factory of `producer`'s pipes."""

    def decorate(propagator: Callable[..., object]) -> Callable[..., Pipe]:
        fn = Remote(producer.fn if isinstance(producer, Remote) else producer, propagator, (), None)

        @functools.wraps(propagator)
        def factory(*args: object, **kwargs: object) -> Pipe:
            return Pipe(fn, args, kwargs, max_messages)

        return factory

    return decorate
