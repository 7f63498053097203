"""A loan's life as a list of acts, with no process."""

import itertools

import pytest

from amonarch.handles.loans import LoanLife, Phase

ACTS = (LoanLife.use, LoanLife.give_back, LoanLife.save, lambda loan: loan.save(False))


@pytest.fixture
def loan():
    return LoanLife("tensor")


def test_uses_are_counted_until_the_tensor_is_given_back(loan):
    loan.use(), loan.use()
    assert (loan.phase, loan.uses, loan.owned) == (Phase.IN_USE, 2, "tensor")
    loan.give_back(), loan.give_back()
    assert (loan.phase, loan.uses, loan.owned) == (Phase.RETURNED, 2, None)


def test_a_returned_loan_counts_no_use_that_its_owner_would_not_wait_for(loan):
    loan.give_back()
    with pytest.raises(AssertionError, match="RETURNED, where USE cannot happen"):
        loan.use()
    assert loan.uses == 0


def test_any_acts_are_undone_through_the_same_states():
    for acts in itertools.product(ACTS, repeat=4):
        loan, history = LoanLife("tensor"), []
        for act in acts:
            if act is not LoanLife.use or loan.phase is not Phase.RETURNED:
                history.append((dict(vars(loan)), act(loan)))
        for before, undo in reversed(history):
            undo()
            assert vars(loan) == before


def test_a_block_that_is_rolled_back_leaves_another_tasks_use(loan):
    loan.use()
    undo_the_blocks = loan.use()
    loan.use()
    undo_the_blocks()
    assert (loan.phase, loan.uses) == (Phase.IN_USE, 2)


def test_a_cancelled_loan_keeps_nothing_for_backward(loan):
    loan.save()
    loan.cancel()
    assert (loan.phase, loan.owned, loan.saved) == (Phase.RETURNED, None, False)
