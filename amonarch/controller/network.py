"""The one way out of a live mesh's controller."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from amonarch.controller.future import Future
from amonarch.protocol.messages import Message


class Network(Protocol):
    """Whatever takes the controller's messages, and feeds the replies to its inbox."""

    def send(self, ranks: Sequence[int], message: Message) -> None: ...

    def work_pending(self) -> None:
        """Asks for `flush_due` to be called after `batch_patience`, and no longer before."""

    def replace(self, rank: int) -> None:
        """Starts a worker for a rank that it reported lost. What is sent from now on is for it.

        It does not raise: a worker that cannot be started is reported lost, later.
        """

    def stop(self, *, drain: bool) -> Future[None]: ...
