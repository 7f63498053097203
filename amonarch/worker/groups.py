"""Communicators over any set of ranks, made on first use, with waits that can be ended."""

from __future__ import annotations

import concurrent.futures
import contextlib
import datetime
import math
import pickle
import threading
import time
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
import torch.distributed as dist

from amonarch.protocol.commands import AbortGroup, Replaced
from amonarch.protocol.replies import Crashed, Failure, GroupBroken, Reply
from amonarch.protocol.torch_private import all_gather_flat, gloo_backend
from amonarch.worker.devices import FOREVER, Device
from amonarch.worker.stores import Noticeboard, RelayedStore

_SWAP_BYTES = 2 << 20
_POLL = datetime.timedelta(milliseconds=50)
CAUSE_PATIENCE = 2.0
_UNUSED_TAG = 0x7FFFFFF0

_RELEASE_AFTER = 5.0
_DEVICE_PATIENCE = 0.3


class Broken(Exception):
    """The group cannot finish its collective, because of `failure`."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Group:
    """`index` is this rank's place in `members`. One thread uses a group; any may abort it."""

    def __init__(self, groups: Groups, label: str, members: tuple[int, ...], generation: int):
        self.label = label
        self.members = members
        self.generation = generation
        self.index = members.index(groups.rank)
        self.size = len(members)
        self.failure: Failure | None = None
        #: For a group whose user may be in a wait that does not poll.
        self.hangs_up_on_abort = False
        self._groups = groups
        self._aborted = threading.Event()
        self._backends: dict[bool, Any] = {}
        self._stores: list[RelayedStore] = []
        self._vouched: Any = None
        self._vouching = threading.Lock()

    def vouch(self) -> None:
        """What the device was asked to receive so far is about to be taken as good."""
        with self._vouching:
            self.check()
            self._vouched = self._groups.device.record()

    def lose(self, failure: Failure) -> None:
        """A member is gone. Frees whatever waits for it, on the host or on the device."""
        with self._vouching:
            self.failure = self.failure or failure
        self._aborted.set()
        threading.Thread(target=self._leave, name="amonarch-leave", daemon=True).start()

    def _leave(self) -> None:
        device, deadline = self._groups.device, time.monotonic() + _DEVICE_PATIENCE
        while self._vouched is not None and not device.has_fired(self._vouched):
            if time.monotonic() > deadline:
                # Aborting would let the work that is enqueued behind it run on, with garbage.
                self._groups.reply(Crashed("lost a peer while data moved between their devices,"))
                return
            time.sleep(0.005)
        self.hang_up()

    def abort(self, failure: Failure) -> None:
        self.failure = self.failure or failure
        self._aborted.set()
        if self.hangs_up_on_abort:
            self.hang_up()

    def broken_by(self, failure: Failure) -> GroupBroken:
        self.abort(failure)
        return GroupBroken(self.label, self.members, self.generation, failure)

    def backend(self, on_device: bool = False) -> Any:
        self.check()
        backend = self._backends.get(on_device)
        if backend is None:
            backend = self._backends[on_device] = self._connect(on_device) or self.backend()
        return backend

    def sum(self, flat: torch.Tensor, on_device: bool) -> None:
        if self.size == 2 and not on_device and flat.nbytes <= _SWAP_BYTES:
            self._sum_by_swapping(flat)
        else:
            self._run(lambda backend: backend.allreduce([flat]), on_device)

    def _sum_by_swapping(self, flat: torch.Tensor) -> None:
        """One trip, where gloo's ring makes several."""
        ours = flat.view(torch.uint8)
        theirs = torch.frombuffer(bytearray(len(ours)), dtype=torch.uint8)
        sizes = [0 if member == self.index else len(ours) for member in range(2)]
        self._run(lambda backend: backend.alltoall_base(theirs, ours, sizes, sizes), False)
        terms = [flat, theirs.view(flat.dtype)]
        torch.add(terms[self.index], terms[1 - self.index], out=flat)  # one order, for equal NaNs

    def gather(self, flat: torch.Tensor, on_device: bool = False) -> torch.Tensor:
        """Every member's tensor, a row each."""
        rows = flat.new_empty(self.size * len(flat))
        self._run(lambda backend: all_gather_flat(backend, rows, flat), on_device)
        return rows.view(self.size, len(flat))

    def exchange(self, rows: torch.Tensor, on_device: bool) -> torch.Tensor:
        """Sends row `i` to member `i`."""
        received = torch.empty_like(rows)
        self._run(lambda backend: backend.alltoall_base(received, rows, [], []), on_device)
        return received

    def broadcast(self, flat: torch.Tensor, on_device: bool = False) -> None:
        """From the first member. Gloo's `send` and `recv` cannot be polled, and this can."""
        self._run(lambda backend: backend.broadcast([flat]), on_device)

    def gather_objects(self, value: Any) -> list[Any]:
        payload = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        lengths = self.gather(torch.tensor([len(payload)]))
        padded = torch.nn.functional.pad(payload, (0, int(lengths.max()) - len(payload)))
        return [pickle.loads(row.numpy().tobytes()) for row in self.gather(padded)]

    def hang_up(self) -> None:
        """Closes the connections, which frees the threads that wait on them, here and at peers."""
        backends, self._backends = self._backends, {}
        if backends:
            # Freeing a gloo backend waits for its threads, and a broken one's may never return.
            # So a thread that nobody waits for is made its last owner.
            release = threading.Timer(_RELEASE_AFTER, list(backends.values()).clear)
            release.daemon = True
            release.start()
        host = backends.get(False)
        if backends.get(True, host) is not host:
            backends[True].abort()
        for peer in range(self.size if host else 0):
            if peer != self.index:
                # Gloo has no abort, but it drops a connection on which a receive times out.
                with contextlib.suppress(RuntimeError):
                    receive = host.recv([torch.empty(1)], peer, _UNUSED_TAG)  # type: ignore[union-attr]
                    receive.wait(datetime.timedelta(milliseconds=1))

    def check(self) -> None:
        if self.failure is not None:
            self.hang_up()
            raise Broken(self.failure)

    def finish(self, work: Any) -> None:
        """Waits for a collective on the host, until it ends or the group is aborted."""
        try:
            while not _finishes_soon(work):
                self.check()
        except RuntimeError:
            self._await_cause()
            raise

    def _run(self, launch: Callable[[Any], Any], on_device: bool) -> None:
        backend = self.backend(on_device)
        on_host = isinstance(backend, dist.ProcessGroupGloo)
        work = launch(backend)
        if on_host:
            self.finish(work)
        else:
            work.wait()  # orders the device's stream; the thread goes on

    def _await_cause(self) -> None:
        # A peer's death shows as a closed connection before the controller can say who died.
        self._aborted.wait(CAUSE_PATIENCE)
        self.check()

    def _connect(self, on_device: bool) -> Any:
        """On a thread of its own, since connecting waits for every member and cannot be ended."""
        made: concurrent.futures.Future[Any] = concurrent.futures.Future()
        name = repr((self.label, self.members, self.generation, on_device))
        store = RelayedStore(self._groups.board, name, self.members, self._aborted)
        self._stores.append(store)  # a backend holds only its C++ half

        def connect() -> None:
            try:
                made.set_result(self._groups.connect(store, self.index, self.size, on_device))
            except Exception as error:
                made.set_exception(error)

        threading.Thread(target=connect, name="amonarch-connect", daemon=True).start()
        while not concurrent.futures.wait([made], _POLL.total_seconds()).done:
            self.check()
        if made.exception() is not None:
            self._await_cause()
        return made.result()


