"""Communicators over any set of ranks, made on first use, with waits that can be ended."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Container, Sequence
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from amonarch.protocol.messages import AbortGroup, Replaced
from amonarch.protocol.replies import Crashed, Failure, Posted, Reply
from amonarch.torch_compat.private import all_gather_flat
from amonarch.worker.comms import seals
from amonarch.worker.comms.deadlocks import Standstill, deadlocked, who_does_what
from amonarch.worker.comms.stores import GatheringStore, Noticeboard, RelayedStore
from amonarch.worker.comms.wiring import Wiring, need_descriptors
from amonarch.worker.devices import Device
from amonarch.worker.shared_memory import segments

T = TypeVar("T")
S = TypeVar("S", bound=segments.Segment)

#: Gives every member's vector, a row each.
Gather = Callable[[torch.Tensor], torch.Tensor]

_POLL = datetime.timedelta(milliseconds=50)
_UNUSED_TAG = 0x7FFFFFF0

_RELEASE_AFTER = 5.0
_QUIET_PATIENCE = 5.0
_DESCRIPTORS_TO_SHARE = 2
_PROMPT_ANSWER = 0.25
_JAMMED = "can reach no peer any more, since gloo deadlocked when a connection was reset,"

# Freeing a gloo backend waits for its thread, and a broken one's may never return. So they stay
# here until a thread that nobody waits for can be made their last owner.
_retired: list[object] = []


class Broken(Exception):
    """The group cannot finish its collective, because of `failure`."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Background(Generic[T]):
    """A wait that cannot be ended, on a thread of its own, so that its caller can leave."""

    def __init__(self, job: Callable[[], T]) -> None:
        self._running = threading.Lock()
        self._running.acquire()
        self._error: Exception | None = None
        threading.Thread(target=self._run, args=[job], name="amonarch-wait", daemon=True).start()

    def _run(self, job: Callable[[], T]) -> None:
        try:
            self.result = job()
        except Exception as error:
            self._error = error
        finally:
            self._running.release()

    def finishes_soon(self) -> bool:
        if not self._running.acquire(timeout=_POLL.total_seconds()):
            return False
        if self._error is not None:
            raise self._error
        return True


