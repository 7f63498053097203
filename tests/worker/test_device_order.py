"""What a worker asks of an asynchronous device, and in what order, shown on the CPU."""

import queue
import threading
import typing

import pytest
import torch
from support import Gate, assert_same, eventually

import amonarch
from amonarch import Stream, distribute, fetch_shard
from amonarch.api.worlds import whole_mesh
from amonarch.checkpoint import shards
from amonarch.controller.controller import Controller
from amonarch.protocol.codec import decode, encode
from amonarch.protocol.commands import Command, Replay
from amonarch.protocol.geometry import Layout
from amonarch.protocol.replies import Crashed
from amonarch.torch_compat.private import gloo_backend, gloo_device
from amonarch.worker.comms.groups import Groups
from amonarch.worker.context import Shared
from amonarch.worker.devices import FOREVER, Device
from amonarch.worker.handlers import HANDLERS
from amonarch.worker.worker import Worker

side = Stream("side")


class RecordingDevice(Device):
    """Computes on the CPU, and logs as `(stream, what, event)` what CUDA would be told."""

    asynchronous = True

    def __init__(self):
        self.log = []
        self.events_fire = threading.Event()
        self.events_fire.set()
        self._thread = threading.local()

    def open_stream(self, name):
        self._thread.stream = name

    def _note(self, what, event=None):
        self.log.append((self._thread.stream, what, event))
        return event

    def record(self):
        return self._note("record", object())

    def wait(self, event):
        self._note("wait", event)

    def finish(self, event):
        self.events_fire.wait()

    def has_fired(self, event):
        return True

    def share(self, tensor):
        self._note("share")

    def backend(self, store, rank, size):
        backend, device = gloo_backend(store, rank, size, FOREVER, gloo_device("127.0.0.1")), self

        class Logged:
            def __getattr__(self, collective):
                device._note("launch", collective)
                return getattr(backend, collective)

        return Logged()


class InProcess:
    """Two workers on threads of this process, behind the ordinary controller."""

    def __init__(self):
        self.controller = Controller(Layout.of({"dp": 2}), self)
        self.mesh = whole_mesh(self.controller, "cpu", None)
        self.devices = [RecordingDevice(), RecordingDevice()]
        self.replies = queue.SimpleQueue()
        self.workers = [self._worker(rank) for rank in range(2)]
        threading.Thread(target=self._deliver, daemon=True).start()

    def _worker(self, rank):
        device = self.devices[rank]

        def reply(message):
            self.replies.put((rank, decode(*encode(message))))

        return Worker(
            Shared(
                rank, 2, device, Groups(rank, device, "127.0.0.1", reply), reply, lambda **_: None
            )
        )

    def _deliver(self):
        for rank, reply in iter(self.replies.get, None):
            assert not isinstance(reply, Crashed), reply.how
            self.controller.inbox.received(rank, reply)

    def send(self, ranks, message):
        for rank in ranks:
            self.workers[rank].handle(decode(*encode(message)))

    def work_pending(self):
        pass


@pytest.fixture
def cluster():
    cluster = InProcess()
    yield cluster
    cluster.controller.stopped("the test has ended")
    cluster.replies.put(None)


def test_every_command_has_a_handler():
    assert set(typing.get_args(Command)) == {*HANDLERS, Replay}


def test_a_borrow_is_two_events_that_the_device_waits_for(cluster):
    x = distribute(torch.arange(3.0), cluster.mesh)
    lent, borrow = side.borrow(x, mutable=True)
    with borrow, side.activate():
        lent.mul_(2)
    assert_same(amonarch.inspect(x), torch.arange(3.0) * 2)
    log = cluster.devices[0].log
    waits = [(at, stream, event) for at, (stream, what, event) in enumerate(log) if what == "wait"]
    (first_use, borrower, offered), (_, owner, returned) = waits
    assert (borrower, owner) == ("side", "main") and ("main", "record", offered) in log[:first_use]
    assert first_use < log.index(("side", "share", None)) < log.index(("side", "record", returned))


