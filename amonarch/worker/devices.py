"""All that differs between CPU and CUDA. Each method acts on the calling thread's stream."""

from __future__ import annotations

import datetime
from typing import Any

import torch

from amonarch.protocol.data import Data
from amonarch.protocol.metadata import Meta

# Peers may wait for a rank that sits in a debugger. The controller ends waits that cannot finish.
FOREVER = datetime.timedelta(days=24)


#: The CPU has none, since its work is done when a call returns.
DeviceEvent = torch.cuda.Event | None


class Device:
    """As it is, the CPU."""

    #: The type of the tensors that `backend` moves.
    type = "cpu"
    #: Whether work is only enqueued when a call returns.
    asynchronous = False

    def open_stream(self, name: str) -> None:
        """Puts this thread on the stream. One name is one stream, whichever thread asks."""

    def record(self) -> DeviceEvent:
        """An event that fires when the work enqueued so far is done."""

    def wait(self, event: DeviceEvent) -> None:
        """Holds later work back until the event fires, without blocking the thread."""
        if event is not None:
            torch.cuda.current_stream().wait_event(event)

    def finish(self, event: DeviceEvent) -> None:
        """Blocks the thread until the event fires."""
        if event is not None:
            event.synchronize()

    def has_fired(self, event: DeviceEvent) -> bool:
        return event is None or event.query()

    def share(self, tensor: torch.Tensor) -> None:
        """Keeps the allocator from reusing a borrowed tensor while this stream works on it."""

    def upload(self, host: torch.Tensor, meta: Meta) -> torch.Tensor:
        return host.to(meta.device)

    def download(self, tensor: torch.Tensor) -> Data:
        """A snapshot, which is complete once a later event has fired."""
        return Data.snapshot(tensor)

    def backend(self, store: torch.distributed.Store, rank: int, size: int) -> object:
        """A communicator for tensors on the device, or `None` if the host's serves."""


class Cuda(Device):
    type = "cuda"
    asynchronous = True

    def __init__(self, index: int) -> None:
        self._index = index
        self._streams: dict[str, torch.cuda.Stream] = {}
        torch.cuda.set_device(index)
        torch.cuda.init()

    def open_stream(self, name: str) -> None:
        torch.cuda.set_device(self._index)
        if name not in self._streams:
            self._streams[name] = torch.cuda.Stream()
        torch.cuda.set_stream(self._streams[name])

    def record(self) -> torch.cuda.Event:
        event = torch.cuda.Event(blocking=True)
        event.record()
        return event

    def share(self, tensor: torch.Tensor) -> None:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream())

    def upload(self, host: torch.Tensor, meta: Meta) -> torch.Tensor:
        if meta.device != "cuda":
            return host.to(meta.device)
        # Torch's pinned allocator keeps the staging buffer until the copy has run.
        return meta.empty().copy_(host.pin_memory(), non_blocking=True)

    def download(self, tensor: torch.Tensor) -> Data:
        if not tensor.is_cuda:
            return Data.snapshot(tensor)
        meta = Meta.of(tensor).dense()
        staged = torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, pin_memory=True)
        return Data(staged.copy_(tensor.detach(), non_blocking=True), meta)

    def backend(self, store: torch.distributed.Store, rank: int, size: int) -> object:
        torch.cuda.set_device(self._index)
        nccl: Any = torch.distributed.ProcessGroupNCCL  # type: ignore[attr-defined,unused-ignore]
        backend = nccl(store, rank, size, FOREVER)
        # Left to the first collective, connecting would be a wait that nothing can abort.
        backend.eager_connect_single_device(torch.device("cuda", self._index))
        return backend
