"""An NCCL communicator's life: connecting, launching, and an abort that spoils nothing unseen."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Protocol

import torch.distributed as dist

from amonarch.protocol.replies import Crashed, Failure, GroupBroken
from amonarch.torch_compat.nccl import Nccl
from amonarch.worker.comms.background import Background
from amonarch.worker.comms.groups import Broken, Group
from amonarch.worker.comms.peers import Peers
from amonarch.worker.comms.registry import Groups
from amonarch.worker.comms.stores import GatheringStore, RelayedStore
from amonarch.worker.devices import FOREVER
from amonarch.worker.doubts import Doubts
from amonarch.worker.nccl.verdicts import Blame, Verdicts

# A launch takes microseconds, or a moment more if it connects to peers that are known to be there.
_LAUNCH_PATIENCE = 20.0
_ABORT_PATIENCE = 60.0
_STUCK = "is still waiting for a peer inside NCCL, which could not be aborted,"


class Dependent(Protocol):
    def let_go(self) -> None:
        """The communicator is about to be aborted."""


class Communicator:
    """The verdicts' thread alone uses `group`'s connections. `tell` lets peers know of a break."""

    def __init__(
        self, peers: Peers, doubts: Doubts, group: Group, tell: Callable[[Failure], None]
    ) -> None:
        self.group = group
        self.verdicts = Verdicts(group, peers.device, doubts, self._break)
        self.dependents = weakref.WeakSet[Dependent]()
        #: The patterns of messages between pairs of members that have been launched on it.
        self.patterns: set[Hashable] = set()
        self._peers, self._tell = peers, tell
        self._nccl: Nccl | None = None
        # Kept here, since a backend holds only a store's C++ half.
        self._ended = threading.Event()
        names = (repr((group.label, group.members, group.generation, n)) for n in ("id", "pairs"))
        self._store = RelayedStore(peers.board, next(names), group.members, self._ended)
        self._meetings = GatheringStore(
            peers.board, next(names), group.members, self._ended, group.index
        )
        self._is_connected = self._is_probing = False
        self._ending = threading.Lock()
        self._launching = threading.Lock()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def check(self) -> None:
        if self.group.failure is not None:
            raise Broken(self.group.failure)

    def connect(self) -> Nccl:
        """The first call waits for the other members."""
        self.check()
        if not self._is_connected:
            connecting = Background(self._connect)
            while not connecting.finishes_soon():
                self.check()
            self._is_connected = True
        nccl = self._nccl
        self.check()
        assert nccl is not None
        return nccl

    def _connect(self) -> None:
        group = self.group
        self._peers.device.join()
        with self._launching:
            self.check()
            nccl = self._nccl = Nccl(self._store, group.index, group.size, FOREVER)
        try:
            nccl.connect()
        finally:
            if self.has_ended:  # perhaps before there was anything to abort
                nccl.abort()

    @contextlib.contextmanager
    def launching(self, pattern: Hashable = None) -> Iterator[Nccl]:
        """No abort begins in this block, since torch would then poll for good.

        NCCL connects pairs of members in the first launch that needs them, and waits there. So
        members first meet out here, when they come to a new `pattern` of such messages.
        """
        nccl = self.connect()
        if pattern is not None and pattern not in self.patterns:
            self._meetings.gather(None)
            self.patterns.add(pattern)
        with self._launching:
            self.check()
            yield nccl

    def give_up(self, error: Exception, blame: Blame, graph: int | None = None) -> Failure:
        """For an error in a launch. Peers have made the earlier ones too, so those may finish."""
        failure = self.cause_of(error) or blame(error)
        self.leave(failure, graph)
        return failure

    def leave(self, failure: Failure, graph: int | None = None) -> None:
        if self.group.failure is None:
            self.verdicts.drain(graph)
        self.fail(failure)

    def _break(self, error: Exception, blame: Blame) -> Failure:
        failure = self.cause_of(error) or blame(error)
        self.fail(failure)
        return failure

    def cause_of(self, error: Exception) -> Failure | None:
        """The death or failure elsewhere that explains an error of NCCL's, if there is one."""
        if isinstance(error, dist.DistError) and self.group.failure is None:
            # NCCL may notice a death or an abort before the controller can say why.
            with contextlib.suppress(RuntimeError):
                self._peers.call_roll(self.group.members, self._ended)
        return error.failure if isinstance(error, Broken) else self.group.failure

    def fail(self, failure: Failure) -> None:
        """Peers must hear of it, since their verdicts wait for this member's word."""
        if self.group.failure is None:
            self._tell(failure)  # first, so that peers know why we hang up
        self.abort(failure)

    def abort(self, failure: Failure) -> None:
        """For a failure that all members are told. Every launch that has no verdict yet fails."""
        self.group.abort(failure)
        self.end()

    def review(self) -> None:
        """Ends it if its group has ended, or NCCL has met an error. Never waits."""
        nccl, launch = self._nccl, self.verdicts.oldest()
        if self.group.failure is not None or self.group.is_closed:
            self.end()
        elif launch and nccl and self._is_connected and not self._is_probing and nccl.has_error():
            self._is_probing = True
            ranks = ", ".join(map(str, self.group.members))
            error = dist.DistNetworkError(
                f"NCCL lost a connection among ranks {ranks}, though these workers are alive. They "
                "connect anew for later work; if that fails too, run with NCCL_DEBUG=WARN"
            )
            _aside(functools.partial(self._break, error, launch.blame))

    def end(self) -> None:
        if self._ending.acquire(blocking=False):
            self._ended.set()
            for store in (self._store, self._meetings):
                store.close()  # now, since a later connection may have the same name
            _aside(self._end)

    def _end(self) -> None:
        if not self._launching.acquire(timeout=_LAUNCH_PATIENCE):
            self._peers.reply(Crashed(_STUCK))
            return
        nccl, self._nccl = self._nccl, None
        self._launching.release()
        for dependent in list(self.dependents):
            dependent.let_go()
        self.verdicts.close(lambda: None if self.group.is_closed else self.group.close())
        if nccl is not None:
            self._abort(nccl)

    def _abort(self, nccl: Nccl) -> None:
        def abort() -> None:
            self._peers.device.join()
            nccl.abort()

        with contextlib.suppress(RuntimeError):
            aborting, deadline = Background(abort), time.monotonic() + _ABORT_PATIENCE
            while time.monotonic() < deadline:
                if aborting.finishes_soon():
                    return
        launch = self.verdicts.oldest()
        if launch is not None and not self._peers.device.has_fired(launch.event):
            self._peers.reply(Crashed(_STUCK))