class Group:
    """`index` is this rank's place in `members`. One thread uses a group; any may abort it."""

    def __init__(self, groups: Groups, label: str, members: tuple[int, ...], generation: int):
        self.label = label
        self.members = members
        self.generation = generation
        self.index = members.index(groups.rank)
        self.size = len(members)
        self.failure: Failure | None = None
        #: The streams whose work it carries. It is closed when one of them retires.
        self.streams: Sequence[str] = ()
        self.is_closed = False
        self._groups = groups
        self._aborted = threading.Event()
        #: One at most. Whoever takes it out of the list has to retire it.
        self._backends: list[Any] = []
        self._stores: list[RelayedStore] = []
        self._closed_when_probed = -1
        self._segment: segments.Segment | None = None
        self._has_met = False
        self._unfinished: dist.Work | None = None

    def lose(self, failure: Failure) -> None:
        """A member is gone. Frees whatever waits for it."""
        self.abort(failure)
        if self._backends:
            try:
                threading.Thread(target=self.hang_up, name="amonarch-leave", daemon=True).start()
            except RuntimeError:  # no thread to be had
                self.hang_up()

    def abort(self, failure: Failure) -> None:
        self.failure = min(self.failure or failure, failure)
        self._aborted.set()
        self._segment = None

    def backend(self) -> Any:
        """Gloo's."""
        backends = self._backends[:]
        self.check()
        if not backends:
            self._backends = (backends := [self._connect()])[:]
        return backends[0]

    def segment(self, kind: type[S], ranks: int) -> S | None:
        """The members' shared memory, or `None` if they are not all on one host.

        `ranks` is the number of all workers, which may have to share this host's cores.
        """
        self.check()
        if not self._has_met:
            self._segment, self._has_met = self._share(kind, ranks), True
        return self.segment_if_met(kind)

    def segment_if_met(self, kind: type[S]) -> S | None:
        segment = self._segment
        return segment if isinstance(segment, kind) else None

    def sum(self, flat: torch.Tensor) -> None:
        self._run(lambda backend: backend.allreduce([flat]))

    def shift(self, ours: torch.Tensor, theirs: torch.Tensor, step: int) -> None:
        """Each member sends to the one `step` further on, in a circle."""
        sent, received = [0] * self.size, [0] * self.size
        sent[(self.index + step) % self.size], received[self.index - step] = len(ours), len(theirs)
        self._run(lambda backend: backend.alltoall_base(theirs, ours, received, sent))

    def gather(self, flat: torch.Tensor, rows: torch.Tensor | None = None) -> torch.Tensor:
        """Every member's tensor, a row each."""
        rows = flat.new_empty(self.size, len(flat)) if rows is None else rows
        if self.size == 2:  # one trip, where gloo's ring makes two
            self.shift(rows[self.index].copy_(flat), rows[1 - self.index], 1)
        else:
            self._run(lambda backend: all_gather_flat(backend, rows.view(-1), flat))
        return rows

    def exchange(self, rows: torch.Tensor, received: torch.Tensor) -> None:
        """Sends row `i` to member `i`."""
        self._run(lambda backend: backend.alltoall_base(received, rows, [], []))

    def broadcast(self, flat: torch.Tensor) -> None:
        """From the first member. Gloo's `send` and `recv` cannot be polled, and this can."""
        self._run(lambda backend: backend.broadcast([flat]))

    def gather_bytes(self, payload: bytes, gather: Gather | None = None) -> list[bytes]:
        ours, gather = seals.sealed(payload), gather or self.gather
        lengths = gather(torch.tensor([len(ours)], device="cpu")).view(-1).tolist()
        rows = gather(torch.nn.functional.pad(ours, (0, max(lengths) - len(ours))))
        return [seals.unsealed(row[:length]) for row, length in zip(rows, lengths, strict=True)]

    def gather_failures(
        self, ours: Sequence[Failure | None], gather: Gather | None = None
    ) -> list[list[Failure | None]]:
        payloads = self.gather_bytes(seals.encode_failures(ours), gather)
        return list(map(seals.decode_failures, payloads))

    def wait_until_quiet(self) -> None:
        """After an abort, gloo's thread may still be writing a tensor that will be used again.

        With its connections closed, one that takes longer is stuck, and writes nothing.
        """
        work, self._unfinished = self._unfinished, None
        if work is not None and not work.is_completed():
            self.hang_up()
            with contextlib.suppress(RuntimeError):
                work.wait(datetime.timedelta(seconds=_QUIET_PATIENCE))

    def hang_up(self) -> None:
        """Closes the connections, which frees the threads that wait on them, here and at peers."""
        backends = self._detach()
        for peer in self._peers() if backends else ():
            # Gloo has no abort, but it drops a connection on which a receive times out.
            with contextlib.suppress(RuntimeError):
                _receive_nothing(backends[0], peer).wait(datetime.timedelta(milliseconds=1))
        _retire(backends, _RELEASE_AFTER)

    def close(self) -> None:
        """For a group that no member is using."""
        self.is_closed = True
        if self.failure is not None:
            self.hang_up()
        _retire(self._detach(), 0)

    def _detach(self) -> list[Any]:
        backends, self._backends, self._segment = self._backends, [], None
        for store in self._stores:
            store.close()
        return backends

    def check(self) -> None:
        if self.failure is not None:
            self.hang_up()
            raise Broken(self.failure)

    def finish(
        self, work: dist.Work | Background[T], waiting: Callable[[], None] | None = None
    ) -> None:
        """Waits for work on the host, until it ends or the group is aborted.

        `waiting` is called now and then meanwhile.
        """
        try:
            while not _finishes_soon(work):
                self.check()
                self._probe()
                if waiting is not None:
                    waiting()
        except RuntimeError as error:
            self.explain(error)
            raise

    def explain(self, error: RuntimeError) -> None:
        """Raises the real cause, if gloo's `error` is about a connection."""
        self.check()
        if "gloo/transport" not in str(error) or "Timed out waiting" in str(error):
            return
        self._ask_why()
        raise self._network_error() from error

    def _ask_why(self) -> None:
        # A peer's death or abort shows as a closed connection before the controller can say why.
        # Its word comes before that peer's answer, or in place of it.
        with contextlib.suppress(RuntimeError):
            self._groups.call_roll(self.members, self._aborted)
        self.check()

    def _network_error(self) -> dist.DistNetworkError:
        return dist.DistNetworkError(
            f"a connection among ranks {', '.join(map(str, self.members))} was reset, or carried "
            "nothing for most of `lost_after`, though these workers are alive. They connect anew "
            "for later work; if that fails too, check the network between them"
        )

    def _peers(self) -> list[int]:
        return [peer for peer in range(self.size) if peer != self.index]

    def _probe(self) -> None:
        """Gloo does not fail a message whose connection ends halfway, but it refuses a new one."""
        closed, host = self._groups.wiring.closed, next(iter(self._backends), None)
        if host is not None and closed != self._closed_when_probed:
            self._closed_when_probed = closed
            for peer in self._peers():
                _receive_nothing(host, peer)

    def _run(self, launch: Callable[[Any], dist.Work]) -> None:
        self._unfinished = work = launch(self.backend())
        self.finish(work)
        self._unfinished = None

    def _store(self, purpose: str) -> GatheringStore:
        name = repr((self.label, self.members, self.generation, purpose))
        return GatheringStore(self._groups.board, name, self.members, self._aborted, self.index)

    def _meet(self, store: GatheringStore, card: T) -> list[T]:
        """Every member's card. They also learn each other's keys."""
        cards = store.gather((card, seals.OWN_KEY.hex()))
        for _, key in cards:
            seals.trust(bytes.fromhex(key))
        return [card for card, _ in cards]

    def _share(self, kind: type[S], ranks: int) -> S | None:
        need_descriptors(_DESCRIPTORS_TO_SHARE)
        # With the address, since machines that were cloned while running have one identity.
        host = f"{self._groups.host} {segments.host_identity()}"
        try:
            with (
                socket.socket(socket.AF_UNIX) as door,
                contextlib.closing(self._store("host")) as store,
            ):
                name = "" if self.index else segments.open_door(door, self.size)
                cards = self._meet(store, (host, name))
                if any(theirs != host for theirs, _ in cards):
                    return None
                seat = segments.SegmentSeat(self.index, self.size, ranks, self.check)
                return kind.join(cards[0][1], seat) if self.index else kind.create(door, seat)
        except (RuntimeError, ConnectionError):
            self._ask_why()
            raise

    def _connect(self) -> object:
        groups, store = self._groups, self._store("gloo")
        self._stores.append(store)  # a backend holds only its C++ half
        polls, met, stuck_since = itertools.count(1), threading.Event(), 0.0

        def connect() -> object:
            listeners = self._meet(store, groups.wiring.listen())
            met.set()
            return groups.wiring.connect(store, self.index, [(at, port) for at, port in listeners])

        def watch() -> None:
            nonlocal stuck_since
            now, poll = time.monotonic(), next(polls) if met.is_set() else 0
            if poll % 4 == 1:
                groups.wiring.survey()
            if poll <= 1:
                stuck_since = now
            elif poll % 20 == 0 and now > stuck_since + groups.wiring.patience / 2:
                # Gloo waits for good for a connection that was reset before it said whose it is.
                # But a member that is slow to answer may be as slow to connect.
                groups.call_roll(self.members, self._aborted)
                if time.monotonic() > now + _PROMPT_ANSWER:
                    stuck_since = time.monotonic()
                elif now > stuck_since + groups.wiring.patience + 1:
                    raise self._network_error()

        connecting = Background(connect)
        self.finish(connecting, watch)
        return connecting.result


