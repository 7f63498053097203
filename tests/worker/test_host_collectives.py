"""`reduce` and `to_mesh` of host tensors, through shared memory and through gloo."""

import contextlib
import functools
import itertools
import os
import resource
import socket
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from support import Gate, assert_same, call_on_all, eventually, fail_on, per_rank, pids_of

import amonarch
from amonarch import Stream, fetch_all
from amonarch.protocol.replies import Failure, Posted
from amonarch.worker.comms import between_hosts, collectives, rounds, transfers
from amonarch.worker.comms.peers import Peers
from amonarch.worker.comms.registry import Groups
from amonarch.worker.devices import Device
from amonarch.worker.shared_memory import segments, semaphores
from amonarch.worker.shared_memory.exchange import SharedExchange

FOLDS = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "bxor": torch.bitwise_xor,
}


def arrange(apart, small):
    """Makes each worker a host of its own, and has small tensors take the ways of large ones."""
    patches = [
        mock.patch.object(collectives, "BUCKET_BYTES", 1000),
        mock.patch.object(collectives, "_ONE_TRIP_BYTES", 200),
        mock.patch.object(between_hosts, "DIRECT_BYTES", 200),
        mock.patch.object(between_hosts, "_SCRATCH_BYTES", 256),
        mock.patch.object(transfers, "LOOSE_BYTES", 200),
        mock.patch.object(transfers, "PIECE_BYTES", 1024),
    ] * small
    patches += [mock.patch.object(segments, "host_identity", os.getpid)] * apart
    for patch in patches:
        patch.start()


@contextlib.contextmanager
def arranged(mesh, way, small=True):
    with Stream(way).activate():
        call_on_all(mesh, arrange, way == "gloo", small)
        try:
            yield mesh.flatten("n")
        finally:
            call_on_all(mesh, lambda: mock.patch.stopall())


@pytest.fixture(params=["shared memory", "gloo"])
def way(request):
    return request.param


@pytest.fixture
def four(mesh, way):
    with arranged(mesh, way) as four:
        yield four


def expected_of(stacked, reduction, scatter):
    """For each rank."""
    if reduction == "stack":
        total = stacked.transpose(0, 1) if scatter else stacked
    elif reduction == "avg":
        wide = stacked.to(torch.complex128 if stacked.is_complex() else torch.float64).mean(0)
        inexact = stacked.is_floating_point() or stacked.is_complex()
        total = wide.to(stacked.dtype if inexact else torch.float32)
    else:
        total = functools.reduce(FOLDS[reduction], stacked)
    return list(total) if scatter else [total] * len(stacked)


@pytest.mark.parametrize("size", [2, 3])
async def test_every_form_with_any_strides(four, size):
    mesh = four.slice(n=slice(size))
    shapes = [(size,), (size, 0), (size, 5), (size, 7, 3), (size, 9, 13, 2)]
    for reduction, scatter in itertools.product(["stack", "avg", *FOLDS], [False, True]):
        dtypes = [torch.int8, torch.int64, torch.float32, torch.bfloat16, torch.complex64]
        dtypes = dtypes[: {"bxor": 2, "min": 4, "max": 4}.get(reduction)]
        values = [
            (torch.randint(-1, 2, (size, *shape)) * 3).to(dtype)
            for shape, dtype in [*zip(shapes, dtypes), *((shapes[-1], dtype) for dtype in dtypes)]  # noqa: B905
        ]
        sources = [per_rank(mesh, stacked) for stacked in values]
        sources.append(sources[-1].transpose(1, 3)[:, :, ::2])
        values.append(values[-1].transpose(2, 4)[:, :, :, ::2])
        expected = [
            *map(list, zip(*(expected_of(v, reduction, scatter) for v in values), strict=True))
        ]
        results = amonarch.reduce(sources, "n", reduction, scatter)
        outs = [r.new_empty(*r.shape, 2)[..., 1] for r in results]
        amonarch.reduce(sources, "n", reduction, scatter, out=outs)
        # NCCL scales the terms of a mean before it adds them, so thirds need not cancel exactly.
        atol = 1e-6 if reduction == "avg" and mesh.device.type == "cuda" else 0
        torch.testing.assert_close(await fetch_all(results), expected, rtol=1e-6, atol=atol)
        assert_same(await fetch_all(outs), await fetch_all(results))


