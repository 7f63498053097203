"""What one rank says to its groups in one call of a remote function, checked against its peers."""

from __future__ import annotations

import collections
import contextlib
import datetime
import threading
import time
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist

from amonarch.errors import UsageError
from amonarch.shipping import trees
from amonarch.torch_compat.process_groups import all_gather_flat, source_rank
from amonarch.torch_compat.tensors import storage_key
from amonarch.worker.comms.background import Background
from amonarch.worker.comms.deadlocks import Need, Standstill, who_does_what
from amonarch.worker.comms.groups import Group
from amonarch.worker.context import Context
from amonarch.worker.hosted.collective_terms import (
    Terms,
    describe,
    digest,
    fit_together,
    tensors_in,
    terms_of,
)

_RETURNED = Terms("has returned", "returned")
_ACCUMULATING = ("SUM", "AVG", "PRODUCT")
_FIRST_REPORT, _LONGEST_REPORT = 0.3, 10.0
_OUR_THREADS = ("amonarch-", "stream ", "events of stream ")
_TAGS = 1 << 30

#: Surrounds whatever would leave a group in an unknown state if it raised.
Guard = Callable[[], contextlib.AbstractContextManager[None]]


class Vigil:
    """Reports the long waits of one call, in all its groups, and raises if they cannot end."""

    def __init__(self, context: Context) -> None:
        self.offers: collections.Counter[str] = collections.Counter()
        #: The storages that collectives have written.
        self.written: set[int] = set()
        self.has_returned = False
        #: Frees the peers in a group that the function has broken, and then gone on without.
        self.on_stall: list[Callable[[], object]] = []
        self._context = context
        self._call = repr(context.ticket)
        self._threads = {threading.current_thread()}
        self._bystanders = set(threading.enumerate())

    def stand_in(self) -> None:
        """This thread's waits count as the function's own."""
        self._threads.add(threading.current_thread())

    def note_written(self, tensors: Sequence[torch.Tensor]) -> None:
        self.written.update(map(storage_key, tensors))

    def offer(self, kind: str) -> int:
        self._bystanders.discard(threading.current_thread())
        self.offers[kind] += 1
        return self.offers[kind]

    def waiting(self, doing: str, need: Need, *, may_raise: bool = True) -> Callable[[], None]:
        context, groups = self._context, self._context.shared.groups
        delay, due = _FIRST_REPORT, time.monotonic() + _FIRST_REPORT

        def poll() -> None:
            nonlocal delay, due
            if may_raise:
                self.check()
            if time.monotonic() >= due:
                delay = min(2 * delay, _LONGEST_REPORT)
                due = time.monotonic() + delay
                for callback in self.on_stall:
                    callback()
                state = (doing, need, dict(self.offers), self._is_alone())
                groups.arbiter.report(Standstill(context.stream, self._call, context.rank, *state))

        return poll

    def check(self) -> None:
        if text := self._context.shared.groups.arbiter.verdict(self._context.stream, self._call):
            raise UsageError(
                f"these ranks wait for each other, and none can go on:{text}\nEach send needs a "
                "recv with its tag, dtype and shape in the same call, and ranks must reach sends, "
                "receives and the collectives of different groups in an order that fits"
            ) from None

    def _is_alone(self) -> bool:
        """Whether the function can do nothing more with its groups until this wait ends."""
        if threading.current_thread() not in self._threads:
            return False
        others = set(threading.enumerate()) - self._bystanders
        return self.has_returned or all(each.name.startswith(_OUR_THREADS) for each in others)


