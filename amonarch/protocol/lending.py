"""What the commands of a loan mean, to a worker and to the simulator. No I/O and no locks."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from typing import Generic, TypeVar

from amonarch.protocol.commands import FirstUse, Lend, Reclaim, Used

K = TypeVar("K")
T = TypeVar("T")
#: A point in a stream's work that another can wait for: a device's event, or a simulated task.
Mark = TypeVar("Mark")
LoanCommand = Lend | FirstUse | Used | Reclaim


class Lending(Generic[T, Mark]):
    """What the two streams of a loan share. `offered` is `None` until the owner has come."""

    offer_event: Mark
    use_event: Mark

    def __init__(self) -> None:
        self.offered: Sequence[T] | None = None
        self.uses = 0

    def allows(self, command: LoanCommand) -> bool:
        """Whether the other stream has come far enough."""
        if isinstance(command, FirstUse):
            return self.offered is not None
        return not isinstance(command, Reclaim) or self.uses >= command.uses

    def run(
        self,
        command: LoanCommand,
        mark: Callable[[], Mark],
        wait: Callable[[Mark], object],
        offered: Sequence[T] = (),
    ) -> Sequence[T]:
        """Runs a command that it `allows`, on the stream that `mark` and `wait` act on.

        It returns what it lets go of: to the borrower at `FirstUse`, and to nobody at `Reclaim`.
        """
        match command:
            case Lend():
                self.offered, self.offer_event = offered, mark()
                return ()
            case Used():
                self.uses, self.use_event = self.uses + 1, mark()
                return ()
            case FirstUse():
                wait(self.offer_event)
            case Reclaim() if command.uses:
                wait(self.use_event)
        return self.withdraw()

    def withdraw(self) -> Sequence[T]:
        if not (offered := self.offered):
            return ()
        self.offered = ()
        return offered


def meet(table: MutableMapping[K, T], key: K, ours: T) -> T:
    """Whichever stream comes first leaves its own on the table, and the second takes it off."""
    found = table.setdefault(key, ours)  # one step, so two threads need no lock
    if found is not ours:
        del table[key]
    return found
