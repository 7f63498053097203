"""The rules that workers and the simulator share, with no thread and no process."""

import pytest

from amonarch.protocol.commands import FirstUse, Lend, Reclaim, Used
from amonarch.protocol.lending import Lending, meet
from amonarch.protocol.slots import deaths

LEND, FIRST_USE, USED = Lend((0,), (1,)), FirstUse((2,), (3,)), Used((2,))


def run(loan, command, at=None, offered=()):
    """What it let go of, and the marks that it waited for."""
    assert loan.allows(command)
    awaited = []
    return list(loan.run(command, lambda: at, awaited.append, offered)), awaited


def test_the_borrower_waits_for_the_offer_and_the_owner_for_the_last_use():
    loan, reclaim = Lending(), Reclaim((1,), 2)
    assert not loan.allows(FIRST_USE)
    assert run(loan, LEND, "offer", ["tensor"]) == ([], [])
    assert run(loan, FIRST_USE) == (["tensor"], ["offer"])
    for mark in ("first", "last"):
        assert not loan.allows(reclaim)
        assert run(loan, USED, mark) == ([], [])
    assert run(loan, reclaim) == ([], ["last"])


def test_an_unused_loan_ends_without_a_wait_and_lets_go_of_the_tensor():
    loan = Lending()
    run(loan, LEND, "offer", ["tensor"])
    assert run(loan, Reclaim((1,), 0)) == (["tensor"], [])
    assert not loan.withdraw()


def test_withdrawing_before_the_offer_is_no_offer():
    loan = Lending()
    assert not loan.withdraw() and not loan.allows(FIRST_USE)


def test_two_streams_meet_at_what_the_first_brought():
    table, first = {}, Lending()
    assert meet(table, 7, first) is meet(table, 7, Lending()) is first
    assert table == {}


@pytest.mark.parametrize(
    ("named", "kept", "expected"),
    [
        ([], (), []),
        ([(0, 1), (1, 1, 2), (0, 2, 3)], {0, 3}, [[], [1], [2]]),
        ([(0, 1, 2), (1,)], {0}, [[2], [1]]),  # a result that nothing reads goes at once
    ],
)
def test_a_slot_dies_at_the_last_step_that_names_it(named, kept, expected):
    assert deaths(named, kept) == expected
