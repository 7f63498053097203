"""Each detector fires on a planted fault, and is silent once the fault is mended."""

import contextlib
import ctypes
import os

import pytest
import rig
import torch
import torch.distributed as dist
from support import assert_same, call_on_all, eventually

import amonarch


def fired():
    return {fault.detector for fault in rig.detectors.take()}


# A buffer that is used across streams with no event between

USES = {
    "read after write": (lambda x: x.add_(1), lambda x: x.sum(), True),
    "write after read": (lambda x: x.sum(), lambda x: x.zero_(), True),
    "copy after write": (lambda x: x.add_(1), lambda x: x.clone(), True),
    "product after write": (lambda x: x.add_(1), lambda x: x @ x, True),
    "list of tensors": (lambda x: torch._foreach_mul_([x], 2), lambda x: x[3:].exp(), True),
    "row and column": (lambda x: x[2].add_(1), lambda x: x[:, 5].exp(), True),
    "two reads": (lambda x: x.sum(), lambda x: x.exp(), False),
    "two columns": (lambda x: x[:, 0].add_(1), lambda x: x[:, 1].add_(1), False),
    "a view alone": (lambda x: x.add_(1), lambda x: x.view(-1)[2:], False),
}


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("uses", USES)
def test_two_streams_race_unless_an_event_orders_them(uses, ordered):
    first, second, conflict = USES[uses]
    x, side = torch.ones(8, 8, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    first(x)
    if ordered:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        second(x)
    torch.cuda.synchronize()
    assert fired() == ({"race"} if conflict and not ordered else set())


@pytest.mark.parametrize("recorded", [False, True])
def test_a_block_that_is_reused_under_another_stream_races(recorded):
    torch.cuda.empty_cache()
    x, side = torch.ones(1 << 22, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with rig.hold():
        with torch.cuda.stream(side):
            x.sum()
        if recorded:
            x.record_stream(side)
        del x
        torch.ones(1 << 22, device="cuda")
    torch.cuda.synchronize()
    assert fired() == (set() if recorded else {"race"})


@pytest.mark.parametrize("joined", [False, True])
def test_branches_of_a_graph_race(joined):
    x, side = torch.ones(8, device="cuda"), torch.cuda.Stream()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        origin = torch.cuda.current_stream()
        side.wait_stream(origin)
        with torch.cuda.stream(side):
            x.add_(1)
        if joined:
            origin.wait_stream(side)
        x.mul_(2)
        origin.wait_stream(side)
    assert fired() == (set() if joined else {"race"})


def test_a_borrow_without_its_events_races_on_a_worker(one):
    def ignore_events(ignore):
        torch.cuda.Event.wait = (lambda *_: None) if ignore else torch.cuda.Event.true_wait

    call_on_all(one, lambda: setattr(torch.cuda.Event, "true_wait", torch.cuda.Event.wait))
    side, pids = amonarch.Stream("side"), rig.pids(one)
    for planted in (True, False):
        x = amonarch.ready(amonarch.distribute(torch.ones(4), one)).result()
        call_on_all(one, ignore_events, planted)
        with rig.hold(pids):
            lent, borrow = side.borrow(x.add_(1))
            with borrow, side.activate():
                total = amonarch.fetch_shard(lent.sum())
            eventually(lambda: rig.counts(pids)[0].unfinished >= 2)
        total.result()
        assert fired() == ({"race"} if planted else set())


# Collectives that ranks launch in different orders


def communicator(path):
    """Two ranks' NCCL backend, which amonarch knows nothing of."""
    rank = int(os.environ["RANK"])
    backend = dist.ProcessGroupNCCL(dist.FileStore(str(path), 2), rank, 2)
    backend.allreduce([torch.ones(1, device="cuda")]).wait()
    torch.cuda.synchronize()
    return rank, backend


@pytest.mark.parametrize("mistake", [None, "order", "size"])
def test_ranks_that_disagree_about_their_collectives_are_noticed(two, tmp_path, mistake):
    def launch():
        (rank, first), (_, second) = communicator(tmp_path / "a"), communicator(tmp_path / "b")
        backends = [second, first] if rank and mistake == "order" else [first, second]
        size = 2 if rank and mistake == "size" else 1
        for backend in backends:
            backend.allreduce([torch.ones(size, device="cuda")])
        for backend in backends:
            backend.abort()

    call_on_all(two, launch)
    assert fired() == ({"order"} if mistake else set())


@pytest.mark.parametrize("in_place", [False, True])
def test_an_all_to_all_in_place_races(two, tmp_path, in_place):
    def exchange():
        (_, backend), x = communicator(tmp_path / "a"), torch.ones(4, device="cuda")
        backend.alltoall_base(x if in_place else x.clone(), x, [], []).wait()
        torch.cuda.synchronize()
        backend.abort()

    call_on_all(two, exchange)
    assert fired() == ({"race"} if in_place else set())


# An abort under a result that was taken as good


@pytest.mark.parametrize("read", [lambda x: x, lambda x: (x * 2).sum().item()])
@pytest.mark.parametrize("when", ["in flight", "finished", "overwritten"])
def test_a_value_from_an_aborted_collective_is_noticed(two, tmp_path, when, read):
    def reduce_and_abort():
        (_, backend), x = communicator(tmp_path / "a"), torch.ones(4, device="cuda")
        with contextlib.nullcontext() if when == "finished" else rig.hold_collectives():
            backend.allreduce([x]).wait()
            if when == "finished":
                torch.cuda.synchronize()
            backend.abort()
        return read(x.fill_(1) if when == "overwritten" else x)

    call_on_all(two, reduce_and_abort)
    assert fired() == ({"abort"} if when == "in flight" else set())


# A host read of device memory


def test_the_host_cannot_read_device_memory():
    x = torch.arange(4.0).cuda()
    assert_same(x.cpu(), torch.arange(4.0))
    assert fired() == set()
    for _ in range(2):
        ctypes.string_at(x.add_(1).data_ptr(), 4)
        assert fired() == {"host access"}


def test_a_kernel_that_reads_a_device_pointer_on_the_host_is_noticed(one):
    def backward(seed_on):
        q, seed = torch.ones(4, 8, 4, 16, device="cuda"), torch.tensor(0, device=seed_on)
        statistics = torch.ones(4, 4, 32, device="cuda")
        arguments = (None, q, None, None, 8, 8, statistics, 0.5, seed, seed, 0, False)
        torch.ops.aten._efficient_attention_backward(q, q, q, q, *arguments)

    for seed_on, faults in {"cuda": {"host access"}, "cpu": set()}.items():
        call_on_all(one, backward, seed_on)
        assert fired() == faults
