"""Torch's NCCL backend, as far as workers use it. Several of its names are private."""

from __future__ import annotations

import contextlib
import datetime
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils import dlpack

_c10d: Any = dist.distributed_c10d
Options = TypeVar("Options")

#: Amonarch aborts communicators itself, and torch's watchdog would end the process for that.
ENVIRONMENT = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    # After an error it would hold up launches for a minute, to let a dump be written.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
    "TORCH_FR_BUFFER_SIZE": "0",
    # Its default of half an hour would end the wait for a peer that sits in a debugger.
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(24 * 24 * 3600),
    # Or the first collective would wait on the host while it connects.
    "NCCL_RUNTIME_CONNECT": "0",
    # Or a capture would wait for its peers to capture too, which each decides for itself.
    "NCCL_GRAPH_REGISTER": "0",
    # Or the order of launches on the host would not order two communicators.
    "NCCL_LAUNCH_ORDER_IMPLICIT": "1",
}


class Nccl:
    """Its calls are ordered on the current stream, so they tell the allocator of no other one."""

    def __init__(
        self, store: dist.Store, index: int, size: int, timeout: datetime.timedelta
    ) -> None:
        options = _c10d.ProcessGroupNCCL.Options()
        options._timeout = timeout
        options.config.blocking = 0  # or another thread could not abort it
        # Torch gives out each priority's streams in turn, and this one must be none of ours.
        options.is_high_priority_stream = True
        self.backend: Any = _c10d.ProcessGroupNCCL(store, index, size, options)
        self.index, self.size = index, size

    def connect(self) -> None:
        self.backend.eager_connect_single_device(torch.device("cuda", torch.cuda.current_device()))
        self.backend._comm_ptr()  # which waits until a nonblocking communicator is ready

    def abort(self) -> None:
        self.backend.abort()

    def has_error(self) -> bool:
        return bool(self.backend.get_error().name != "SUCCESS")

    def all_reduce(self, flat: torch.Tensor, op: dist.ReduceOp.RedOpType) -> None:
        self.backend.allreduce([flat], _in_stream(_c10d.AllreduceOptions(), reduceOp=op))

    def reduce_scatter(
        self, out: torch.Tensor, flat: torch.Tensor, op: dist.ReduceOp.RedOpType
    ) -> None:
        options = _in_stream(_c10d.ReduceScatterOptions(), reduceOp=op)
        self.backend._reduce_scatter_base(out, flat, options)

    def all_gather(self, out: torch.Tensor, flat: torch.Tensor) -> None:
        self.backend._allgather_base(out, flat, _in_stream(_c10d.AllgatherOptions()))

    def all_to_all(self, out: torch.Tensor, flat: torch.Tensor) -> None:
        """A launch of its own. Torch's fails on a nonblocking communicator."""
        ours, theirs = flat.view(self.size, -1), out.view(self.size, -1)
        theirs[self.index].copy_(ours[self.index])
        if peers := [peer for peer in range(self.size) if peer != self.index]:
            self.exchange([(ours[at], at) for at in peers], [(theirs[at], at) for at in peers])

    def broadcast(self, flat: torch.Tensor, root: int) -> None:
        self.backend.broadcast([flat], _in_stream(_c10d.BroadcastOptions(), rootRank=root))

    def exchange(
        self,
        sends: Sequence[tuple[torch.Tensor, int]],
        receives: Sequence[tuple[torch.Tensor, int]],
    ) -> None:
        """Each tensor goes to the member beside it, or comes from that one."""
        with self.together():
            for flat, peer in sends:
                self.backend.send([_unknown_to_allocator(flat)], peer, 0)
            for flat, peer in receives:
                self.backend.recv([_unknown_to_allocator(flat)], peer, 0)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """The calls in it are one launch."""
        self.backend._start_coalescing()
        try:
            yield
        finally:
            work = self.backend._end_coalescing()
        if work is not None:
            work.wait()

    def launch_aside(self, calls: Sequence[Callable[[], object]]) -> dist.Work:
        """Sends and receives as one launch, which the current stream does not wait for yet."""
        self.backend._start_coalescing()
        try:
            for call in calls:
                call()
        finally:
            work: dist.Work = self.backend._end_coalescing()
        return work


def _in_stream(options: Options, **fields: object) -> Options:
    for name, value in {"asyncOp": False, **fields}.items():
        setattr(options, name, value)
    return options


def _unknown_to_allocator(tensor: torch.Tensor) -> torch.Tensor:
    """Torch sends on a stream of its own, and would not reuse the memory until that is idle."""
    return dlpack.from_dlpack(dlpack.to_dlpack(tensor))


#: What `torch.distributed` calls on a group, before and after the operations of one launch.
BEGIN_BATCH, END_BATCH = "_start_coalescing", "_end_coalescing"


def watch_batches(announce: Callable[[Sequence[dist.P2POp]], None]) -> None:
    """`batch_isend_irecv` tells its list first. Before torch 2.14 it batches for no subclass."""
    check = _c10d._check_p2p_op_list

    @functools.wraps(check)
    def checked(operations: Sequence[dist.P2POp]) -> None:
        check(operations)
        announce(operations)

    _c10d._check_p2p_op_list = checked