def test_an_ident_is_complete_only_when_an_event_behind_it_has_fired(cluster):
    def progress():
        return cluster.mesh.status().result()[1].first_uncompleted_ident["main"]

    x = amonarch.ready(distribute(torch.ones(1), cluster.mesh)).result()
    before, device = progress(), cluster.devices[1]
    device.events_fire.clear()
    recorded = len(device.log)
    fetched = fetch_shard(x + 1)
    eventually(lambda: len(device.log) >= recorded + 2)
    assert progress() == before and not fetched.done()
    device.events_fire.set()
    assert fetched.result() == 2 and progress() > before


@pytest.mark.parametrize("compiled", [False, True])
def test_collectives_launch_in_the_order_of_issue_across_streams(cluster, tmp_path, compiled):
    gate = Gate(tmp_path)

    def issue(x):
        first = gate.hold(x).reduce("dp")
        with side.activate():
            reached = cluster.mesh.rank("dp")
            second = reached.reduce("dp", "stack")
        return first, second

    x = distribute(torch.ones(1), cluster.mesh)
    with gate:
        results = fetch_shard((amonarch.compile(issue) if compiled else issue)(x))
        eventually(lambda: all(len(rank.running) == 2 for rank in cluster.mesh.status().result()))
    assert [result.tolist() for result in results.result()] == [[2], [0, 1]]
    for device in cluster.devices:
        assert [stream for stream, what, _ in device.log if what == "launch"] == ["main", "side"]


def test_failures_travel_by_the_host_beside_device_collectives(cluster):
    def fail_on_second(rank):
        if rank == 1:
            raise ValueError("planned")
        return rank + 0

    rank = cluster.mesh.rank("dp")
    bad = amonarch.remote(fail_on_second, propagate=torch.clone)(rank)
    first, second = cluster.mesh.slice(dp=0), cluster.mesh.slice(dp=1)
    for failed, good in (
        amonarch.reduce([bad, rank], "dp"),
        amonarch.slice_mesh([bad, rank], dp=1).to_mesh(cluster.mesh),
    ):
        with pytest.raises(ValueError, match="planned"):
            amonarch.inspect(failed.slice_mesh(dp=0))
        assert amonarch.inspect(good) == 1
    assert ("main", "launch", "broadcast") in cluster.devices[1].log
    assert amonarch.inspect(rank.slice_mesh(dp=0).to_mesh(first).to_mesh(second)) == 0


def test_a_connection_that_never_arrives_is_an_error(cluster, monkeypatch):
    released = threading.Event()
    for worker in cluster.workers:
        wiring = worker._shared.groups.wiring
        wiring.patience = 0.1
        monkeypatch.setattr(wiring, "connect", lambda *_: released.wait())
    try:
        with pytest.raises(torch.distributed.DistNetworkError, match="was reset"):
            fetch_shard(cluster.mesh.rank("dp").reduce("dp")).result(60)
    finally:
        released.set()


def test_sends_in_a_cycle_go_through_the_host(cluster):
    swapped = cluster.mesh.rank("dp").to_mesh(cluster.mesh.slice(dp=slice(None, None, -1)))
    assert amonarch.fetch_all(swapped).result() == [0, 1]
    assert not any(what == "launch" for _, what, _ in cluster.devices[0].log)


def test_collectives_do_not_queue_behind_a_checkpoint_being_written(cluster, tmp_path, monkeypatch):
    for device in cluster.devices:
        device.type = "cuda"  # so that these tensors count as the host's
    x, write = distribute(torch.ones(1), cluster.mesh), shards.write
    with Gate(tmp_path) as gate:
        monkeypatch.setattr(shards, "write", lambda *args: (gate.wait(), write(*args)))
        saving = amonarch.save(x, tmp_path / "checkpoint")
        assert fetch_shard(x.reduce("dp")).result(timeout=20) == 2
    saving.result()
