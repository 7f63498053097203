"""Races as lists of events, with no socket and no sleep."""

import sys

import pytest

from amonarch.controller.failures import Failures
from amonarch.controller.ledger import WINDOW_BYTES, WINDOW_COMMANDS, Ledger, Question
from amonarch.controller.membership import NEXT, Membership, RankEvent, RankState
from amonarch.controller.outbox import Entry, Outbox, Run, batches
from amonarch.protocol.replies import LOST, Failure

SITE = (sys._getframe().f_code, 0)
BOTH = range(2)


def failure(ident, rank):
    return Failure(ident, 0, rank, "text")


def test_idents_follow_the_order_of_issue_and_a_delete_follows_every_use():
    outbox = Outbox()
    whole, part = outbox.lane_for(BOTH, "main"), outbox.lane_for(range(1), "main")
    outbox.add(Entry(whole, ("make",), SITE))
    outbox.add(Entry(part, ("use",), SITE))
    whole.pending.append(7)  # a finalizer
    outbox.add(Entry(part, ("more",), SITE))
    runs = outbox.take(steady=False)
    assert [(run.first, run.commands) for run in runs] == [
        (0, [("make",)]),
        (1, [("use",), ("more",)]),
        (3, [7]),
    ]
    sent = {tuple(ranks): [run[3] for run in batch.runs] for ranks, batch in batches(runs, 0)}
    assert sent == {(0,): [run.commands for run in runs], (1,): [[("make",)], [7]]}
    assert outbox.take(steady=False) == []


def sizes_of_batches(outbox, commands):
    """Of so many commands, and then a fetch that takes the rest along."""
    lane, sizes = outbox.lane_for(BOTH, "main"), []
    for left in reversed(range(commands)):
        outbox.add(Entry(lane, ("op",), SITE))
        if not (left and outbox.room):
            sizes += [len(run.sites) for run in outbox.take(steady=bool(left))]
    return sizes


def test_batches_shrink_before_a_fetch_that_is_due():
    outbox = Outbox(clock=lambda: 0.0)
    first, second = sizes_of_batches(outbox, 5000), sizes_of_batches(outbox, 5000)
    assert sum(first) == sum(second) == 5000 and len(second) < 20
    assert min(first[-2:]) > 200 and max(second[-2:]) <= 64 < 500 < max(second)


def test_a_slow_flow_fills_its_batches_before_the_timer_sends_them():
    outbox, seconds_each = None, 50e-6
    outbox = Outbox(clock=lambda: outbox.next_ident * seconds_each if outbox else 0.0)
    largest = max(sizes_of_batches(outbox, 5000))
    assert 100 < largest < 0.016 / seconds_each


def test_a_site_whose_command_was_interrupted_takes_no_ident():
    outbox = Outbox()
    lane = outbox.lane_for(BOTH, "main")
    outbox.sites.append("interrupted")
    outbox.add(Entry(lane, ("first",), SITE))
    outbox.take(steady=True)
    outbox.add(Entry(lane, ("second",), SITE))
    assert [(run.first, run.sites) for run in outbox.take(steady=True)] == [(1, [SITE])]


def test_a_fetch_fails_with_the_earliest_cause_even_if_it_comes_last():
    ledger, question = Ledger(3, {}), Question("asker", {9: range(3)})
    assert ledger.asked(question) == []
    assert ledger.answered_alike([0], 9, 2.5) == ledger.answered_alike([1], 9, failure(5, 1)) == []
    assert ledger.answered_alike([2], 9, failure(3, 2)) == [question]
    assert question.failure == failure(3, 2)


def test_a_lost_worker_settles_only_what_still_waits_for_it():
    members = Membership()
    ledger = Ledger(2, members.lost)
    waiting, past, elsewhere = Question(0, {0: BOTH}), Question(1, {1: BOTH}), Question(2, {2: [0]})
    for question in (waiting, past, elsewhere):
        ledger.asked(question)
    ledger.answered_alike([1], 1, "value")
    assert ledger.worker_lost(members.lose(1, "died")) == [waiting]
    assert ledger.answered_alike([0], 0, "late") == []
    assert ledger.asked(later := Question(3, {3: BOTH})) == [later] and later.failure.rank == 1
    assert ledger.closed() == [past, elsewhere]


