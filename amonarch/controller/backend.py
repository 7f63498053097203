"""What a mesh needs of whatever is behind it: live workers, the simulator, or nothing at all."""

from __future__ import annotations

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

from amonarch.controller.future import Future, combine
from amonarch.controller.ledger import Answers
from amonarch.controller.observer import Observer, Tracer
from amonarch.controller.outbox import Entry, Lane
from amonarch.controller.sites import Site, caller, describe
from amonarch.errors import MeshClosed, NoValues
from amonarch.protocol.commands import AnyCommand, Fetch, Rehearsal
from amonarch.protocol.geometry import Layout, coords_text
from amonarch.protocol.messages import Message, Restore
from amonarch.protocol.op_commands import OpCommand
from amonarch.protocol.replies import Failure

T = TypeVar("T")

#: Given the losses that are being mended, what each new worker is told of the values that it lacks.
Inventories = Callable[[list[Failure]], Iterable[Restore]]
#: One event of Chrome's trace format.
TraceEvent = Mapping[str, object]


class Numbered(Protocol):
    """A ref: it keeps one entry of the workers' tables alive."""

    id: int


class StreamUsers(Protocol):
    """The layer that issues to streams. It is called on any thread, with the lock held."""

    def holds(self, stream: str) -> bool: ...

    def retired(self, stream: str) -> None: ...


class Spectator(Protocol):
    """Runs a function on shape-only tensors, and then has its `rehearsal`."""

    rehearsal: Rehearsal

    def run(self, function: Callable[..., T], /, *args: object, **kwargs: object) -> T: ...


class Backend(Protocol):
    """Any thread may call it. The defaults suit one that has no workers to wait for or to lose."""

    layout: Layout
    new_id: Callable[[], int]
    #: Why it takes no more work.
    closed: str | None
    observer: Observer
    tracer: Tracer | None
    stream_users: StreamUsers | None
    #: Work that even an exception must not cut short. Given how many seconds it may stall, each
    #: gives a future that settles, without an error, when it is done or given up.
    obligations: set[Callable[[float], Future[None]]]
    stall_after: float
    #: How often a worker has had no memory to receive something, such as a function's definition.
    shortages: int = 0

    def __init__(self, layout: Layout) -> None:
        self.layout, self.new_id = layout, itertools.count().__next__
        self.closed = self.tracer = self.stream_users = None
        self.observer, self.obligations, self.stall_after = Observer(), set(), 60.0

    def coords_of(self, rank: int) -> str:
        return coords_text(self.layout.coords(rank))

    # Issuing

    @abstractmethod
    def lane(self, ranks: Sequence[int], stream: str) -> Lane: ...

    def lanes(self) -> Sequence[Lane]:
        """Those on which workers may hold values or have work."""
        return ()

    @abstractmethod
    def issue(self, lane: Lane, command: AnyCommand, site: Site) -> None:
        """The short path, for one command that carries no data."""

    def issue_wide(self, lane: Lane, command: OpCommand, site: Site) -> None:
        """The same for an op on many tensors, which is as much work as many ops."""
        self.issue(lane, command, site)

    def issue_all(self, lane: Lane, commands: Sequence[AnyCommand], site: Site, ops: int) -> None:
        """The same for several, with nothing in between. All but `ops` of them are deletes."""
        self.submit([Entry(lane, command, site) for command in commands])

    def submit(self, entries: Sequence[Entry], future: Future[object] | None = None) -> None:
        """Issues all of `entries` in one batch. `future` gets the answers to their fetches."""
        askers = future and {at: future for at, e in enumerate(entries) if type(e.command) is Fetch}
        self.submit_asking(entries, askers or {})

    @abstractmethod
    def submit_asking(
        self, entries: Sequence[Entry], askers: Mapping[int, Future[object]], *, now: bool = False
    ) -> None:
        """`askers` maps the positions of fetches to the futures that wait for them."""

    def define(self, ref: Numbered, entry: Entry, needs: object = None) -> None:
        """Issues `entry`, and again to any new worker while `ref` lives, keeping `needs` alive."""
        self.submit([entry])

    def room_for(self, lanes: Iterable[Lane]) -> contextlib.AbstractContextManager[None]:
        """Waits for the window first. Inside, issuing to `lanes` neither waits nor is interrupted.

        It is for those who note that a command was issued: Ctrl-C comes most often in that wait.
        """
        return contextlib.nullcontext()

    # Asking

    @abstractmethod
    def future(
        self, finish: Callable[[Answers], T], forecast: Callable[[], T] | None = None
    ) -> Future[T]:
        """A future of `finish(answers)`, with one dict from rank to answer for each fetch.

        A backend that runs nothing may settle it at once with the `forecast`. Then fetch nothing.
        """

    @abstractmethod
    def ask(
        self,
        ranks: Sequence[int],
        message: Callable[[int], Message],
        finish: Callable[[Answers], T],
        *,
        while_closing: bool = False,
    ) -> Future[T]:
        """Sends a message that overtakes queued work, and that each rank answers."""

    def tell(self, rank: int, message: Message) -> None:
        """Sends at once, ahead of the commands that are still here, and expects no answer."""
        return

    def last_finished(self, rank: int) -> Site | None:
        """The line that issued the latest command that the rank has finished."""
        return None

    def site_of(self, rank: int, ident: int) -> Site | None:
        """The line that issued a command which the rank has not finished."""
        return None

    # What only running the work would give

    def check_runs(self, what: str, remedy: str) -> None:
        """Raises unless commands are really run. `what` needs that."""
        raise NoValues(f"{what}, and this mesh runs nothing:\n{describe(caller())}\n{remedy}")

    def spectator(self) -> Spectator | None:
        """For a mocked function, if its cost has to be learned from what it does."""
        return None

    def timeline(
        self, ranks: Sequence[int], measured: Iterable[TraceEvent]
    ) -> Iterable[TraceEvent]:
        """The events of a trace that has just ended. `measured` come from the workers' answers."""
        return measured

    def will_write(self, path: str, text: bytes) -> None:
        """Commands have been issued that write this to a file."""
        return

    def unwritten(self, path: str) -> bytes | None:
        """What the file would hold, if the commands that write it are never run."""
        return None

    # Losses and the end

    def lost_ranks(self) -> Mapping[int, Failure]:
        return {}

    def check_not_lost(self, ref: Numbered, ranks: Sequence[int]) -> None:
        """Raises if one of `ranks` has lost the worker that `ref` was made on."""
        return

    def restart(self, ranks: Sequence[int], inventories: Inventories) -> Future[None]:
        """Replaces the lost workers among `ranks`. Work issued from now on goes to the new ones."""
        self.check_open()
        return combine([], lambda _: None)

    def raise_unseen(self) -> None:
        """Raises the first failure that nothing has awaited, and forgets the rest."""
        return

    def check_open(self) -> None:
        if self.closed is not None:
            raise MeshClosed(self.closed)

    def meet_obligations(self) -> Future[None]:
        """To be waited for before the workers are stopped without finishing their queues."""
        return combine([meet(self.stall_after) for meet in list(self.obligations)], lambda _: None)

    def refuse_more(self, why: str) -> None:
        """Sends what is pending, and makes later use raise `MeshClosed`."""
        self.closed = self.closed or why

    @abstractmethod
    def stop(self, *, drain: bool) -> Future[None]:
        """Stops the workers. With `drain`, first lets them finish, and raises what went unseen."""
