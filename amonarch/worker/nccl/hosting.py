"""A function's `torch.distributed` calls on a device, which are launched before they are checked.

On the host, a call waits until its peers have announced one that fits. Here a clerk makes the same
announcements behind the function's back, in the same order. If it finds a fault, it aborts the
kernels, which would otherwise wait for good.
"""

from __future__ import annotations

import collections
import contextlib
import datetime
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.distributed as dist

from amonarch.protocol.replies import Failure
from amonarch.torch_compat.nccl import Nccl
from amonarch.worker.comms.groups import Group
from amonarch.worker.context import Context
from amonarch.worker.devices import DeviceEvent
from amonarch.worker.doubts import Doubt
from amonarch.worker.hosted.collective_terms import (
    PAIRWISE,
    SPLIT_BY_ROWS,
    describe,
    digest,
    tensors_in,
    terms_of,
)
from amonarch.worker.hosted.conversations import ContiguousCopies, Conversation, Guard, Vigil
from amonarch.worker.nccl.communicators import Communicator
from amonarch.worker.nccl.verdicts import Launch
from amonarch.worker.threads import Job

_LONGEST_BACKLOG = 1024
_ALL_TO_ALL_PARAMETERS = ("output", "input", "output_split_sizes", "input_split_sizes", "opts")


class Clerk:
    """Runs one call's checks in order. After the first that raises, it skips the others."""

    def __init__(self, vigil: Vigil, failure_for: Callable[[Exception], Failure]) -> None:
        self.failure: Failure | None = None
        #: Those that have kernels to abort.
        self.communicators: dict[Communicator, None] = {}
        self._vigil, self._failure_for = vigil, failure_for
        self._error: Exception | None = None
        self._thread: ThreadPoolExecutor | None = None
        self._backlog: collections.deque[Future[None]] = collections.deque()

    def check(self, job: Callable[[], object]) -> None:
        """Raises what an earlier check has found."""
        self._catch_up(_LONGEST_BACKLOG)
        thread = self._thread or ThreadPoolExecutor(1, "amonarch-clerk", self._vigil.stand_in)
        self._backlog.append(thread.submit(self._run, job))
        self._thread = thread

    def drain(self) -> None:
        self._catch_up(0)

    def finish(self, job: Job) -> None:
        """Runs `job` after the checks, even if one has failed."""
        if self._thread is None:
            job()
        else:
            self._thread.submit(job)
            self._thread.shutdown(wait=False)

    def _catch_up(self, but: int) -> None:
        while len(self._backlog) > but:
            self._backlog[0].result()
            self._backlog.popleft()
        if self._error is not None:
            raise self._error

    def _run(self, job: Callable[[], object]) -> None:
        if self.failure is not None:
            return
        try:
            job()
        except Exception as error:
            self.failure = self._failure_for(error)
            self._error = error.with_traceback(None)
            for communicator in list(self.communicators):
                communicator.leave(self.failure)


class _Posting(dist.Work):
    """Stands for sends and receives, which may be launched later and may run on copies."""

    def __init__(self) -> None:
        super().__init__()
        self.work: dist.Work | None = None
        self.calls: list[Callable[[], object]] = []
        self.at_launch: list[Callable[[], object]] = []
        self.at_wait: list[Callable[[], object]] = []
        #: The number of calls after which it is launched, if that is known.
        self.expected = 0

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """Orders the stream. NCCL's own timeout would abort the communicator unseen."""
        if self.work is not None:
            self.work.wait()
        while self.at_wait:
            self.at_wait.pop(0)()
        return True

    def is_completed(self) -> bool:
        return not self.calls and (self.work is None or self.work.is_completed())

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        self.wait()
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result([])
        return future