def _finishes_soon(work: Any) -> bool:
    try:
        work.wait(_POLL)
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()
    return True


class Groups:
    """A worker's groups. Members of a broken one connect anew, all from the same command on.

    A group's *era* is the epoch at which one of its members was last replaced. A new worker knows
    nothing of earlier aborts, so generations count from there. `host` is this worker's address.
    """

    def __init__(self, rank: int, device: Device, host: str, reply: Callable[[Reply], None]):
        self.rank = rank
        self.device = device
        self.reply = reply
        self.board = Noticeboard(reply)
        self._host = host
        self._lock = threading.Lock()
        self._groups: dict[tuple[str, tuple[int, ...], int], Group] = {}
        self._aborts: dict[tuple[str, tuple[int, ...]], list[AbortGroup]] = {}
        #: Each loss, and the epoch from which it is mended.
        self._losses: dict[Failure, float] = {}
        self._replacements: list[Replaced] = []

    def era(self, members: Container[int], epoch: int) -> int:
        for ranks, since in self._replacements[::-1]:
            if since <= epoch and any(rank in members for rank in ranks):
                return since
        return 0

    def get(self, label: str, members: Sequence[int], epoch: int) -> Group:
        members = tuple(members)
        with self._lock:
            era = self.era(members, epoch)
            label = f"{label} since {era}"
            aborts = self._aborts.get((label, members), [])
            generation = sum(abort.epoch <= epoch for abort in aborts)
            group = self._groups.get((label, members, generation))
            if group is None:
                group = Group(self, label, members, generation)
                self._groups[label, members, generation] = group
                for failure, mended in self._losses.items():
                    if failure.rank in members and era < mended:
                        group.abort(failure)
                if generation < len(aborts):
                    group.abort(aborts[generation].broken.failure)
            return group

    def abort(self, abort: AbortGroup) -> None:
        label, members, generation, failure = abort.broken
        with self._lock:
            aborts = self._aborts.setdefault((label, members), [])
            if generation == len(aborts):  # or another member has reported it already
                aborts.append(abort)
            if (label, members, generation) in self._groups:
                self._groups[label, members, generation].abort(failure)

    def peer_lost(self, failure: Failure) -> None:
        with self._lock:
            self._losses[failure] = math.inf
            for group in self._groups.values():
                if failure.rank in group.members:
                    group.lose(failure)

    def replaced(self, replacement: Replaced) -> None:
        with self._lock:
            self._replacements.append(replacement)
            for failure, mended in self._losses.items():
                if failure.rank in replacement.ranks:
                    self._losses[failure] = min(mended, replacement.epoch)

    def connect(self, store: Any, index: int, size: int, on_device: bool) -> Any:
        if on_device:
            return self.device.backend(store, index, size)
        return gloo_backend(store, index, size, FOREVER, self._host)
