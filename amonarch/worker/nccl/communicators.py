"""An NCCL communicator's life: connecting, launching, and an abort that spoils nothing unseen."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import torch.distributed as dist

from amonarch.protocol.replies import Crashed, Failure, GroupBroken
from amonarch.torch_compat.nccl import Nccl
from amonarch.worker.comms.groups import Background, Broken, Group, Groups
from amonarch.worker.comms.stores import RelayedStore
from amonarch.worker.devices import FOREVER
from amonarch.worker.doubts import Doubts
from amonarch.worker.nccl.verdicts import Blame, Verdicts
from amonarch.worker.threads import Job

# A launch takes microseconds, unless it is waiting to connect. Then it is outside NCCL, and polls.
_LAUNCH_PATIENCE = 1.0
_ABORT_PATIENCE = 60.0
_STUCK = "could not abort NCCL, and its GPU is still waiting for a peer,"


class Communicator:
    """The verdicts' thread alone uses `group`'s connections. `tell` lets peers know of a break."""

    def __init__(
        self, groups: Groups, doubts: Doubts, group: Group, tell: Callable[[Failure], None]
    ) -> None:
        self.group = group
        self.verdicts = Verdicts(group, groups.device, doubts, self._break)
        #: Called when it has ended.
        self.at_end: list[Job] = []
        #: The directions and peers of the messages that functions have exchanged on it.
        self.paired: set[tuple[str, int]] = set()
        self._groups, self._tell = groups, tell
        self._nccl: Nccl | None = None
        self._store: RelayedStore | None = None
        self._is_connected = self._is_probing = False
        self._ended = threading.Event()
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
        self._groups.device.join()
        name = repr((group.label, group.members, group.generation, "nccl"))
        with self._launching:
            self.check()
            # A backend holds only the store's C++ half.
            self._store = RelayedStore(self._groups.board, name, group.members, self._ended)
            nccl = self._nccl = Nccl(self._store, group.index, group.size, FOREVER)
        try:
            nccl.connect()
        finally:
            if self.has_ended:  # perhaps before there was anything to abort
                nccl.abort()

    @contextlib.contextmanager
    def launching(self) -> Iterator[Nccl]:
        """No abort begins in this block."""
        nccl = self.connect()
        with self._launching:
            self.check()
            yield nccl

    def give_up(self, error: Exception, blame: Blame) -> Failure:
        """For an error in a launch. Peers have made the earlier ones too, so those may finish."""
        failure = self._cause_of(error) or blame(error)
        self.leave(failure)
        return failure

    def leave(self, failure: Failure) -> None:
        if self.group.failure is None:
            self.verdicts.drain()
        self._fail(failure)

    def _break(self, error: Exception, blame: Blame) -> Failure:
        failure = self._cause_of(error) or blame(error)
        self._fail(failure)
        return failure

    def _cause_of(self, error: Exception) -> Failure | None:
        if isinstance(error, dist.DistError) and self.group.failure is None:
            # NCCL may notice a death or an abort before the controller can say why.
            with contextlib.suppress(RuntimeError):
                self._groups.call_roll(self.group.members, self._ended)
        return error.failure if isinstance(error, Broken) else self.group.failure

    def _fail(self, failure: Failure) -> None:
        if self.group.failure is None:
            self._tell(failure)  # first, so that peers know why we hang up
        self.abort(failure)

    def abort(self, failure: Failure) -> None:
        """Every launch that has no verdict yet fails."""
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
            if self._store is not None:
                self._store.close()  # now, since a later connection may have the same name
            _aside(self._end)

    def _end(self) -> None:
        is_outside = self._launching.acquire(timeout=_LAUNCH_PATIENCE)
        nccl, self._nccl = self._nccl, None
        if is_outside:
            self._launching.release()
        while self.at_end:
            self.at_end.pop()()
        self.verdicts.close(lambda: None if self.group.is_closed else self.group.close())
        if nccl is not None:
            self._abort(nccl)

    def _abort(self, nccl: Nccl) -> None:
        def abort() -> None:
            self._groups.device.join()
            nccl.abort()

        with contextlib.suppress(RuntimeError):
            aborting, deadline = Background(abort), time.monotonic() + _ABORT_PATIENCE
            while time.monotonic() < deadline:
                if aborting.finishes_soon():
                    return
        launch = self.verdicts.oldest()
        if launch is not None and not self._groups.device.has_fired(launch.event):
            self._groups.reply(Crashed(_STUCK))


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
            groups.reply(GroupBroken(group.label, group.members, group.generation, failure))

        with self._lock:
            if group not in self._live:
                tell = tell or tell_controller
                self._live[group] = Communicator(groups, self._doubts, group, tell)
            return self._live[group]

    def review(self) -> None:
        with self._lock:
            live = list(self._live.values())
            self._live = {each.group: each for each in live if not each.has_ended}
        for communicator in live:
            communicator.review()
