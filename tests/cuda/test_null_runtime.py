"""The null runtime counts, waits and refuses as the tests that stand on it expect."""

import os
import time

import pytest
import rig
import torch
import torch.distributed as dist
from support import ROOT, assert_same, call_on_all, eventually, run_script
from test_detectors import communicator

import amonarch


def test_launches_copies_and_memory_are_counted():
    torch.cuda.empty_cache()
    before = rig.counts()[0]
    x = torch.empty(1 << 28, device="cuda")
    x.fill_(1).mul_(2)[:4].cpu()
    used = rig.counts()[0] - before
    assert (used.kernels, used.copies, used.launches, used.synchronizations > 0) == (2, 1, 3, True)
    assert (used.allocations, used.device_bytes) == (1, 1 << 30)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(80 << 30, dtype=torch.uint8, device="cuda")


def test_a_held_device_finishes_nothing():
    x, landing = torch.arange(1.0, 5).cuda(), torch.zeros(4).pin_memory()
    with rig.hold():
        landing.copy_(x, non_blocking=True)
        event = torch.cuda.current_stream().record_event()
        assert not event.query() and not landing.any() and rig.counts()[0].unfinished == 1
    event.synchronize()
    assert_same(landing, torch.arange(1.0, 5))


def test_a_lagging_device_finishes_late():
    with rig.lag(None, 0.2):
        started = time.monotonic()
        torch.ones(1, device="cuda").cpu()
    assert time.monotonic() - started >= 0.2


def test_a_collective_waits_for_every_rank_and_carries_values(eight):
    x = amonarch.distribute(torch.arange(8.0).view(8, 1), eight, {"gpu": 0})
    assert amonarch.inspect(x.reduce("gpu")) == 28
    *others, last = rig.pids(eight)
    with rig.hold_collectives([last]):
        total = amonarch.fetch_shard(x.reduce("gpu").slice_mesh(gpu=0))
        eventually(lambda: all(rank.unfinished_collectives for rank in rig.counts(others)))
        assert not total.done()
    assert total.result() == 28


def test_a_graph_with_a_collective_is_one_launch(two, tmp_path):
    def replay():
        rank, backend = communicator(tmp_path / "store")
        x, graph = torch.tensor([rank + 1.0]).cuda(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            torch.nn.functional.dropout(x)
            backend.allreduce([x], dist.AllreduceOptions()).wait()
        before = rig.counts()[0]
        for _ in range(3):
            graph.replay()
        used, total = rig.counts()[0] - before, x.item()
        backend.abort()
        return used.graph_launches, used.collectives, total

    assert call_on_all(two, replay) == [(3, 0, 12)] * 2


def test_a_capture_refuses_what_cuda_does(tmp_path):
    """In a process of its own, since torch does not recover from a failed capture."""
    script = """
    import threading, torch
    x, earlier = torch.ones(1, device="cuda"), torch.cuda.current_stream().record_event()

    def unjoined():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)

    def query_elsewhere():
        thread = threading.Thread(target=earlier.query)
        thread.start()
        thread.join()

    for mode, call in [
        ("thread_local", query_elsewhere), ("global", query_elsewhere), ("relaxed", x.item),
        ("relaxed", torch.cuda.synchronize), ("relaxed", unjoined),
    ]:
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode=mode)
            x.add_(1)
            try:
                call()
            except RuntimeError:
                pass
            try:
                print(graph.capture_end())
            except RuntimeError as error:
                print(str(error).splitlines()[0])
    """
    spoiled = "CUDA error: operation failed due to a previous error during capture"
    unjoined = "CUDA error: capturing stream has unjoined work"
    printed = run_script(tmp_path, script).stdout.splitlines()
    assert printed == ["None", spoiled, spoiled, spoiled, unjoined]


def test_a_detector_fails_the_test_in_which_it_fires(tmp_path):
    script = """
    import ctypes, pytest, torch

    def test_planted():
        ctypes.string_at(torch.ones(1, device="cuda").data_ptr(), 4)

    if __name__ == "__main__":
        pytest.main([__file__, "-p", "conftest", "-p", "no:cacheprovider"])
    """
    path = os.pathsep.join(str(ROOT / folder) for folder in (".", "tests", "tests/helpers"))
    own = {"NULL_CUDA_FOLDER": str(tmp_path), "PYTHONPATH": path}
    printed = run_script(tmp_path, script, env=own).stdout
    assert "1 error" in printed and "host access: process" in printed
