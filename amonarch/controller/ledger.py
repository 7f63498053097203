"""What was sent and is not finished, and who waits for an answer. No I/O and no locks."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from amonarch.controller.future import Future
from amonarch.controller.outbox import Lane, Run
from amonarch.controller.sites import Site
from amonarch.protocol.replies import Failure

WINDOW_COMMANDS = 1 << 16
WINDOW_BYTES = 256 << 20
# On a lane with this many ranks, short runs are joined, up to this part of the window.
_MANY_RANKS = 8
_JOINED_SHARE = 32

Answers = list[dict[int, Any]]


class _Span(NamedTuple):
    first: int
    nbytes: int
    sites: list[Site]
    #: The streams that were sent work along with this. A send and its receive always are.
    company: set[str]


class _Backlog:
    """The unfinished work of one stream on one rank. It alone keeps that work's history."""

    def __init__(self) -> None:
        self.spans: deque[_Span] = deque()
        self.commands = 0
        self.nbytes = 0
        #: The ident after the latest finished command, and that command's site.
        self.finished: tuple[int, Site | None] = 0, None

    def add(self, span: _Span) -> None:
        self.spans.append(span)
        self.commands += len(span.sites)
        self.nbytes += span.nbytes

    def trim(self, first_uncompleted_ident: int) -> None:
        spans = self.spans
        while spans and spans[0].first + len(spans[0].sites) <= first_uncompleted_ident:
            span = spans.popleft()
            self.commands -= len(span.sites)
            self.nbytes -= span.nbytes
            if site := next(filter(None, reversed(span.sites)), None):
                self.finished = span.first + len(span.sites), site

    @property
    def full(self) -> bool:
        # The newest span is left out, so that one oversized message does not hold its sender.
        if not self.spans:
            return False
        newest = self.spans[-1]
        return (
            self.commands - len(newest.sites) > WINDOW_COMMANDS
            or self.nbytes - newest.nbytes > WINDOW_BYTES
        )


class Question:
    """Answers that `asker` waits for: from each rank of each part."""

    def __init__(self, asker: Future[object], parts: Mapping[int, Sequence[int]]) -> None:
        self.asker = asker
        self.parts = parts
        self.answers: dict[int, dict[int, Any]] = {ident: {} for ident in parts}
        self.failure: Failure | None = None
        #: Set if there was no memory to bring an answer here.
        self.shortage: MemoryError | None = None
        self.missing = sum(map(len, parts.values()))

    def take_asker(self) -> Future[object]:
        """It will hold this as its outcome, and a cycle would keep the answers alive."""
        asker = self.asker
        del self.asker
        return asker

    def waits_for(self, rank: int) -> bool:
        return any(
            rank in ranks and rank not in self.answers[ident] for ident, ranks in self.parts.items()
        )