class Conversation:
    """With one `group`, whose collectives `inner` runs. As it is, for tensors on the host."""

    def __init__(self, vigil: Vigil, group: Group, inner: dist.ProcessGroup, guard: Guard) -> None:
        self.inner = inner
        self._vigil = vigil
        self._group = group
        self._guard = guard
        self._name = str(digest(group.members))
        self._rank = group.members[group.index]
        self._unfinished: dict[_Followed, None] = {}
        self._received: collections.Counter[int] = collections.Counter()

    def collective(
        self, method: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> dist.Work | None:
        group, vigil = self._group, self._vigil
        terms = terms_of(method, args, kwargs, group.members, group.index)
        self._agree(terms)
        work, copies, outputs = self._start(method, args, kwargs, terms)
        kind = f"{self._name} launched"
        need = Need((kind,), vigil.offer(kind), group.members)
        if work is None:
            return None
        with self._guard():
            group.finish(work, vigil.waiting(f"is in {method}", need))
        if not copies.made:
            return work
        copies.write_back(outputs)
        return _Followed(work, outputs)

    def _agree(self, terms: Terms) -> None:
        if mismatch := self._announce(terms):
            raise UsageError(
                f"the members of a group disagree:{mismatch}\nAll must call the same collectives "
                "in the same order, with the same sizes, dtypes, root and op"
            )

    def _start(
        self, method: str, args: Sequence[object], kwargs: Mapping[str, object], terms: Terms
    ) -> tuple[dist.Work | None, ContiguousCopies, list[torch.Tensor]]:
        tensors = tensors_in([*args, *kwargs.values()])
        outputs = tensors_in(args[:1]) if args else tensors
        copies = ContiguousCopies(tensors, widen=terms.op in _ACCUMULATING)
        if copies.made:
            args, kwargs = trees.replace((args, kwargs), torch.Tensor, copies.of)
        self._vigil.note_written(outputs)
        return getattr(self.inner, method)(*args, **kwargs), copies, outputs

    def point_to_point(self, method: str, tensors: list[torch.Tensor], *rest: int) -> dist.Work:
        *peer, tag = rest
        what = describe(tensors) + (f" with tag {tag}" if tag else "")
        self._vigil.note_written([] if method == "send" else tensors)
        # As part of the tag, so that gloo never pairs unlike messages. It would abort the process.
        return self._post(method, tensors, peer, digest(describe(tensors, flat=True), tag), what)

    def _post(
        self, method: str, tensors: list[torch.Tensor], peer: Sequence[int], key: int, what: str
    ) -> dist.Work:
        group, vigil, name, rank = self._group, self._vigil, self._name, self._rank
        key %= _TAGS
        copies = ContiguousCopies(tensors, widen=False)
        outputs = [] if method == "send" else tensors
        with self._guard():
            try:
                work: dist.Work = getattr(self.inner, method)(
                    [*map(copies.of, tensors)], *peer, key
                )
            except RuntimeError as error:
                group.explain(error)
                raise

        sent, wanted = f"{name} {key} to", f"{name} {key} from"
        if not peer:
            vigil.offer(f"{wanted} any")
            others = tuple(member for member in group.members if member != rank)
            doing = f"waits to receive {what} from any rank"
            need = Need((f"{sent} {rank}",), self._received[key] + 1, others, pooled=True)
        elif method == "send":
            other = group.members[peer[0]]
            doing = f"waits to send {what} to rank {other}"
            kinds = (f"{wanted} {rank}", f"{wanted} any")
            need = Need(kinds, vigil.offer(f"{sent} {other}"), (other,))
        else:
            other = group.members[peer[0]]
            doing = f"waits to receive {what} from rank {other}"
            need = Need((f"{sent} {rank}",), vigil.offer(f"{wanted} {other}"), (other,))

        def wait(timeout: datetime.timedelta) -> None:
            self._unfinished.pop(posting, None)
            # Gloo's own wait can be neither polled nor ended.
            waiting = Background(lambda: work.wait(timeout))
            with self._guard():
                group.finish(waiting, None if timeout else vigil.waiting(doing, need))
            self._received[key] += method != "send"
            if not peer:
                vigil.offer(f"{wanted} {group.members[source_rank(work)]}")
                vigil.offers[f"{wanted} any"] -= 1
            copies.write_back(outputs)

        posting = _Followed(work, outputs, wait)
        self._unfinished[posting] = None
        return posting

    def finish_sends(self) -> None:
        """And receives. One that was left open could meet its match in a later call."""
        for posting in list(self._unfinished):
            posting.wait()

    def take_leave(self) -> None:
        """Until all have returned, since a peer may catch the error and try another collective."""
        while self._announce(_RETURNED):
            pass

    def _announce(self, terms: Terms) -> str | None:
        """What the members are about to do, unless that fits together."""
        group, vigil, kind = self._group, self._vigil, f"{self._name} announced"
        returned = terms is _RETURNED
        ours = torch.tensor(terms.numbers(), device="cpu")
        rows = ours.new_empty(group.size, len(ours))
        with self._guard():
            work = all_gather_flat(group.backend(), rows.view(-1), ours)
            need = Need((kind,), vigil.offer(kind), group.members)
            where = "" if returned else f" in the group of ranks {list(group.members)}"
            group.finish(work, vigil.waiting(terms.doing + where, need, may_raise=not returned))
            if fit_together(rows.tolist()):
                return None
            doings = map(bytes.decode, group.gather_bytes(terms.doing.encode()))
            return who_does_what(zip(group.members, doings, strict=True))


class ContiguousCopies:
    """Gloo takes a tensor's memory for contiguous, and adds half precision in half precision."""

    def __init__(self, tensors: Sequence[torch.Tensor], widen: bool) -> None:
        self.made: dict[int, torch.Tensor] = {}
        for tensor in tensors:
            if widen and tensor.is_cpu and tensor.dtype in (torch.float16, torch.bfloat16):
                self.made[id(tensor)] = tensor.detach().float().contiguous()
            elif not tensor.is_contiguous():
                self.made[id(tensor)] = tensor.detach().contiguous()

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.made.get(id(tensor), tensor)

    def write_back(self, outputs: Sequence[torch.Tensor]) -> None:
        for output in outputs:
            if (copy := self.made.get(id(output))) is None:
                continue
            # An expanded tensor cannot be written, and the root of a broadcast need not be.
            if not output.is_cpu:  # where comparing would wait for the device
                once = tuple(slice(None if step else 1) for step in output.stride())
                output.data[once].copy_(copy[once])
            elif copy.dtype != output.dtype or not torch.equal(output, copy):
                output.data.copy_(copy)


class _Followed(dist.Work):
    """Stands for `work`, which may run on copies. Without `wait`, it has finished."""

    def __init__(
        self,
        work: dist.Work,
        outputs: list[torch.Tensor],
        wait: Callable[[datetime.timedelta], object] | None = None,
    ) -> None:
        super().__init__()
        self._work, self._outputs, self._wait = work, outputs, wait
        self._waiting = threading.Lock()

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        with self._waiting:
            if self._wait is not None:
                self._wait(timeout or datetime.timedelta())
                self._wait = None
        return True

    def is_completed(self) -> bool:
        return self._wait is None

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        self.wait()
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(self._outputs)
        return future

    def source_rank(self) -> int:
        return source_rank(self._work)

    _source_rank = source_rank  # which `torch.distributed.recv` asks
