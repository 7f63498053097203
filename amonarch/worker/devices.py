"""All that differs between CPU and CUDA. Each method acts on the calling thread's stream."""

from __future__ import annotations

import datetime
import os
import weakref
from collections.abc import Iterable

import torch

from amonarch.protocol.data import Data
from amonarch.protocol.metadata import Meta
from amonarch.torch_compat import nccl

# Peers may wait for a rank that sits in a debugger. The controller ends waits that cannot finish.
FOREVER = datetime.timedelta(days=24)


#: The CPU has none, since its work is done when a call returns.
DeviceEvent = torch.cuda.Event | None


class Device:
    """As it is, the CPU."""

    #: The type of the tensors that it computes on.
    type = "cpu"
    #: Whether work is only enqueued when a call returns.
    asynchronous = False

    def join(self) -> None:
        """Makes it this thread's device."""

    def open_stream(self, name: str) -> None:
        """Puts this thread on the stream. One name is one stream, whichever thread asks."""

    def open_side_stream(self) -> None:
        """Puts this thread on a stream that no command runs on."""

    def has_own_stream(self, name: str) -> bool:
        """Torch has a fixed number of them, which it gives out in turn."""
        return True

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

    def memory(self) -> dict[str, int]:
        """What a status says of the device's own memory."""
        return {}

    def land(self, values: Iterable[object]) -> None:
        """Waits for copies that may still be reading or writing the host's tensors among them."""

    def upload(self, host: torch.Tensor, meta: Meta) -> torch.Tensor:
        return host.to(meta.device)

    def download(self, tensor: torch.Tensor) -> Data:
        """A snapshot, which is complete once a later event has fired."""
        return Data.snapshot(tensor)

    def staging(self) -> list[torch.UntypedStorage]:
        """The pinned memory of the snapshots that are still alive."""
        return []


class Cuda(Device):
    type = "cuda"
    asynchronous = True

    def __init__(self, index: int) -> None:
        self._index = index
        self._streams: dict[str, torch.cuda.Stream] = {}
        self._staging = weakref.WeakValueDictionary[int, torch.UntypedStorage]()
        os.environ.update(nccl.ENVIRONMENT)
        self.join()
        torch.cuda.init()

    def join(self) -> None:
        torch.cuda.set_device(self._index)

    def open_stream(self, name: str) -> None:
        self.join()
        if name not in self._streams:
            self._streams[name] = torch.cuda.Stream()
        torch.cuda.set_stream(self._streams[name])
        # Autograd's own thread would not know the running function's groups, and streams would
        # queue for it. With one device it gains nothing.
        torch.autograd.set_multithreading_enabled(False)

    def open_side_stream(self) -> None:
        self.join()
        torch.cuda.set_stream(torch.cuda.Stream(priority=-1))  # each priority has its own pool

    def has_own_stream(self, name: str) -> bool:
        return list(self._streams.values()).count(self._streams[name]) == 1

    def record(self) -> torch.cuda.Event:
        event = torch.cuda.Event(blocking=True)
        event.record()
        return event

    def memory(self) -> dict[str, int]:
        """As the driver counts it: with torch's cache, NCCL's buffers and other processes."""
        try:
            free, total = torch.cuda.mem_get_info(self._index)
        except RuntimeError:  # the device has faulted, which its streams report
            return {}
        return {"device_bytes": total - free, "device_capacity": total}

    def land(self, values: Iterable[object]) -> None:
        tensors = (v for v in values if isinstance(v, torch.Tensor) and v.layout is torch.strided)
        # A copy to or from any other memory of the host's has finished when it returns.
        if any(tensor.is_cpu and tensor.is_pinned() for tensor in tensors):
            self.finish(self.record())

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
        storage = staged.untyped_storage()
        self._staging[id(storage)] = storage
        # Torch would conjugate or negate on the host, before the copy has landed.
        plain = tensor.detach().resolve_conj().resolve_neg()
        return Data(staged.copy_(plain, non_blocking=True), meta)

    def staging(self) -> list[torch.UntypedStorage]:
        # Unlike iteration, `valuerefs` is safe while other threads add to the table.
        return [each for ref in self._staging.valuerefs() if (each := ref()) is not None]