class Ledger:
    """Events go in, and the questions that they settle come out. `lost` is the membership's."""

    def __init__(self, size: int, lost: Mapping[int, Failure]) -> None:
        self.lost = lost
        self._entered: list[dict[str, _Backlog]] = [{} for _ in range(size)]
        #: The latest runs of one lane. They are entered as one, since that takes a step a rank.
        self._joined: Run | None = None
        #: Whether its lane has been found to have room, which only an entry can change.
        self._has_room = False
        self._questions: dict[int, Question] = {}
        #: Those that have had work and are not retired, with the latest last.
        self.streams: dict[str, None] = {}

    @property
    def _backlogs(self) -> list[dict[str, _Backlog]]:
        self._enter_joined()
        return self._entered

    def sent(self, runs: Iterable[Run]) -> None:
        if not (runs := [run for run in runs if run.sites]):
            return
        if len(runs[0].lane.ranks) >= _MANY_RANKS and len({run.lane for run in runs}) == 1:
            for run in runs:
                self._join(run)
        else:
            self._enter_joined()
            self._enter(runs)

    def _join(self, run: Run) -> None:
        if self._joined is None or self._joined.lane is not run.lane:
            self._enter_joined()
            self._joined = Run(run.lane, run.first, 0, [], [])
        joined = self._joined = self._joined._replace(nbytes=self._joined.nbytes + run.nbytes)
        joined.sites.extend(run.sites)
        if (
            len(joined.sites) * _JOINED_SHARE >= WINDOW_COMMANDS
            or joined.nbytes * _JOINED_SHARE >= WINDOW_BYTES
            or self.lost  # whose successors must not be charged with it
        ):
            self._enter_joined()

    def _enter_joined(self) -> None:
        if self._joined is not None:
            run, self._joined = self._joined, None
            self._enter([run])

    def _enter(self, runs: list[Run]) -> None:
        self._has_room = False
        company: set[str] = set()
        for run in runs:
            span, stream = _Span(run.first, run.nbytes, run.sites, company), run.lane.stream
            company.add(stream)
            self.streams[stream] = self.streams.pop(stream, None)
            for rank in run.lane.ranks:
                if rank not in self.lost:
                    backlogs = self._entered[rank]
                    if stream not in backlogs:
                        backlogs[stream] = _Backlog()
                    backlogs[stream].add(span)

    def retire(self, streams: Sequence[str]) -> list[str]:
        """Forgets those that no rank has work on, nor work that could be receiving from them."""
        if not streams:
            return []
        logs = (log for backlogs in self._backlogs for log in backlogs.values())
        companies = {id(span.company): span.company for log in logs for span in log.spans}
        busy = set().union(*companies.values())
        finished = [stream for stream in streams if stream not in busy]
        for stream in finished:
            del self.streams[stream]
            for backlogs in self._backlogs:
                backlogs.pop(stream, None)
        return finished

    def progressed(self, rank: int, first_uncompleted_ident: Mapping[str, int]) -> None:
        for stream, backlog in self._backlogs[rank].items():
            backlog.trim(first_uncompleted_ident.get(stream, 0))

    def window_is_full(self, lane: Lane) -> bool:
        is_joining = self._joined is not None and lane is self._joined.lane
        if is_joining and self._has_room:
            return False
        backlogs = (self._entered[rank].get(lane.stream) for rank in lane.ranks)
        if any(backlog is not None and backlog.full for backlog in backlogs):
            return True
        self._has_room |= is_joining
        return False

    def site_of(self, rank: int, ident: int) -> Site | None:
        """Known until the rank reports that it is past the command."""
        return self._find(rank, ident)[1]

    def last_finished(self, rank: int) -> Site | None:
        finished = (backlog.finished for backlog in self._backlogs[rank].values())
        return max(finished, key=lambda each: each[0], default=(0, None))[1]

    def _find(self, rank: int, ident: int) -> tuple[str | None, Site | None]:
        for stream, backlog in self._backlogs[rank].items():
            for span in backlog.spans:
                if 0 <= ident - span.first < len(span.sites):
                    return stream, span.sites[ident - span.first]
        return None, None

    def holding_up(self, asker: Future[object]) -> list[tuple[int, str | None]]:
        """The ranks and streams that owe `asker` an answer. No stream means a pipe."""
        return [
            (rank, self._find(rank, ident)[0])
            for ident, question in self._questions.items()
            if ident >= 0 and question.asker is asker
            for rank in question.parts[ident]
            if rank not in question.answers[ident]
        ]

    def filling(self, lane: Lane) -> list[tuple[int, str | None]]:
        """The ranks on which the lane's window is full."""
        backlogs = {rank: self._backlogs[rank].get(lane.stream) for rank in lane.ranks}
        return [(rank, lane.stream) for rank, log in backlogs.items() if log and log.full]

    def unfinished_sites(self, rank: int) -> list[Site]:
        """The first few of each stream, as far as the rank has reported."""
        spans = (list(backlog.spans)[:4] for backlog in self._backlogs[rank].values())
        return [site for some in spans for span in some for site in span.sites[:4]]

    def asked(self, question: Question) -> list[Question]:
        for rank, failure in self.lost.items():
            if question.waits_for(rank):
                question.failure = failure
                return [question]
        if not question.missing:
            return [question]
        self._questions.update(dict.fromkeys(question.parts, question))
        return []

    def answered_alike(self, ranks: Sequence[int], ident: int, value: object) -> list[Question]:
        """A failure waits for the other ranks too: one of them may know an earlier cause."""
        question = self._questions.get(ident)
        if question is None:
            return []
        if isinstance(value, Failure) and (question.failure is None or value < question.failure):
            question.failure = value
        elif type(value) is MemoryError:
            question.shortage = value
        question.answers[ident].update(dict.fromkeys(ranks, value))
        question.missing -= len(ranks)
        return [] if question.missing else self._settle([question])

    def worker_lost(self, failure: Failure) -> list[Question]:
        self._backlogs[failure.rank].clear()
        doomed = [question for question in self._open() if question.waits_for(failure.rank)]
        for question in doomed:
            question.failure = failure
        return self._settle(doomed)

    def closed(self) -> list[Question]:
        for backlogs in self._backlogs:
            backlogs.clear()
        return self._settle(self._open())

    def _open(self) -> list[Question]:
        return list(dict.fromkeys(self._questions.values()))

    def _settle(self, questions: Iterable[Question]) -> list[Question]:
        settled = list(questions)
        for question in settled:
            for ident in question.parts:
                del self._questions[ident]
        return settled
