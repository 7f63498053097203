"""What a command can reach while it runs."""

from __future__ import annotations

import errno
import functools
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from amonarch.protocol.debugging import Event
from amonarch.protocol.metadata import Meta
from amonarch.protocol.replies import Failed, Failure, Origin, Reply
from amonarch.shipping.exceptions import pickle_error, text_of
from amonarch.worker.comms.groups import Group
from amonarch.worker.comms.queues import BoundedQueue
from amonarch.worker.comms.registry import Groups
from amonarch.worker.comms.turnstile import Ticket, Turnstile
from amonarch.worker.debug.channel import Switchboard
from amonarch.worker.debug.frames import OUR_FILES
from amonarch.worker.debug.remains import Remains
from amonarch.worker.debug.runner import Runner
from amonarch.worker.devices import Device
from amonarch.worker.doubts import NO_DOUBTS, Doubt, DoubtSet
from amonarch.worker.nccl.communicators import Communicators
from amonarch.worker.nccl.verdicts import Blame
from amonarch.worker.poison import Poison
from amonarch.worker.threads import Job

_SHORTAGES = ("can't allocate memory", "can't start new thread", "Too many open files")


class Hosted(Protocol):
    """A group for users' functions."""

    members: tuple[int, ...]
    in_call: bool

    def retire(self) -> None: ...


@dataclass
class Shared:
    """The state that a worker's streams share. `env` maps refs to values."""

    rank: int
    size: int
    device: Device
    groups: Groups
    reply: Callable[[Reply | Event], None]
    forward_output: Callable[..., None]
    stall_after: float = 60.0
    #: A `reply` that is done with its tensors when it returns, where that saves a copy.
    reply_borrowed: Callable[[Reply], None] | None = None
    remains: Remains = field(default_factory=Remains)
    env: dict[int, Any] = field(default_factory=dict)
    poison: Poison = field(default_factory=Poison)
    turnstile: Turnstile = field(default_factory=Turnstile)
    meetings: dict[object, Any] = field(default_factory=dict)
    mailboxes: dict[tuple[str, str], BoundedQueue[list[torch.Tensor]]] = field(default_factory=dict)
    #: For tensors on the device, by the two streams of a route and the ranks that it connects.
    outlets: dict[tuple[str, str, tuple[int, ...]], Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.communicators = Communicators(self.groups, self.poison.doubts)
        self.board = Switchboard(self._reply_after_output)

    def _reply_after_output(self, reply: Reply | Event) -> None:
        self.forward_output()
        self.reply(reply)


class Context:
    """One stream's view. `ident` is the running command; in a `replay`, `step` is within it."""

    def __init__(self, shared: Shared, stream: str, when_done: Callable[[Job], None]) -> None:
        self.shared = shared
        self.rank = shared.rank
        self.device = shared.device
        self.poison = shared.poison
        self.stream = stream
        #: Calls its argument once the device has finished the work enqueued so far.
        self.when_done = when_done
        self.ident = 0
        self.step = 0
        self.origin: Origin = ()
        self.first_failure: Failure | None = None
        #: Those about the inputs of the running op or call. Generated code cannot follow each
        #: value, so while it `lumps` them, these are about all that it has read or received.
        self.doubts = NO_DOUBTS
        self.lumps = False
        #: Those that must be decided before the stream's work so far counts as complete.
        self.unsettled: list[Doubt] = []
        #: Decided once all members have left the last function that had a process group.
        self.last_call = NO_DOUBTS
        self.replay: int | None = None
        #: The same, if peers may be running it as one CUDA graph. They then give no verdict until
        #: this rank has launched all its collectives, so it must wait for none of this replay's.
        self.graph: int | None = None
        self.epoch = 0
        self.running: str | None = None
        self.runner = Runner(stream)
        self.generator = functools.cache(torch.Generator)
        #: By seed, where the random ops of a replay draw in turn from generators of its own.
        self.draws: dict[int, torch.Generator] = {}
        self.graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()
        self.hosted_groups: dict[tuple[int, ...], Hosted] = {}
        self.channels: dict[Group, BoundedQueue[Job | None]] = {}

    @property
    def ticket(self) -> Ticket:
        """The running command's place in the turnstile's line."""
        if self.replay is None:
            return "command", self.ident, 0
        return "replay", self.replay, self.step

    def doubts_about(self, values: Iterable[object]) -> DoubtSet:
        own = self.poison.doubts.about(values)
        return self.doubts if own <= self.doubts else self.doubts | own

    def inherit(self, doubts: Iterable[Doubt]) -> None:
        """They are about values that have come from outside the stream."""
        if self.lumps and doubts:
            self.doubts = self.doubts.union(doubts)

    def answer_for(self, doubts: Sequence[Doubt]) -> None:
        """They are about one launch of this stream's, and so are decided together."""
        self.unsettled += doubts[-1:]
        self.inherit(doubts)

    def settled(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Waits until it is known which of them have failed, so that they can leave the worker."""
        self.poison.doubts.settle(self.doubts_about(tensors))
        if (failure := self.poison.doubts.settle(self.doubts)) is None:
            return tensors
        return [self.poison.filler(Meta.of(tensor), failure) for tensor in tensors]

    def blame(self, report: bool = True) -> Blame:
        """Stands for `fail` on another thread, when the stream may have gone on."""
        blank = Failure(self.ident, self.step, self.rank, "", origin=self.origin)
        reply = self.shared.reply

        def blame(error: BaseException) -> Failure:
            failure = blank._replace(text=format_error(error), exception=pickle_error(error))
            if report:
                reply(Failed(failure))
            return failure

        return blame

    def fail(self, error: BaseException) -> Failure:
        """Reports that the running command raised `error`, unless it was given garbage."""
        doubts = self.doubts
        if self.graph is not None:
            doubts = frozenset(each for each in doubts if each.graph != self.graph or each.failure)
        if cause := self.poison.doubts.settle(doubts):
            self.first_failure = self.first_failure or cause
            return cause
        if _is_shortage(error):
            # Frames hold what has run out, and both this report and the next call need some.
            self.shared.remains.release()
            traceback.clear_frames(error.__traceback__)
        else:
            self.shared.remains.keep(self.ident, self.step, self.stream, error)
        try:
            return self._report(error)
        except MemoryError:
            self.shared.remains.release()
        return self._report(MemoryError(f"a {type(error).__name__} was too large to report"))

    def _report(self, error: BaseException) -> Failure:
        text, exception = format_error(error), pickle_error(error)
        failure = Failure(self.ident, self.step, self.rank, text, exception, self.origin)
        self.shared.reply(Failed(failure))
        self.first_failure = self.first_failure or failure
        return failure


def _is_shortage(error: BaseException) -> bool:
    """Whether memory, threads or descriptors have run out."""
    if isinstance(error, OSError):
        return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
    if type(error) is RuntimeError:
        return any(words in str(error) for words in _SHORTAGES)
    return isinstance(error, MemoryError | torch.OutOfMemoryError)


def format_error(error: BaseException) -> str:
    try:
        report = traceback.TracebackException.from_exception(error)
        parts = [report]
        for part in parts:
            part.stack[:] = [at for at in part.stack if not at.filename.startswith(OUR_FILES)]
            parts += filter(None, (part.__cause__, part.__context__, *(part.exceptions or ())))
        return "".join(report.format())
    except Exception:  # it runs the error's own code, and needs memory
        return f"{type(error).__name__}: {text_of(error)}\n"
