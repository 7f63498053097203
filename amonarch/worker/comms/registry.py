"""Which connection a set of ranks uses, as aborts, losses and restarts come and go."""

from __future__ import annotations

import math
import threading
from collections.abc import Container, Sequence

from amonarch.protocol.messages import AbortGroup, Replaced
from amonarch.protocol.replies import Failure
from amonarch.worker.comms.arbiter import Arbiter
from amonarch.worker.comms.groups import Group
from amonarch.worker.comms.peers import Peers


class Groups:
    """A worker's groups. Members of a broken one connect anew, all from the same command on.

    A group's *era* is the epoch at which one of its members was last replaced. A new worker knows
    nothing of earlier aborts, so generations count from there.
    """

    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.arbiter = Arbiter(peers.board, self._lost)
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
                group = Group(self.peers, label, members, generation)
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
        self.arbiter.forget(stream)
        for group in closing.values():
            group.close()

    def discard(self, group: Group) -> None:
        """For a group that nobody will ask for again."""
        with self._lock:
            self._groups.pop((group.label, group.members, group.generation), None)

    def _lost(self) -> set[int]:
        losses = self._losses.copy()  # with no lock, which an interrupt could leave held
        return {failure.rank for failure, mended in losses.items() if mended == math.inf}
