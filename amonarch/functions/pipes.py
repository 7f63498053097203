"""Pipes: a process beside each worker, which feeds it data or takes data from it."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy

from amonarch.controller.future import Future
from amonarch.controller.ledger import Answers
from amonarch.controller.outbox import Entry
from amonarch.controller.sites import Site, caller, origin_of
from amonarch.errors import UsageError
from amonarch.functions.calls import definition_of, unbundled
from amonarch.functions.packing import SLOT_TYPES, Cargo, Packer, pickled
from amonarch.functions.pipe_propagation import PipePropagator
from amonarch.functions.remote import Remote, active_place
from amonarch.functions.turns import Delivery, Turns
from amonarch.handles.capture import Step, open_capture, refuse_read
from amonarch.handles.handle import Handle, OpaqueHandle, ref_of, wrap
from amonarch.handles.issue import check_access, common_place, submit
from amonarch.handles.place import Place
from amonarch.handles.refs import Ref, Storage
from amonarch.handles.rng import draw_seed
from amonarch.handles.spread import Copies, Spread
from amonarch.movement.fetch import disagreement
from amonarch.movement.resharding import make_whole
from amonarch.protocol.commands import (
    ClosePipe,
    Collect,
    Fetch,
    OpenPipe,
    PipeClaim,
    PipeSend,
    Promise,
)
from amonarch.shipping.comparing import match
from amonarch.shipping.objects import fill

_ONLY_PARTS = (
    "Each rank's producer would take its part for the whole. Send the parts with local(tensor), "
    "or give every rank the whole with shard(tensor, mesh)"
)


class PipeEnd:
    """The controller's end of a pipe."""

    def __init__(
        self,
        fn: Remote[Any, Any],
        args: Sequence[object],
        kwargs: dict[str, object],
        max_messages: int,
    ) -> None:
        if type(max_messages) is not int or max_messages < 1:
            raise ValueError(f"max_messages must be a positive integer, not {max_messages!r}")
        if open_capture() is not None:
            raise UsageError("a pipe starts processes, so create it outside the block")
        self._name = name = fn.name
        packers = [Packer(SLOT_TYPES, for_call=False) for _ in range(2)]
        function, captured = pickled(f"the function {name}", fn.fn, packers[0])
        arguments, handles = pickled(f"the arguments of {name}", (args, kwargs), packers[1])
        if captured:
            raise UsageError(f"{name} holds remote tensors; pass them to it as arguments")
        self._place = place = active_place(name)
        self._handle = OpaqueHandle(place.new_ref())
        self._closed = False
        self._turns: Turns[object] = Turns()
        self._propagator: PipePropagator | None = None
        cargo = Cargo(fn.fn, packers, {})
        reads = [definition_of(place, name, function, cargo), *self._checked(handles)[1:]]
        if callable(propagator := fn.fn if fn.propagate == "mocked" else fn.propagate):
            self._propagator = PipePropagator(place, propagator, arguments, handles)
        command = OpenPipe(
            reads=tuple(ref.id for ref in reads),
            results=(ref_of(self._handle).id,),
            name=name,
            arguments=arguments,
            layout=place.layout,
            max_messages=max_messages,
            seed=draw_seed(),
            origin=origin_of(caller()),
        )
        submit(place.controller, [Step(place.lane, command, reads, nbytes=len(arguments))])

    def __repr__(self) -> str:
        return f"<Pipe {self._name} on {self._place.mesh}{', closed' * self._closed}>"

    def __reduce__(self) -> NoReturn:
        raise UsageError("a pipe cannot be sent to a worker; pass what recv() gives")

    def send(self, tree: object) -> None:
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

        Past the end of the data, there is an `EOFError`. A future that times out or is cancelled
        leaves its message for the next call, but one that you drop unread skips its message.
        """
        self._check_readable()
        with self._turns.asking:
            if (spare := self._turns.spare()) is None:
                promise = self._next_promise()
                if promise is not None and promise.slots:
                    claim = self._claim(self._place.new_ref())
                    return _handles(self._place, self._name, promise, claim)
                self._turns.add(self._ask(promise))
            elif spare.early is not None:
                self._turns.remove(spare)
                return spare.early()
            return self._turns.next(self._ask_next)

    def close(self) -> None:
        """Ends the producers, once they have read all that was sent."""
        if not (self._closed or self._place.controller.closed):
            ref = ref_of(self._handle)
            submit(self._place.controller, [Step(self._place.lane, ClosePipe((ref.id,)), [ref])])
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        self._check_readable()
        try:
            return await self._turns.next(self._ask_next)
        except _PipeEnded:
            raise StopAsyncIteration from None

    def _check_readable(self) -> None:
        refuse_read("reading a pipe")
        self._checked([])

    def _next_promise(self) -> Promise | None:
        if self._propagator is not None:
            if (promise := self._propagator.next_promise()) is None:
                raise _PipeEnded(f"the propagator of the pipe {self._name} has ended")
            return promise
        self._place.controller.check_runs(
            f"the messages of {self._name} are unknown until its producer runs",
            "Say what they are with @remote_generator",
        )
        return None

    def _ask_next(self) -> Delivery[object]:
        self._check_readable()
        return self._ask(self._next_promise())

    def _checked(self, handles: list[Any]) -> list[Ref]:
        if self._closed:
            raise UsageError(f"the pipe {self._name} is closed; create another")
        if not all(isinstance(handle, Handle) for handle in handles):
            raise UsageError("a pipe's process is not the worker's, so only tensors can go to it")
        self._place.controller.check_not_lost(ref_of(self._handle), self._place.layout.ranks)
        names = ["the pipe", *["a tensor for the pipe"] * len(handles)]
        common_place([self._handle, *handles], names)
        make_whole(handles, names[1:], (), _ONLY_PARTS)
        check_access([self._handle, *handles], names)
        return [ref_of(handle) for handle in (self._handle, *handles)]

    def _claim(self, claim: Ref, answer: Future[object] | None = None) -> Ref:
        """Claims the next message. `answer` hears from every rank once that has come."""
        place, pipe = self._place, ref_of(self._handle)
        steps = [Step(place.lane, PipeClaim((pipe.id,), (claim.id,)), [pipe], results=[claim])]
        if answer is not None and not answer.done():
            steps.append(Step(place.lane, Fetch((claim.id,), place.layout.ranks), [claim]))
        submit(place.controller, steps, answer)
        return claim

    def _ask(self, promise: Promise | None) -> Delivery[object]:
        # No closure may hold `self`, or a message that is left unread would keep the pipe open.
        place, name, claim = self._place, self._name, self._place.new_ref()
        forecast = promise and functools.partial(_handles, place, name, promise, claim)
        early = forecast if promise and promise.slots else None

        def conclude(answers: Answers) -> object:
            _check_more(place, name, answers[0])
            if early is not None and promise is not None:
                return early(_spreads(place, promise.skeleton, len(promise.slots), answers[0]))
            skeleton, metas, _ = answers[0][place.layout.ranks[0]][0]
            spreads = _spreads(place, skeleton, len(metas), answers[0])
            return unbundled(place, name, claim, answers[0], spreads=spreads)

        self._claim(claim, future := place.controller.future(conclude, forecast))
        return Delivery(future, early)


def place_of_pipe(pipe: PipeEnd) -> Place:
    return pipe._place


class _PipeEnded(EOFError):
    pass


def _check_more(place: Place, name: str, answers: Mapping[int, Sequence[object]]) -> None:
    ranks = place.layout.ranks
    states = ["ended" if answers[rank][0] is None else "more data" for rank in ranks]
    for rank, state in zip(ranks, states, strict=True):
        if state != states[0]:
            raise disagreement(place, rank, f"the pipe {name}", states[0], state)
    if states[0] == "ended":
        raise _PipeEnded(f"the pipe {name} has ended")


def _spreads(place: Place, skeleton: bytes, count: int, answers: Mapping[int, Any]) -> list[Spread]:
    """A message's tensors are known to differ where the checksums of their samples do."""
    samples = []
    for rank in place.layout.ranks:
        theirs, _, sums = answers[rank][0]
        if len(sums) != count or (order := match(skeleton, theirs, count)) is None:
            return []  # the message is about to be refused
        samples.append([sums[at] for at in order])
    sizes = place.layout.sizes
    grids = numpy.array(samples).T.reshape(count, *sizes)
    return [
        tuple(
            Copies.DIFFER if numpy.diff(grid, axis=axis).any() else Copies.UNKNOWN
            for axis in range(len(sizes))
        )
        for grid in grids
    ]


def _handles(
    place: Place, name: str, promise: Promise, claim: Ref, spreads: Sequence[Spread] = ()
) -> object:
    """The stream waits for the message only when one of its tensors is first used."""
    slots = itertools.zip_longest(promise.slots, spreads)
    refs = [place.new_ref(slot.meta if slot else None, spread) for slot, spread in slots]
    command = Collect((claim.id,), tuple(ref.id for ref in refs), name, promise)
    watchers = [weakref.ref(ref.shared_storage()) for ref in refs]
    collect = functools.partial(_collect, place, claim, command, watchers, caller())
    for ref in refs:
        ref.shared_storage().update(pending=collect)
    return fill(promise.skeleton, [wrap(ref) for ref in refs])


def _collect(
    place: Place, claim: Ref, command: Collect, watchers: list[weakref.ref[Storage]], site: Site
) -> None:
    with place.controller.room_for([place.lane]):
        storages = [watcher() for watcher in watchers]
        entries = [Entry(place.lane, command, site)]
        for ref, storage in zip(command.results, storages, strict=True):
            if storage is None or storage.dropped or ref not in storage.members:
                entries.append(Entry(place.lane, ref, site))
            if storage is not None:
                storage.update(pending=None)
        place.controller.submit(entries)
