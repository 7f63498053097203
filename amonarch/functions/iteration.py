"""`iterate`: a generator on one rank, which a call advances by one item.

Between items the stream is free. So generators share it fairly, and a reader that is slow, or that
awaits other work of that stream, holds up nothing.

As with any async generator, one that a variable still holds stays open after `break`, unless the
loop uses `contextlib.aclosing`. An error fails only the arguments in `mutates`.
"""

from __future__ import annotations

import contextlib
import operator
import pickle
from collections.abc import AsyncGenerator
from typing import Any

from amonarch.controller.future import Future, on_settled, unread_outcome
from amonarch.controller.sites import caller
from amonarch.errors import MeshClosed
from amonarch.functions.calls import Invocation
from amonarch.handles import scope
from amonarch.handles.capture import refuse_read
from amonarch.handles.handle import AnyHandle, wrap
from amonarch.handles.issue import submit
from amonarch.protocol.commands import Modes, Returns
from amonarch.protocol.geometry import Layout
from amonarch.shipping.objects import Slot, lift

_END = Returns.NOTHING
_NEXT = pickle.dumps(next), lift(((Slot(0), _END), {}), (Slot,))[0]
_CLOSE = pickle.dumps(operator.methodcaller("close")), lift(((Slot(0),), {}), (Slot,))[0]


class _Resumption(Invocation):
    """Goes on with the generator that `start` made, in the modes and variables of that call.

    With `uses_arguments` it names them again, so that their borrows, failures and writes count.
    """

    def __init__(
        self,
        start: Invocation,
        generator: AnyHandle,
        action: tuple[bytes, bytes],
        uses_arguments: bool,
    ) -> None:
        unused = set(start.gradients) - start.writes
        kept = [at for at in range(len(start.handles)) if uses_arguments and at not in unused]
        super().__init__(
            start.place,
            start.name,
            *action,
            [generator, *(start.handles[at] for at in kept)],
            [f"the generator {start.name}", *(start.names[at] for at in kept)],
            [1 + position for position, at in enumerate(kept) if at in start.writes],
            random=False,
        )
        self.cargo = start.cargo
        self.site = caller()  # the event loop may be what asks for an item, or closes it
        self._first_modes = start._modes()

    def _modes(self) -> Modes:
        return self._first_modes

    def _cut_gradient(self) -> None:
        """That was checked at the start, in the grad mode that the generator has."""


def iterate(start: Invocation, alone: Layout) -> AsyncGenerator[Any, None]:
    place = start.place
    what = f"iterating over {start.name}"
    refuse_read(what)
    place.controller.check_runs(f"{what} needs its items", "Use a mesh with real workers")
    ref = place.new_ref()
    submit(place.controller, [start._step(Returns.GENERATOR, [ref], alone)])
    generator = wrap(ref)
    advance, close = (_Resumption(start, generator, a, a is _NEXT) for a in (_NEXT, _CLOSE))
    return _items(advance, close, alone)


async def _items(
    advance: _Resumption, close: _Resumption, alone: Layout
) -> AsyncGenerator[Any, None]:
    asked: list[Future[list[Any]]] = []
    has_ended = False
    try:
        asked.append(advance.by_value(alone))
        while True:
            asked.append(advance.by_value(alone))  # the worker makes one while we use the other
            (item,) = await asked[0]
            del asked[0]
            if has_ended := item is _END:
                return
            yield item
    finally:
        # Nothing is awaited here, since a task that is being cancelled could not.
        for future in asked:
            _disregard(future)
        if not has_ended:
            with contextlib.suppress(MeshClosed), scope.changed(capture=None):
                close._ask(Returns.NOTHING, alone, (), lambda _: None)


def _disregard(future: Future[list[Any]]) -> None:
    """A local generator would not have made this item, so its error is no unseen failure."""

    def look() -> None:
        (outcome,) = unread_outcome(future) or (None,)
        if getattr(outcome, "failure", None):
            future.exception()

    on_settled(future, look)