@pytest.mark.parametrize("lengths", [(2,), (3, 500)])
async def test_all_ranks_get_the_same_bits(four, lengths):
    specials = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, -torch.nan])
    values = [
        torch.cat([torch.randn(4, n), specials[torch.randint(6, (4, n))]], 1) for n in lengths
    ]
    for reduction in ["sum", "avg", "prod", "min", "max"]:
        results = amonarch.reduce([per_rank(four, v) for v in values], "n", reduction)
        first, *others = await fetch_all([result.view(torch.int32) for result in results])
        assert_same(others, [first] * 3)
        expected = [expected_of(v, reduction, False)[0] for v in values]
        torch.testing.assert_close([f.view(torch.float32) for f in first], expected, equal_nan=True)


async def test_targets_that_overlap_sources(four):
    values = torch.arange(4 * 900.0).view(4, 900)
    total, (a, b, c, d) = values.sum(0), (per_rank(four, values) for _ in range(4))
    b.neg_()
    amonarch.reduce([a, b], "n", out=[b, a])
    amonarch.reduce_([c[:600], c[300:]], "n")
    amonarch.reduce(d[:225], "n", "stack", out=d.view(4, 225))
    expected = [-total, total, total, values[:, :225].flatten()]
    assert_same(await fetch_all([a, b, c, d]), [expected] * 4)
    swapped = amonarch.reduce_(per_rank(four, values).view(4, 225), "n", "stack", scatter=True)
    assert_same(await fetch_all(swapped), list(values.view(4, 4, 225).transpose(0, 1)))


@pytest.mark.parametrize("length", [0, 3, 900])
async def test_a_failure_spoils_its_own_tensor_on_every_rank(four, length):
    with four.activate():
        good = torch.ones(4, length)
    bad = fail_on(2, good)
    for reduction, scatter in itertools.product(["sum", "max", "stack"], [False, True]):
        before, failed, after = amonarch.reduce([good, bad, good * 2], "n", reduction, scatter)
        expected = expected_of(torch.ones(4, 4, length), reduction, scatter)
        assert_same(await fetch_all([before, after / 2]), [[e, e] for e in expected])
        for rank in range(4):
            with pytest.raises(ValueError, match="planned failure on 2"):
                await failed.slice_mesh(n=rank)
    failed, moved = amonarch.slice_mesh([bad, good], n=2).to_mesh(four)
    assert_same(await fetch_all(moved), [torch.ones(4, length)] * 4)
    with pytest.raises(ValueError, match="planned failure on 2"):
        await failed.slice_mesh(n=0)


async def test_a_tensor_too_large_to_exist_fails_at_once_and_alone(four):
    with four.activate():
        good, huge = torch.ones(4, 900), torch.empty(4, 1 << 56, dtype=torch.uint8)
    for reduction, scatter in itertools.product(["sum", "stack"], [False, True]):
        failed, spared, bad = amonarch.reduce(
            [huge, good, fail_on(2, good)], "n", reduction, scatter
        )
        expected = expected_of(torch.ones(4, 4, 900), reduction, scatter)
        assert_same(await fetch_all(spared), expected)
        with pytest.raises(RuntimeError, match="allocate"):
            await failed
        with pytest.raises(ValueError, match="planned failure on 2"):
            await bad.slice_mesh(n=0)


async def test_sends_of_any_layout(four):
    def layouts(x):
        views = [x, x.permute(2, 0, 1), x[:, ::2], x.conj(), x.conj().imag, x[1].expand(2, 9, 11)]
        return [*views, x[2:], x[0, 0], x[:0], x.real > 0]

    local = torch.randn(5, 9, 11, dtype=torch.complex64)
    moved = amonarch.to_mesh(layouts(amonarch.distribute(local, four.slice(n=1))), four)
    assert_same(await fetch_all(moved), [layouts(local)] * 4)


async def test_a_sender_runs_ahead_and_may_overwrite_what_it_sent(mesh, way, tmp_path):
    length = 3 << 20
    with arranged(mesh, way, small=False) as four:
        first, rest = four.slice(n=0), four.slice(n=slice(1, 3))
        with first.activate():
            x = torch.arange(length, dtype=torch.int32)
        moved = [await x.to_mesh(rest)]
        with Gate(tmp_path) as gate:
            with four.slice(n=2).activate():
                amonarch.remote(gate.wait)()
            for _ in range(3):
                moved.append(x.add_(1).to_mesh(rest))
            await x.zero_()
        with rest.activate():
            errors = [(m - torch.arange(length) - i).abs().max() for i, m in enumerate(moved)]
        assert await fetch_all(errors) == [[0] * 4] * 2