def test_the_window_and_the_history_are_per_rank_and_stream():
    ledger, outbox = Ledger(2, {}), Outbox()
    lane, first_rank = outbox.lane_for(BOTH, "main"), outbox.lane_for(range(1), "main")
    ledger.sent([Run(lane, 0, 10 * WINDOW_BYTES, [], [SITE])])
    assert not ledger.window_is_full(lane)
    ledger.sent([Run(lane, 1, 0, [], [SITE] * (WINDOW_COMMANDS + 1))])
    ledger.sent([Run(lane, WINDOW_COMMANDS + 2, 0, [], [SITE])])
    assert ledger.window_is_full(lane) and not ledger.window_is_full(outbox.lane_for(BOTH, "side"))
    ledger.progressed(0, {"main": WINDOW_COMMANDS + 2})
    assert ledger.window_is_full(lane) and not ledger.window_is_full(first_rank)
    assert (ledger.site_of(0, 5), ledger.site_of(1, 5)) == (None, SITE)
    ledger.worker_lost(failure(LOST, 1))
    assert not ledger.window_is_full(lane)


def test_a_failure_seen_from_one_rank_is_not_raised_again_for_another():
    failures = Failures()
    failures.note(failure(4, 0), SITE)
    assert failures.reveal(failure(4, 0)) == SITE
    failures.note(failure(4, 1), SITE)
    for ident in range(10, 100_000):
        failures.note(failure(ident, 0), SITE)
    unseen = failures.take_unseen()
    assert unseen[0] == (failure(10, 0), SITE) and len(unseen) <= 10_000
    assert failures.take_unseen() == []


EVENTS = {
    RankEvent.GREET: lambda members: members.greet(1),
    RankEvent.LOSE: lambda members: members.lose(1, "died"),
    RankEvent.REPLACE: lambda members: members.replace(1, first_ref=10),
}
WAY_TO = {
    RankState.LIVE: [],
    RankState.LOST: [RankEvent.LOSE],
    RankState.REPLACING: [RankEvent.LOSE, RankEvent.REPLACE],
}


@pytest.mark.parametrize("event", RankEvent)
@pytest.mark.parametrize("state", RankState)
def test_a_rank_follows_the_table_and_nothing_else_moves_it(state, event):
    members = Membership()
    for earlier in WAY_TO[state]:
        EVENTS[earlier](members)
    if (state, event) in NEXT:
        EVENTS[event](members)
    else:
        with pytest.raises(AssertionError, match=f"rank 1 is {state.name}"):
            EVENTS[event](members)
    now = NEXT.get((state, event), state)
    assert (members.state(0), members.state(1)) == (RankState.LIVE, now)
    assert list(members.lost) == [1] * (now is RankState.LOST)
    assert members.replacing(BOTH) == [1] * (now is RankState.REPLACING)


def test_a_ref_is_lost_with_the_first_worker_that_had_it_even_if_that_never_started():
    members = Membership()
    died = members.lose(1, "died")
    members.replace(1, first_ref=10)
    never_came = members.lose(1, "did not come")
    members.replace(1, first_ref=20)
    members.greet(1)
    assert [members.loss_of(ref, BOTH) for ref in (9, 10, 20)] == [died, never_came, None]
    assert members.loss_of(9, [0]) is None and died < never_came
    assert (members.epoch, members.next_epoch(), members.epoch) == (0, 1, 1)


def test_a_stream_retires_when_every_rank_is_past_its_work_and_what_receives_from_it():
    ledger, outbox = Ledger(2, {}), Outbox()
    main, side = outbox.lane_for(BOTH, "main"), outbox.lane_for(BOTH, "side")
    ledger.sent([Run(side, 0, 0, [], [SITE]), Run(main, 1, 0, [], [SITE])])
    ledger.sent([Run(main, 2, 0, [], [SITE])])
    ledger.progressed(0, {"side": 1, "main": 2})
    assert ledger.retire(["side"]) == []
    ledger.progressed(1, {"side": 1})
    assert ledger.retire(["side"]) == []
    ledger.progressed(1, {"side": 1, "main": 2})
    assert ledger.retire(["side", "main"]) == ["side"] and list(ledger.streams) == ["main"]


def test_a_lane_is_forgotten_only_after_its_last_delete():
    outbox = Outbox()
    held, release = outbox.lane_for(BOTH, "held"), outbox.lane_for(BOTH, "side").pending.append
    outbox.prune()
    release(7)
    del release
    outbox.prune()
    assert [run.commands for run in outbox.take(steady=False)] == [[7]]
    outbox.prune()
    assert outbox.lanes() == [held]
