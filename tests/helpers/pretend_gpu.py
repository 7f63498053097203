"""A worker on a thread of this process that runs a CUDA mesh's commands on the CPU."""

import contextlib
import io
import pickle
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from amonarch.api.worlds import whole_mesh
from amonarch.controller.controller import Controller
from amonarch.fake_cuda.support import CudaStandIns, supported
from amonarch.protocol.codec import decode, encode
from amonarch.protocol.commands import OpSpec
from amonarch.protocol.geometry import Layout
from amonarch.protocol.metadata import Meta
from amonarch.protocol.replies import Crashed
from amonarch.worker.comms.peers import Peers
from amonarch.worker.comms.registry import Groups
from amonarch.worker.context import Shared
from amonarch.worker.devices import Device
from amonarch.worker.worker import Worker


class PretendGpu:
    """`ops` has the name of each op that was defined, and `devices` each device that was named."""

    def __init__(self, directory):
        self.controller = Controller(Layout.of({"gpu": 1}), self)
        self.mesh = whole_mesh(self.controller, "cuda", CudaStandIns())
        self.ops, self.devices = [], set()
        self.replies = queue.SimpleQueue()
        device = Device()
        groups = Groups(Peers(0, device, "127.0.0.1", self._reply))
        self.worker = Worker(Shared(0, 1, device, groups, self._reply, lambda **_: None))
        threading.Thread(target=self._deliver, daemon=True).start()

    def _reply(self, message):
        self.replies.put(decode(*encode(message)))

    def _deliver(self):
        for reply in iter(self.replies.get, None):
            assert not isinstance(reply, Crashed), reply.traceback
            self.controller.inbox.received(0, reply)

    def _on_cpu(self, value):
        if isinstance(value, OpSpec):
            self.ops.append(value.name)
        if isinstance(value, Meta):
            self.devices.add(value.device)
            return Meta, tuple(value._replace(device="cpu"))
        if isinstance(value, torch.device):
            self.devices.add(str(value))
            return torch.device, ("cpu",)
        return NotImplemented

    def send(self, ranks, message):
        # A batch may fill in the middle of an op, whose modes would make handles of its data.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._receive, message).result()

    def _receive(self, message):
        class Translator(pickle.Pickler):
            reducer_override = self._on_cpu

        body, buffers = io.BytesIO(), []
        Translator(body, 5, buffer_callback=buffers.append).dump(message)
        raw = [torch.frombuffer(buffer.raw(), dtype=torch.uint8) for buffer in buffers]
        self.worker.handle(pickle.loads(body.getvalue(), buffers=raw))

    def work_pending(self):
        pass


@contextlib.contextmanager
def pretend_gpu(directory):
    gpu = PretendGpu(directory)
    try:
        with supported():
            yield gpu
    finally:
        gpu.controller.stopped("the test has ended")
        gpu.replies.put(None)
