"""A set of ranks that connects on first use, and whose waits can be ended."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import socket
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from amonarch.protocol.replies import Failure
from amonarch.torch_compat.process_groups import all_gather_flat
from amonarch.worker.comms import seals
from amonarch.worker.comms.background import Background, finishes_soon
from amonarch.worker.comms.peers import Peers
from amonarch.worker.comms.stores import GatheringStore, RelayedStore
from amonarch.worker.comms.wiring import GlooDevice, need_descriptors
from amonarch.worker.shared_memory import segments

T = TypeVar("T")
S = TypeVar("S", bound=segments.Segment)

#: Gives every member's vector, a row each.
Gather = Callable[[torch.Tensor], torch.Tensor]

_UNUSED_TAG = 0x7FFFFFF0

_RELEASE_AFTER = 5.0
_QUIET_PATIENCE = 5.0
_DESCRIPTORS_TO_SHARE = 2
_PROMPT_ANSWER = 0.25

# Freeing a gloo backend waits for its thread, and a broken one's may never return. So they stay
# here until a thread that nobody waits for can be made their last owner.
_retired: list[object] = []


class Broken(Exception):
    """The group cannot finish its collective, because of `failure`."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Group:
    """`index` is this rank's place in `members`. One thread uses a group; any may abort it."""

    def __init__(self, peers: Peers, label: str, members: tuple[int, ...], generation: int):
        self.label = label
        self.members = members
        self.generation = generation
        self.index = members.index(peers.rank)
        self.size = len(members)
        self.failure: Failure | None = None
        #: The streams whose work it carries. It is closed when one of them retires.
        self.streams: Sequence[str] = ()
        self.is_closed = False
        self._peers = peers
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
        for peer in self._others() if backends else ():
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
            while not finishes_soon(work):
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
            self._peers.call_roll(self.members, self._aborted)
        self.check()

    def _network_error(self) -> dist.DistNetworkError:
        return dist.DistNetworkError(
            f"a connection among ranks {', '.join(map(str, self.members))} was reset, or carried "
            "nothing for most of `lost_after`, though these workers are alive. They connect anew "
            "for later work; if that fails too, check the network between them"
        )

    def _others(self) -> list[int]:
        return [peer for peer in range(self.size) if peer != self.index]

    def _probe(self) -> None:
        """Gloo does not fail a message whose connection ends halfway, but it refuses a new one."""
        closed, host = self._peers.wiring.closed, next(iter(self._backends), None)
        if host is not None and closed != self._closed_when_probed:
            self._closed_when_probed = closed
            for peer in self._others():
                _receive_nothing(host, peer)

    def _run(self, launch: Callable[[Any], dist.Work]) -> None:
        self._unfinished = work = launch(self.backend())
        self.finish(work)
        self._unfinished = None

    def _store(self, purpose: str) -> GatheringStore:
        name = repr((self.label, self.members, self.generation, purpose))
        return GatheringStore(self._peers.board, name, self.members, self._aborted, self.index)

    def _meet(self, store: GatheringStore, card: T) -> list[T]:
        """Every member's card. They also learn each other's keys."""
        cards = store.gather((card, seals.OWN_KEY.hex()))
        for _, key in cards:
            seals.trust(bytes.fromhex(key))
        return [card for card, _ in cards]

    def _share(self, kind: type[S], ranks: int) -> S | None:
        need_descriptors(_DESCRIPTORS_TO_SHARE)
        # With the address, since machines that were cloned while running have one identity.
        host = f"{self._peers.host} {segments.host_identity()}"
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
        peers, store = self._peers, self._store("gloo")
        self._stores.append(store)  # a backend holds only its C++ half
        polls, stuck_since = itertools.count(1), 0.0
        met, over = threading.Event(), threading.Event()
        # Only these lists hold them, since an error's traceback keeps every frame's variables.
        devices: list[GlooDevice] = []
        backends: list[object] = []

        def connect() -> None:
            try:
                devices.append(peers.wiring.listen())
                listeners = [(at, port) for at, port in self._meet(store, devices[0].address)]
                met.set()
                backends.append(peers.wiring.connect(devices[0], store, self.index, listeners))
            except Exception as error:
                traceback.clear_frames(error.__traceback__)
                raise
            finally:
                over.set()

        def watch() -> None:
            nonlocal stuck_since
            now, poll = time.monotonic(), next(polls) if met.is_set() else 0
            if poll % 4 == 1:
                peers.wiring.survey()
            if poll <= 1:
                stuck_since = now
            elif poll % 20 == 0 and now > stuck_since + peers.wiring.patience / 2:
                # Gloo waits for good for a connection that was reset before it said whose it is.
                # But a member that is slow to answer may be as slow to connect.
                peers.call_roll(self.members, self._aborted)
                if time.monotonic() > now + _PROMPT_ANSWER:
                    stuck_since = time.monotonic()
                elif now > stuck_since + peers.wiring.patience + 1:
                    raise self._network_error()

        def clear_up() -> None:
            # By then, a connection that this member dials has been made or cut.
            if not over.wait(peers.wiring.patience + 1) and store.own_value:
                peers.wiring.retire(devices[0])  # the members may have met only since
                for peer in self._others():  # gloo does not say which it waits for
                    peers.wiring.stand_in_for(devices[0], store.own_value, peer, self.size)
            over.wait()
            backends.clear()
            devices.clear()

        connecting = Background(connect)
        try:
            self.finish(connecting, watch)
        except BaseException:
            if met.is_set():  # or no peer knows what to dial
                peers.wiring.retire(devices[0])
            with contextlib.suppress(RuntimeError):  # no thread to be had
                Background(clear_up)
            raise
        return backends.pop()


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
