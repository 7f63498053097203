"""The life of a loan, as the controller sees it. No I/O and no locks."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")
#: Takes an event back. A block that is rolled back calls these, from its last to its first.
Undo = Callable[[], object]


class Phase(enum.Enum):
    LENT = enum.auto()  # the borrower's stream does not have the tensor yet
    IN_USE = enum.auto()
    RETURNED = enum.auto()


class LoanEvent(enum.Enum):
    USE = enum.auto()
    RETURN = enum.auto()


NEXT = {
    (Phase.LENT, LoanEvent.USE): Phase.IN_USE,
    (Phase.LENT, LoanEvent.RETURN): Phase.RETURNED,
    (Phase.IN_USE, LoanEvent.USE): Phase.IN_USE,
    (Phase.IN_USE, LoanEvent.RETURN): Phase.RETURNED,
    (Phase.RETURNED, LoanEvent.RETURN): Phase.RETURNED,  # a later use needs a loan of its own
}


class LoanLife(Generic[T]):
    """It keeps what is `owned` alive until it is returned. The owner then waits for `uses`.

    `saved` says that autograd may need the lent tensor after the loan is returned.
    """

    def __init__(self, owned: T) -> None:
        self.owned: T | None = owned
        self.phase = Phase.LENT
        self.uses = 0
        self.saved = False

    def use(self) -> Undo:
        return self._move(LoanEvent.USE, uses=1)

    def give_back(self) -> Undo:
        return self._move(LoanEvent.RETURN)

    def save(self, saved: bool = True) -> Undo:
        before, self.saved = self.saved, saved
        return lambda: self.save(before)

    def cancel(self) -> None:
        """Takes back the lending itself."""
        self.give_back()
        self.save(False)

    def _move(self, event: LoanEvent, uses: int = 0) -> Undo:
        phase, owned = self.phase, self.owned
        if (phase, event) not in NEXT:
            raise AssertionError(f"a loan is {phase.name}, where {event.name} cannot happen")
        self.phase = NEXT[phase, event]
        self.owned = None if self.phase is Phase.RETURNED else owned
        self.uses += uses

        def undo() -> None:
            self.phase, self.owned = phase, owned
            self.uses -= uses  # other tasks may have added theirs since

        return undo