def _finishes_soon(work: dist.Work | Background[T]) -> bool:
    if isinstance(work, Background):
        return work.finishes_soon()
    try:
        work.wait(_POLL)
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()
    return True


def _receive_nothing(backend: Any, peer: int) -> dist.Work:
    work: dist.Work = backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
    return work


def _retire(backends: list[Any], delay: float) -> None:
    """Takes them out of the list, so that the caller is not their last owner."""
    if not backends:
        return
    batch = [backends.pop()]
    with contextlib.suppress(IndexError):
        while True:
            batch.append(_retired.pop())
    release = threading.Timer(delay, batch.clear)
    release.name, release.daemon = "amonarch-release", True
    try:
        release.start()
    except RuntimeError:
        _retired.extend(batch)


class Groups:
    """A worker's groups. Members of a broken one connect anew, all from the same command on.

    A group's *era* is the epoch at which one of its members was last replaced. A new worker knows
    nothing of earlier aborts, so generations count from there. `host` is this worker's address.
    """

    def __init__(
        self,
        rank: int,
        device: Device,
        host: str,
        reply: Callable[[Reply], None],
        lost_after: float = math.inf,
    ) -> None:
        self.rank = rank
        self.device = device
        self.host = host
        self.reply = reply
        self.wiring = Wiring(host, lost_after, lambda: reply(Crashed(_JAMMED)))
        self.board = Noticeboard(reply)
        self.board.subscribe("roll call", self._answer_roll)
        self.board.subscribe("standstill", self._arbitrate)
        self._roll_calls = itertools.count()
        self._standstills: dict[str, dict[int, Standstill]] = {}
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

    def get(
        self, label: str, members: Sequence[int], epoch: int, streams: Sequence[str] = ()
    ) -> Group:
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
                group.streams = streams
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

    def retire(self, stream: str) -> None:
        """Closes a finished stream's groups, as every rank does now."""
        with self._lock:
            closing = {key: group for key, group in self._groups.items() if stream in group.streams}
            for key in closing:
                del self._groups[key]
            self._standstills.pop(stream, None)
        for group in closing.values():
            group.close()

    def discard(self, group: Group) -> None:
        """For a group that nobody will ask for again."""
        with self._lock:
            self._groups.pop((group.label, group.members, group.generation), None)

    def call_roll(self, members: tuple[int, ...], aborted: threading.Event) -> None:
        """Waits until each of `members` has answered through the controller."""
        name = f"roll call {os.getpid()} {next(self._roll_calls)}"
        with contextlib.closing(RelayedStore(self.board, name, members, aborted)) as answers:
            self.reply(Posted("roll call", members, str(self.rank), name.encode()))
            answers.wait(list(map(str, members)))

    def _answer_roll(self, asker: str, name: bytes) -> None:
        self.reply(Posted(name.decode(), (int(asker),), str(self.rank), b""))

    def report(self, standstill: Standstill) -> None:
        """To the first rank that lives, which so hears of every wait in a cycle."""
        losses = self._losses.copy()  # with no lock, which an interrupt could leave held
        lost = {failure.rank for failure, mended in losses.items() if mended == math.inf}
        arbiter = next(rank for rank in itertools.count() if rank not in lost)
        self.reply(Posted("standstill", (arbiter,), "", standstill.encode()))

    def verdict(self, stream: str, call: str) -> str | None:
        """Who waits for what, if this rank's wait in the call can never end."""
        judged, _, text = self.board.entries["deadlock"].get(stream, b"").decode().partition("|")
        return text if judged == call else None

    def _arbitrate(self, _: str, payload: bytes) -> None:
        new = Standstill.decode(payload)
        latest = self._standstills.setdefault(new.stream, {})
        latest[new.rank] = new
        if stuck := deadlocked([each for each in latest.values() if each.call == new.call]):
            text = who_does_what((each.rank, each.doing) for each in stuck)
            ranks = tuple(each.rank for each in stuck)
            self.reply(Posted("deadlock", ranks, new.stream, f"{new.call}|{text}".encode()))
