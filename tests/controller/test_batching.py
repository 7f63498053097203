import contextlib
import sys
import threading

import psutil
import pytest
import torch
from support import Gate, eventually

import amonarch
from amonarch.controller.ledger import WINDOW_BYTES, WINDOW_COMMANDS
from amonarch.controller.outbox import LARGEST_BATCH


def test_ten_thousand_ops_take_under_200_frames(one):
    shell = one._world.controller.network
    a, x = amonarch.distribute((torch.zeros(4), torch.ones(4)), one)
    before = shell.frames_sent
    for _ in range(10_000):
        a = a + x
    assert amonarch.inspect(a)[0] == 10_000 and shell.frames_sent - before < 200


def test_a_lone_op_runs_without_being_awaited(one, tmp_path):
    x = amonarch.ready(amonarch.distribute(torch.ones(1), one)).result()
    with Gate(tmp_path) as gate:
        gate.hold(x)
        eventually(gate.reached)


def blocked_in_the_window(thread):
    frame = sys._current_frames().get(thread.ident)
    return frame is not None and frame.f_back and frame.f_back.f_code.co_name == "_wait_for_room"


@pytest.mark.slow
def test_a_million_ops_behind_a_slow_one_are_held_back(mesh, one, tmp_path):
    processes = [psutil.Process(), psutil.Process(one.status().result()[0].pid)]
    total, issued = amonarch.distribute(torch.zeros(1), one), 0

    def produce():
        nonlocal issued
        for _ in range(1_000_000):
            total.add_(1.0)
            issued += 1

    producer = threading.Thread(target=produce)
    before = [process.memory_info().rss for process in processes]
    with Gate(tmp_path) as gate:
        gate.hold(total)
        producer.start()
        eventually(lambda: blocked_in_the_window(producer))
        assert issued <= WINDOW_COMMANDS + 2 * LARGEST_BATCH
        assert one.status().result()[0].running
        assert amonarch.inspect(mesh.slice(dp=1).rank("tp"), tp=1) == 1
    producer.join()
    assert total.item() == 1_000_000
    for process, then in zip(processes, before, strict=True):
        assert process.memory_info().rss - then < 64 << 20


def test_uploads_behind_a_slow_op_are_held_back(one, tmp_path):
    chunk, uploads = torch.ones(64 << 20, dtype=torch.uint8), []

    def produce():
        for _ in range(10):
            uploads.append(amonarch.distribute(chunk, one)[-1] + 0)

    producer = threading.Thread(target=produce)
    with Gate(tmp_path) as gate:
        gate.hold(one.rank())
        producer.start()
        eventually(lambda: blocked_in_the_window(producer))
        assert len(uploads) <= WINDOW_BYTES // chunk.nbytes + 2
    producer.join()
    assert amonarch.inspect(uploads) == [1] * 10


def test_a_producer_slower_than_the_timer_is_held_back_too(one, tmp_path, monkeypatch):
    monkeypatch.setattr("amonarch.controller.ledger.WINDOW_COMMANDS", 20)
    total = amonarch.distribute(torch.zeros(1), one)

    def produce():
        for _ in range(100):
            total.add_(1.0)
            one._world.controller.flush_due()

    producer = threading.Thread(target=produce)
    with Gate(tmp_path) as gate:
        gate.hold(total)
        producer.start()
        eventually(lambda: blocked_in_the_window(producer))
    producer.join()
    assert total.item() == 100


@pytest.fixture
def ctrl_c_at_a_full_window(one, tmp_path, monkeypatch):
    """A block that must wait for room on the active stream, where Ctrl-C ends it."""

    def press(_):
        raise KeyboardInterrupt

    @contextlib.contextmanager
    def block():
        with Gate(tmp_path) as gate, monkeypatch.context() as patch:
            held = gate.hold(one.rank())
            for _ in range(2):  # two batches, since the newest does not count
                amonarch.ready(held)
            patch.setattr(one._world.controller.observer, "blocked", press)
            patch.setattr("amonarch.controller.ledger.WINDOW_COMMANDS", 0)
            with pytest.raises(KeyboardInterrupt):
                while True:
                    amonarch.ready(held)
            with pytest.raises(KeyboardInterrupt):
                yield

    return block


@pytest.mark.parametrize("earlier_uses", [0, 1])
def test_a_borrow_survives_ctrl_c_at_a_full_window(one, ctrl_c_at_a_full_window, earlier_uses):
    side, x = amonarch.Stream("side"), amonarch.distribute(torch.zeros(1), one)
    lent, borrow = side.borrow(x, mutable=True)
    with borrow, side.activate():
        for _ in range(earlier_uses):
            lent.add_(1)
        with ctrl_c_at_a_full_window():
            amonarch.ready(lent)
        lent.add_(1)
    assert amonarch.fetch_shard(x).result(20) == earlier_uses + 1


def test_a_block_is_undone_by_ctrl_c_at_a_full_window(one, ctrl_c_at_a_full_window):
    x = amonarch.distribute(torch.zeros(1), one)

    def work():
        return x.add_(1) * 2, amonarch.remote(torch.clone)(x)

    work()  # or the first definition would be what waits, inside the block
    with ctrl_c_at_a_full_window(), amonarch.coalescing():
        made, called = work()
    with pytest.raises(amonarch.UsageError, match="never sent"):
        called.result(20)
    with pytest.raises(amonarch.UsageError, match="block that raised"):
        made + 1
    assert amonarch.inspect(x) == 1


def test_a_pipes_message_survives_ctrl_c_at_a_full_window(one, ctrl_c_at_a_full_window):
    def ones(pipe):
        yield torch.ones(1)

    with one.activate(), amonarch.remote_generator(ones)(ones)() as pipe:
        message = pipe.recv()
        with ctrl_c_at_a_full_window():
            amonarch.ready(message)
        assert message.item() == 1


def test_threads_can_issue_side_by_side(mesh):
    def count(part, results):
        total = part.rank() * 0
        for i in range(2000):
            total = total + 1
            if i % 500 == 0:
                total = total.reduce((), "max")
        results.append(total.item())

    results = []
    parts = (mesh, mesh, mesh.slice(dp=0), mesh.slice(tp=1))
    threads = [threading.Thread(target=count, args=(part, results)) for part in parts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [2000] * 4
