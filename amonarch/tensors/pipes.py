"""Pipes: a process beside each worker, which feeds it data or takes data from it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from amonarch.controller.future import Future, settle
from amonarch.controller.outbox import Entry
from amonarch.controller.refs import Ref
from amonarch.controller.sites import Site, caller, describe, origin_of
from amonarch.errors import NoValues, UsageError
from amonarch.protocol.commands import (
    ClosePipe,
    Collect,
    Fetch,
    OpenPipe,
    PipeClaim,
    PipeSend,
    Promise,
)
from amonarch.protocol.objects import fill
from amonarch.tensors.calls import definition_of, pickled, unbundled
from amonarch.tensors.capture import Step, open_capture, refuse_read
from amonarch.tensors.fetch import disagreement
from amonarch.tensors.issue import check_access, common_place, submit
from amonarch.tensors.pipe_propagation import PipePropagator
from amonarch.tensors.place import Handle, OpaqueHandle, Place, wrap
from amonarch.tensors.remote import Remote, active_place
from amonarch.tensors.rng import draw_seed

if TYPE_CHECKING:
    from amonarch.tensors.mesh import DeviceMesh
    from amonarch.tensors.stream import Stream


P = ParamSpec("P")


class Pipe:
    """The controller's end of a pipe. Make one with `create_pipe`."""

    def __init__(
        self, fn: Remote[Any, Any], args: Any, kwargs: dict[str, Any], max_messages: int
    ) -> None:
        if type(max_messages) is not int or max_messages < 1:
            raise ValueError(f"max_messages must be a positive integer, not {max_messages!r}")
        if open_capture() is not None:
            raise UsageError("a pipe starts processes, so create it outside the block")
        self._name = name = fn.name
        function, captured = pickled(f"the function {name}", fn.fn)
        arguments, handles = pickled(f"the arguments of {name}", (args, kwargs))
        if captured:
            raise UsageError(f"{name} holds remote tensors; pass them to it as arguments")
        self._place = place = active_place(name)
        self._handle = OpaqueHandle(place.new_ref())
        self._closed = False
        self._unread: tuple[Promise | None, Ref, Any] | None = None
        self._propagator: PipePropagator | None = None
        reads = [definition_of(place, name, function), *self._checked(handles)[1:]]
        if callable(fn.propagate) or fn.propagate == "mocked":
            propagator: Any = fn.fn if fn.propagate == "mocked" else fn.propagate
            self._propagator = PipePropagator(place, propagator, arguments, handles)
        command = OpenPipe(
            reads=tuple(ref.id for ref in reads),
            results=(self._handle._ref.id,),
            name=name,
            arguments=arguments,
            layout=place.layout,
            max_messages=max_messages,
            seed=draw_seed(),
            origin=origin_of(caller()),
        )
        submit(place.controller, [Step(place.lane, command, reads, nbytes=len(arguments))])

    def __repr__(self) -> str:
        return f"<Pipe {self._name} on {self.mesh}{', closed' * self._closed}>"

    def __reduce__(self) -> Any:
        raise UsageError("a pipe cannot be sent to a worker; pass what recv() gives")

    @property
    def mesh(self) -> DeviceMesh:
        return self._place.mesh

    @property
    def stream(self) -> Stream:
        return self._place.stream

    def send(self, tree: Any) -> None:
        """Gives each producer a copy of `tree`, with its own rank's values for the handles."""
        skeleton, handles = pickled(f"the message for {self._name}", tree)
        reads = self._checked(handles)
        command = PipeSend(tuple(ref.id for ref in reads), skeleton)
        submit(
            self._place.controller, [Step(self._place.lane, command, reads, nbytes=len(skeleton))]
        )
        if self._propagator is not None:
            self._propagator.note_sent(skeleton, handles)

    def recv(self) -> Any:
        """The next message: with handles in it if the pipe has a propagator, else a `Future`.

        Past the end of the data, there is an `EOFError`.
        """
        promise, claim, future = self._next(answered=False)
        self._unread = None
        return future if promise is None else self._handles(promise, claim)

    def close(self) -> None:
        """Ends the producers, once they have read all that was sent."""
        if not (self._closed or self._place.controller.closed):
            ref = self._handle._ref
            submit(self._place.controller, [Step(self._place.lane, ClosePipe((ref.id,)), [ref])])
        self._closed = True

    def __enter__(self) -> Pipe:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Pipe:
        return self

    async def __anext__(self) -> Any:
        unread = None
        try:
            promise, claim, future = unread = self._next(answered=True)
            self._unread = None
            message = await future
        except _Ended:
            raise StopAsyncIteration from None
        except Exception:
            raise
        except BaseException:
            self._unread = unread  # a waiter that is cancelled leaves the message for the next
            raise
        return message if promise is None else self._handles(promise, claim)

    def _next(self, answered: bool) -> tuple[Promise | None, Ref, Any]:
        """Claims a message. The future gives it if there is no promise of its tensors."""
        refuse_read("reading a pipe")
        self._checked([])
        if self._unread is not None:
            return self._unread
        promise = None
        if self._propagator is not None and (promise := self._propagator.next_promise()) is None:
            raise _Ended(f"the propagator of the pipe {self._name} has ended")
        claim = self._place.new_ref()
        if self._place.controller.simulated:
            return self._next_simulated(promise, claim)
        if promise is None or not promise.slots:
            return (
                None,
                claim,
                self._ask(claim, functools.partial(unbundled, self._place, self._name)),
            )
        if answered:
            return promise, claim, self._ask(claim, lambda *_: None)
        submit(self._place.controller, [self._claim(claim)])
        return promise, claim, None

    def _next_simulated(self, promise: Promise | None, claim: Ref) -> tuple[Any, Ref, Any]:
        """No producer runs, so the propagator's word stands for it."""
        if promise is None:
            raise NoValues(
                f"a simulated mesh runs no producer, so the messages of {self._name} are unknown:"
                f"\n{describe(caller())}\nSay what they are with @remote_generator"
            )
        submit(self._place.controller, [self._claim(claim)])
        message = None if promise.slots else fill(promise.skeleton, ())
        future = self._place.controller.future(lambda _: message)
        settle(future, [])
        return promise if promise.slots else None, claim, future

    def _checked(self, handles: Sequence[Any]) -> list[Ref]:
        if self._closed:
            raise UsageError(f"the pipe {self._name} is closed; create another")
        if not all(isinstance(handle, Handle) for handle in handles):
            raise UsageError("a pipe's process is not the worker's, so only tensors can go to it")
        self._place.controller.check_not_lost(self._handle._ref, self._place.layout.ranks)
        names = ["the pipe", *["a tensor for the pipe"] * len(handles)]
        common_place([self._handle, *handles], names)
        check_access([self._handle, *handles], names)
        return [handle._ref for handle in (self._handle, *handles)]

    def _claim(self, claim: Ref) -> Step:
        pipe = self._handle._ref
        return Step(self._place.lane, PipeClaim((pipe.id,), (claim.id,)), [pipe], results=[claim])

    def _ask(self, claim: Ref, finish: Callable[[Ref, dict[int, Any]], Any]) -> Future[Any]:
        place = self._place
        ranks = place.layout.ranks

        def conclude(answers: list[dict[int, Any]]) -> Any:
            # Through `self`, so that a pipe which someone waits for is not collected.
            states = ["ended" if answers[0][rank][0] is None else "more data" for rank in ranks]
            for rank, state in zip(ranks, states, strict=True):
                if state != states[0]:
                    raise disagreement(place, rank, f"the pipe {self._name}", states[0], state)
            if states[0] == "ended":
                raise _Ended(f"the pipe {self._name} has ended")
            return finish(claim, answers[0])

        future = place.controller.future(conclude)
        fetch = Step(place.lane, Fetch((claim.id,), ranks), [claim])
        submit(place.controller, [self._claim(claim), fetch], future)
        return future

    def _handles(self, promise: Promise, claim: Ref) -> Any:
        """The stream waits for the message only when one of its tensors is first used."""
        place = self._place
        refs = [place.new_ref(slot.meta if slot else None) for slot in promise.slots]
        command = Collect((claim.id,), tuple(ref.id for ref in refs), self._name, promise)
        watchers = [weakref.ref(ref.shared_storage()) for ref in refs]
        collect = functools.partial(_collect, place, claim, command, watchers, caller())
        for ref in refs:
            ref.shared_storage().update(pending=collect)
        return fill(promise.skeleton, [wrap(ref) for ref in refs])