async def test_many_rounds_at_full_size(mesh, way):
    length = 3 * (1 << 20) + 4
    with arranged(mesh, way, small=False) as four, four.activate():
        base = torch.arange(length) % 1000.0
        x = base + four.rank("n")
        total = 4 * base + 6
        own = total.view(4, -1).index_select(0, four.rank("n").view(1))[0]
        errors = [
            x.reduce("n") - total,
            x.reduce("n", "max") - (base + 3),
            x.reduce("n", "stack") - base - torch.arange(4)[:, None],
            x.view(4, -1).reduce("n", scatter=True) - own,
        ]
        assert await fetch_all([error.abs().max() for error in errors]) == [[0] * 4] * 4


def shared_mappings(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:amonarch" in line}


async def test_one_host_uses_nameless_memory_and_sleeps_while_it_waits(pair, tmp_path):
    worker = psutil.Process(pids_of(pair)[0])
    connections, mapped = worker.net_connections("tcp"), shared_mappings(worker.pid)
    with Stream("nameless").activate(), pair.activate():
        x, (thread, _) = torch.ones(3), call_on_all(pair, lambda: threading.get_native_id())
        await x.reduce("dp").slice_mesh(dp=0).to_mesh(pair)
        assert len(shared_mappings(worker.pid) - mapped) == 2
        assert set(worker.net_connections("tcp")) <= set(connections)
        with Gate(tmp_path) as gate:
            with pair.slice(dp=1).activate():
                amonarch.remote(gate.wait)()
            total = x.reduce("dp")
            eventually(lambda: pair.status().result()[0].running.get("nameless") == "Reduce")
            stat = Path(f"/proc/{worker.pid}/task/{thread}/stat")
            eventually(lambda: ") S " in stat.read_text())
        assert await fetch_all(total.sum()) == [6, 6]


async def test_a_limit_on_file_sizes_leaves_the_work_to_gloo(pair):
    pid = pids_of(pair)[0]
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (1 << 19, before[1]))
    try:
        with Stream("small files").activate():
            assert await fetch_all(pair.rank("dp").reduce("dp")) == [1, 1]
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)