def _aside(job: Callable[[], object]) -> None:
    try:
        threading.Thread(target=job, name="amonarch-abort", daemon=True).start()
    except RuntimeError:  # no thread to be had
        job()


class Communicators:
    """A worker's. A communicator lasts as long as its group."""

    def __init__(self, groups: Groups, doubts: Doubts) -> None:
        self._groups, self._doubts = groups, doubts
        self._live: dict[Group, Communicator] = {}
        self._lock = threading.Lock()

    def get(
        self,
        label: str,
        members: Sequence[int],
        epoch: int,
        streams: Sequence[str],
        tell: Callable[[Failure], None] | None = None,
    ) -> Communicator:
        groups = self._groups
        group = groups.get(f"{label} on devices", members, epoch, streams)

        def tell_controller(failure: Failure) -> None:
            groups.peers.reply(GroupBroken(group.label, group.members, group.generation, failure))

        with self._lock:
            if group not in self._live:
                tell = tell or tell_controller
                self._live[group] = Communicator(groups.peers, self._doubts, group, tell)
            return self._live[group]

    def awaited_by(self, stream: str) -> Iterator[tuple[int, str]]:
        """The peers' ranks and streams, without which what `stream` has launched cannot end."""
        with self._lock:
            live = list(self._live.items())
        for group, communicator in live:
            source, target = group.streams[0], group.streams[-1]
            if target == stream and (launch := communicator.verdicts.awaited()):
                for at, rank in enumerate(group.members):
                    if at != group.index:
                        yield rank, source if at == launch.sender else target

    def review(self) -> None:
        with self._lock:
            live = list(self._live.values())
            self._live = {each.group: each for each in live if not each.has_ended}
        for communicator in live:
            communicator.review()