class _Ended(EOFError):
    pass


def _collect(place: Place, claim: Ref, command: Collect, watchers: list[Any], site: Site) -> None:
    with place.controller.room_for([place.lane]):
        storages = [watcher() for watcher in watchers]
        entries = [Entry(place.lane, command, site)]
        for ref, storage in zip(command.results, storages, strict=True):
            if storage is None or storage.dropped or ref not in storage.members:
                entries.append(Entry(place.lane, ref, site))
            if storage is not None:
                storage.update(pending=None)
        place.controller.submit(entries)


def create_pipe(fn: Any, *args: Any, max_messages: int = 50, **kwargs: Any) -> Pipe:
    """Runs `fn(pipe, *args, **kwargs)` in a process beside each worker of the active mesh.

    It sends with `pipe.send` or `yield`, at most `max_messages` ahead of the reader, and receives
    with `pipe.recv`.
    """
    function = fn if isinstance(fn, Remote) else Remote(fn, None, (), None)
    return Pipe(function, args, kwargs, max_messages)


def remote_generator(
    producer: Any, max_messages: int = 50
) -> Callable[[Callable[Concatenate[Any, P], Any]], Callable[P, Pipe]]:
    """Decorates a generator of shape-only messages into a factory of `producer`'s pipes."""

    def decorate(propagator: Callable[..., Any]) -> Callable[..., Pipe]:
        fn = Remote(producer.fn if isinstance(producer, Remote) else producer, propagator, (), None)

        @functools.wraps(propagator)
        def factory(*args: Any, **kwargs: Any) -> Pipe:
            return Pipe(fn, args, kwargs, max_messages)

        return factory

    return decorate