def on_threads(size, job):
    """Runs `job` on a `Groups` for each rank. Gives the results, and the messages relayed."""

    def relay(posted):
        assert isinstance(posted, Posted)
        messages.extend([posted] * (1 + len(posted.members)))
        for rank in posted.members:
            workers[rank].peers.board.received(posted)

    def run(rank):
        results[rank] = job(workers[rank])

    messages, results = [], [None] * size
    workers = [Groups(Peers(rank, Device(), "127.0.0.1", relay)) for rank in range(size)]
    threads = [threading.Thread(target=run, args=[rank], daemon=True) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    for wiring in (groups.peers.wiring for groups in workers):
        wiring.retire(wiring._listening)  # or its thread would outlive the test
    return results, len(messages)


@pytest.mark.parametrize("size", [2, 7, 64])
def test_a_group_forms_with_linear_messages_and_bounded_memory(size):
    def gather(groups):
        exchange = groups.get("test", range(size), 0).segment(SharedExchange, size)
        trips = [
            collectives._gather(exchange, torch.tensor([groups.peers.rank + i])) for i in range(3)
        ]
        return torch.cat(trips, 1).tolist(), len(exchange.data) <= 32 << 20

    results, messages = on_threads(size, gather)
    assert results == [([[rank, rank + 1, rank + 2] for rank in range(size)], True)] * size
    assert messages <= 3 * size


@pytest.mark.parametrize("size", [3, 12])
def test_gloo_connects_with_linear_messages(size):
    def gather(groups):
        with contextlib.closing(groups.get("test", range(size), 0)) as group:
            ranks = group.gather(torch.tensor([groups.peers.rank])).flatten().tolist()
            done.wait(60)
            return ranks

    done = threading.Barrier(size)
    results, messages = on_threads(size, gather)
    assert results == [list(range(size))] * size
    assert messages <= 9 * size


def test_a_connection_that_never_arrives_is_an_error():
    def gather(groups):
        wiring = groups.peers.wiring
        wiring.patience, wiring.connect = 0.1, lambda *_: released.wait()
        with pytest.raises(torch.distributed.DistNetworkError, match="was reset"):
            groups.get("test", range(2), 0).gather(torch.ones(1))
        return True

    released = threading.Event()
    results, _ = on_threads(2, gather)
    released.set()
    assert results == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_a_connect_that_was_given_up_leaves_no_thread_and_no_socket(size):
    def connect(groups):
        wiring = groups.peers.wiring
        plain, wiring.patience = wiring.connect, 0.1

        def take_part(device, store, index, listeners):
            # Of two members, gloo has the one with the higher port in network order dial. So all
            # wait for this one, which fails once it has said where it is.
            if device.address == max(listeners, key=lambda at: socket.htons(at[1])):
                store.get = lambda key, get=store.get: get(key) if "turn" in key else 1 / 0
            threads.append(threading.current_thread())
            return plain(device, store, index, listeners)

        wiring.connect = take_part
        with pytest.raises((torch.distributed.DistNetworkError, ZeroDivisionError)) as error:
            groups.get("test", range(size), 0).backend()
        wiring.connect, wiring.patience = plain, 30
        with contextlib.closing(groups.get("next", range(size), 0)) as group:
            ranks = group.gather(torch.tensor([groups.peers.rank])).flatten().tolist()
            done.wait(60)
        return error.type is ZeroDivisionError, ranks

    def held():
        names = [task / "comm" for task in Path("/proc/self/task").iterdir()]
        with contextlib.suppress(OSError):
            loops = {name for name in names if "gloo" in name.read_text()}
            return loops | {(each.fd, each.laddr) for each in psutil.Process().net_connections()}
        return held()

    threads, done, before = [], threading.Barrier(size), held()
    everyone = list(range(size))
    outcomes = [(False, everyone)] * (size - 1) + [(True, everyone)]
    assert sorted(on_threads(size, connect)[0]) == outcomes
    eventually(lambda: not any(thread.is_alive() for thread in threads))
    eventually(lambda: held() <= before)


def test_late_answers_to_a_roll_call_are_not_kept():
    posts, aborted = [], threading.Event()
    peers = Peers(0, Device(), "127.0.0.1", posts.append)
    aborted.set()
    with pytest.raises(RuntimeError, match="aborted"):
        peers.call_roll((0,), aborted)
    for posted in posts:  # the call, and then its answer
        peers.board.received(posted)
    assert len(posts) == 2 and not peers.board.entries


@pytest.mark.parametrize("crowded", [False, True])
def test_a_wait_spins_only_with_a_core_for_each_rank_and_less_when_that_fails(crowded):
    def form(groups):
        ranks = len(os.sched_getaffinity(0)) + crowded
        return groups.get("test", range(2), 0).segment(SharedExchange, ranks)

    (exchange, _), _ = on_threads(2, form)
    semaphore, clock = exchange.semaphore(0), mock.Mock(side_effect=itertools.count())
    with mock.patch.object(semaphores, "time", wraps=time, perf_counter=clock, CLOCK_MONOTONIC=1):
        assert not any(semaphore.take_within(1e-6) for _ in range(100))
    assert clock.call_count == 0 if crowded else 0 < clock.call_count < 20


def test_many_groups_get_smaller_segments_and_an_abort_frees_them():
    def form(groups):
        formed = [groups.get(str(number), range(2), 0) for number in range(150)]
        total = sum(len(group.segment(SharedExchange, 2).data) for group in formed)
        for group in formed:
            group.abort(Failure(0, 0, 0, "planned"))
        return total

    before = shared_mappings(os.getpid())
    assert max(on_threads(2, form)[0]) < 192 << 20
    assert shared_mappings(os.getpid()) <= before


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")
def test_another_user_is_given_no_segment():
    def call(door):
        with socket.socket(socket.AF_UNIX) as stranger:
            os.seteuid(65534)
            try:
                stranger.connect(door)
            finally:
                os.seteuid(0)
            serving.start()
            return socket.recv_fds(stranger, 1, 1)[:2]

    with socket.socket(socket.AF_UNIX) as door:
        name, seat = segments.open_door(door, 2), segments.SegmentSeat(0, 2, 2, lambda: None)
        serving = threading.Thread(target=SharedExchange.create, args=[door, seat])
        assert call(name) == (b"", [])
        assert SharedExchange.join(name, seat._replace(member=1)).capacity
        serving.join()


def test_any_stretch_of_any_strides_is_packed_in_order():
    tensor = torch.arange(2 * 3 * 4 * 5).view(3, 5, 2, 4).permute(2, 0, 3, 1)
    for start, stop in itertools.combinations(range(61), 2):
        box = torch.zeros(2, 62, dtype=torch.int64)
        rounds.pack(tensor, rounds.Stretch(0, start, stop, 1), box)
        assert torch.equal(box[:, 1 : 1 + stop - start], tensor.reshape(2, 60)[:, start:stop])
