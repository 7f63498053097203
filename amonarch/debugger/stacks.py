"""What the ranks are doing: asking, following who waits for whom, and putting it in words."""

from __future__ import annotations

import contextlib
import textwrap
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from amonarch.controller.backend import Backend
from amonarch.controller.future import Future, combine, on_settled, settle
from amonarch.controller.sites import describe
from amonarch.errors import WorkerLost
from amonarch.protocol.debugging import Activity, AskActivity, Interrupt
from amonarch.protocol.messages import Message

#: A rank and one of its streams. No stream means a pipe, or in `waits_for`, any.
RankStream = tuple[int, str | None]
#: The ranks that answered, and their busy streams.
Activities = dict[int, list[Activity]]

T = TypeVar("T")
U = TypeVar("U")

_NAMED_RANKS = 8
_SILENT_PATIENCE = 5.0


class Stacks(str):
    """Text that a notebook or a REPL shows as it prints."""

    def __repr__(self) -> str:
        return str(self)


def stacks(controller: Backend, ranks: Sequence[int]) -> Future[Stacks]:
    def finish(survey: Activities) -> Stacks:
        return Stacks(describe_all(controller, survey, ranks))

    return those_that_answer(ask_each(controller, AskActivity, ranks), finish)


def interrupt(controller: Backend, ranks: Sequence[int]) -> Future[list[int]]:
    def finish(answers: dict[int, bool]) -> list[int]:
        return [rank for rank, interrupted in answers.items() if interrupted]

    return those_that_answer(ask_each(controller, Interrupt, ranks), finish)


def ask_each(
    controller: Backend, message: Callable[[int], Message], ranks: Sequence[int] | None = None
) -> dict[int, Future[Any]]:
    """One question a rank, so that a lost or silent one does not hide the others."""
    return {
        rank: controller.ask([rank], message, only_answer, while_closing=True)
        for rank in ranks or controller.layout.ranks
    }


def those_that_answer(
    asked: Mapping[int, Future[U]], finish: Callable[[dict[int, U]], T]
) -> Future[T]:
    """Leaves out ranks that are lost, or that stay silent for a while."""
    whole: Future[T] = Future(lambda _: finish(collect(asked, 0)))
    timer = threading.Timer(_SILENT_PATIENCE, settle, (whole, None))
    timer.name, timer.daemon = "amonarch-timer", True
    timer.start()
    on_settled(whole, timer.cancel)
    on_settled(combine(list(asked.values()), list), lambda: settle(whole, None))
    return whole


def only_answer(answers: list[dict[int, U]]) -> U:
    (answer,) = answers[0].values()
    return answer


def collect(asked: Mapping[int, Future[U]], patience: float) -> dict[int, U]:
    deadline, answers = time.monotonic() + patience, {}
    for rank, future in asked.items():
        with contextlib.suppress(TimeoutError, WorkerLost):
            answers[rank] = future.result(deadline - time.monotonic())
    return answers


def waits_on(survey: Activities, start: Iterable[RankStream], held: Collection[RankStream]) -> bool:
    """Whether any of `start` is one of `held`, or cannot finish before one of them does."""
    todo, seen = list(start), set()
    while todo:
        place = rank, stream = todo.pop()
        if place in held:
            return True
        if place in seen:
            continue
        seen.add(place)
        for activity in survey.get(rank, ()):
            if activity.stream == stream:
                for peer, name in activity.waits_for:
                    names = [name] if name else [None, *(a.stream for a in survey.get(peer, ()))]
                    todo += [(peer, each) for each in names]
    return False


def name_ranks(controller: Backend, ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]} ({controller.coords_of(ranks[0])})"
    if len(ranks) > 2 and list(ranks) == list(range(ranks[0], ranks[-1] + 1)):
        return f"ranks {ranks[0]}-{ranks[-1]}"
    more = f" and {len(ranks) - _NAMED_RANKS} more" if len(ranks) > _NAMED_RANKS else ""
    return f"ranks {', '.join(map(str, ranks[:_NAMED_RANKS]))}{more}"


def describe_all(controller: Backend, survey: Activities, ranks: Sequence[int]) -> str:
    busy = [(rank, activity) for rank in ranks for activity in survey.get(rank, ())]
    parts = [describe_busy(controller, survey, busy)] if busy else []
    for state, those in (
        ("idle", [rank for rank in ranks if survey.get(rank) == []]),
        ("no answer", [rank for rank in ranks if rank not in survey]),
    ):
        if those:
            parts.append(f"{name_ranks(controller, those)}: {state}")
    return "\n".join(parts)


def describe_busy(
    controller: Backend, survey: Activities, busy: Sequence[tuple[int, Activity]]
) -> str:
    """A paragraph for each set of ranks with the same stack in the same command."""
    groups: dict[tuple[str, int, str, tuple[int, ...]], list[tuple[int, Activity]]] = {}
    for rank, activity in sorted(busy, key=lambda pair: (pair[1].ident, pair[0])):
        key = (activity.stream, activity.ident, activity.stack, _absent(survey, rank, activity))
        groups.setdefault(key, []).append((rank, activity))
    paragraphs = []
    for (*_, absent), members in groups.items():
        rank, activity = members[0]
        who = name_ranks(controller, [rank for rank, _ in members])
        seconds = max(each.seconds for _, each in members)
        lines = [f"{who}, stream {activity.stream}: in {activity.name} for {seconds:.1f} s"]
        if site := activity.origin or controller.site_of(rank, activity.ident):
            lines += ["  Issued at:", textwrap.indent(describe(site), "  ")]
        if activity.stack:
            lines += ["  On the worker:", textwrap.indent(activity.stack.rstrip(), "  ")]
        doing: dict[str, list[int]] = {}
        for peer in absent:
            doing.setdefault(_doing(survey, peer, activity.stream), []).append(peer)
        for what, peers in doing.items():
            lines.append(f"  Not arrived: {name_ranks(controller, peers)}, {what}")
        paragraphs.append("\n".join(lines))
    return "\n".join(paragraphs)


def _absent(survey: Activities, rank: int, activity: Activity) -> tuple[int, ...]:
    def arrived(peer: int) -> bool:
        return any(
            other.in_collective and (other.ident, other.step) == (activity.ident, activity.step)
            for other in survey.get(peer, ())
        )

    peers = sorted({peer for peer, _ in activity.waits_for} - {rank})
    return tuple(peer for peer in peers if activity.in_collective and not arrived(peer))


def _doing(survey: Activities, rank: int, stream: str) -> str:
    if rank not in survey:
        return "not answering"
    activities = [each for each in survey[rank] if each.stream == stream] or survey[rank]
    return " and ".join(f"in {each.name} on stream {each.stream}" for each in activities) or "idle"