class DeviceConversation(Conversation):
    def __init__(
        self,
        vigil: Vigil,
        group: Group,
        inner: dist.ProcessGroup,
        guard: Guard,
        context: Context,
        communicator: Communicator,
        clerk: Clerk,
    ) -> None:
        super().__init__(vigil, group, inner, guard)
        #: Whether the function's results can depend on its peers.
        self.has_communicated = False
        self._context, self._ticket = context, context.ticket
        self._communicator, self._clerk = communicator, clerk
        self._inputs, self._blame = [(None, context.doubts)], context.blame()
        self._batch: _Posting | None = None
        self._has_host_postings = False
        self._unawaited: dict[_Posting, None] = {}
        self._last_collective: dist.Work | None = None
        self._messages: collections.Counter[tuple[str, int]] = collections.Counter()

    def collective(
        self, method: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> dist.Work | None:
        self.has_communicated = True
        if all(tensor.is_cpu for tensor in tensors_in([*args, *kwargs.values()])):
            self._clerk.drain()
            if method == "barrier":  # NCCL's would wait for the device where nothing can end it
                self._context.device.finish(self._context.device.record())
                args, kwargs = (), {}
            return super().collective(method, args, kwargs)
        terms = terms_of(method, args, kwargs, self._group.members, self._group.index)
        if method in SPLIT_BY_ROWS:
            args, kwargs = _with_split_sizes(args, kwargs, self._group.size)
        pattern, known = (method, terms.root), self._communicator.patterns
        connects = method in PAIRWISE and pattern not in known
        with self._launching(functools.partial(self._agree, terms), connects):
            known.add(pattern)
            work, copies, outputs = self._start(method, args, kwargs, terms)
        if work is not None:
            self._last_collective = work
        if copies.made:
            if work is not None:
                work.wait()
            copies.write_back(outputs)
        return work

    def point_to_point(self, method: str, tensors: list[torch.Tensor], *rest: int) -> dist.Work:
        self.has_communicated = True
        if all(tensor.is_cpu for tensor in tensors):
            self._clerk.drain()
            self._has_host_postings = True
            return super().point_to_point(method, tensors, *rest)
        if len(rest) < 2:
            raise ValueError("NCCL cannot receive from any rank; give recv() its `src`")
        peer, tag = rest
        copies, outputs = (
            ContiguousCopies(tensors, widen=False),
            [] if method == "send" else tensors,
        )
        self._vigil.note_written(outputs)
        is_batched = self._batch is not None and self._batch.work is None
        posting = self._batch if self._batch is not None and is_batched else _Posting()
        call = getattr(self._communicator.connect().backend, method)
        posting.calls.append(functools.partial(call, [*map(copies.of, tensors)], peer, 0))
        posting.at_wait.append(functools.partial(copies.write_back, outputs))
        posting.at_wait.append(functools.partial(self._unawaited.pop, posting, None))
        self._shadow(posting, method, tensors, peer, tag)
        if not is_batched or len(posting.calls) == posting.expected:
            self._launch(posting)
        return posting

    def _shadow(
        self, posting: _Posting, method: str, tensors: list[torch.Tensor], peer: int, tag: int
    ) -> None:
        """One byte on the host, which finds its match only if the device's message does."""
        self._messages[method, peer] += 1  # NCCL pairs messages by their order alone
        key = digest(describe(tensors, flat=True), tag, self._messages[method, peer])
        what, posted = describe(tensors), list[dist.Work]()

        def post() -> None:
            byte = torch.zeros(1, dtype=torch.uint8, device="cpu")
            posted.append(self._post(method, [byte], [peer], key, what))

        def awaited() -> None:
            self._clerk.check(lambda: posted[0].wait())

        self._clerk.communicators[self._communicator] = self._unawaited[posting] = None
        self._clerk.check(post)
        # NCCL connects a pair at its first message, and waits for the peer in that launch.
        paired = self._communicator.patterns
        (posting.at_wait if (method, peer) in paired else posting.at_launch).append(awaited)
        paired.add((method, peer))

    def begin_batch(self, expected: int = 0) -> None:
        if expected or self._batch is None or self._batch.work is not None:
            self._batch = _Posting()
            self._batch.expected = expected

    def end_batch(self) -> dist.Work:
        batch, self._batch = self._batch or _Posting(), None
        if batch.calls:
            self._launch(batch)
        elif batch.work is None:
            batch.work = self._last_collective
        return batch

    def _launch(self, posting: _Posting) -> None:
        calls, posting.calls = posting.calls, []
        connects = bool(posting.at_launch)
        while posting.at_launch:
            posting.at_launch.pop()()
        with self._launching(lambda: None, connects) as nccl:
            posting.work = nccl.launch_aside(calls)

    @contextlib.contextmanager
    def _launching(self, check: Job, connects: bool) -> Iterator[Nccl]:
        """A launch that `connects` pairs of members waits for them, so it is checked first."""
        self._clerk.communicators[self._communicator] = None
        self._clerk.check(check)
        try:
            if connects:
                self._clerk.drain()
            self._context.shared.turnstile.wait(self._ticket)
            with self._guard(), self._communicator.launching() as nccl:
                yield nccl
        except BaseException as error:
            # Peers may have launched theirs, and the function may catch this and go on.
            cause = error if isinstance(error, Exception) else RuntimeError("it was interrupted")
            with contextlib.suppress(Exception):
                self._clerk.check(functools.partial(_raise, cause))
                self._clerk.drain()
            raise

    def finish_sends(self) -> None:
        for posting in list(self._unawaited):
            posting.wait()
        if self._has_host_postings:
            self._clerk.drain()
            super().finish_sends()

    def join_stream(self) -> None:
        """The stream waits for what the function did not. NCCL runs those in order."""
        work, self._last_collective = self._last_collective, None
        if work is not None:
            with contextlib.suppress(RuntimeError):  # it was aborted
                work.wait()

    def conclude(self, event: DeviceEvent, doubt: Doubt, failure: Failure | None) -> None:
        """After the checks. What peers have launched stands, even if this function has failed."""
        communicator = self._communicator
        if failure is not None and self._unawaited:
            communicator.leave(failure)
        try:
            communicator.verdicts.expect(Launch(event, self._inputs, [doubt], self._blame))
        except RuntimeError as error:
            self._context.poison.doubts.decide([doubt], [communicator.give_up(error, self._blame)])


def _with_split_sizes(
    args: Sequence[object], kwargs: Mapping[str, object], members: int
) -> tuple[Sequence[object], Mapping[str, object]]:
    """Torch's all-to-all of equal parts fails on a nonblocking communicator, unless it has them."""
    given = dict(zip(_ALL_TO_ALL_PARAMETERS, args, strict=False)) | dict(kwargs)
    (output,) = tensors_in([given["output"]])
    if not given["output_split_sizes"] and output.dim() and not len(output) % members:
        given["output_split_sizes"] = [len(output) // members] * members
    return [given.pop(name) for name in _ALL_TO_ALL_PARAMETERS[: len(args)]], given


def _raise(error: Exception) -> None:
    raise error
