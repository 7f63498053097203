"""What crosses from worker to worker: nothing that is trusted blindly, and no more than fits."""

import contextlib
import os
import pickle
import resource
import socket
import subprocess
import sys
import threading
import typing
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from support import Gate, call_on_all, eventually, pids_of

import amonarch
from amonarch import Stream, fetch_all, fetch_shard, remote
from amonarch.protocol.commands import Command, Replay
from amonarch.protocol.replies import Failure
from amonarch.worker import threads
from amonarch.worker.comms import folds, queues, seals, transfers, wiring
from amonarch.worker.handlers import HANDLERS


def test_every_command_has_a_handler():
    assert set(typing.get_args(Command)) == {*HANDLERS, Replay}


def test_failures_cross_as_sealed_plain_data():
    failure = Failure(3, 1, 2, "text \udc80", pickle.dumps(KeyError(1)), ("file", 7, "function"))
    failures = [failure, None, failure, Failure(-1, 0, 1, "lost")]
    message = seals.sealed(seals.encode_failures(failures))
    assert seals.decode_failures(seals.unsealed(message)) == failures
    for position in (0, 20, len(message) - 1):
        altered = message.clone()
        altered[position] ^= 1
        with pytest.raises(dist.DistNetworkError, match="sealed"):
            seals.unsealed(altered)


async def test_a_peers_error_keeps_its_type_and_is_not_unpickled_by_it(mesh, tmp_path):
    def rebuild():
        (tmp_path / str(os.getpid())).touch()
        return Traced()

    class Traced(Exception):
        def __reduce__(self):
            return rebuild, ()

    def fail_on_first(rank):
        if rank == 0:
            raise Traced()
        return rank + 0

    rank, last = mesh.rank(("dp", "tp")), mesh.slice(dp=1, tp=1)
    bad = remote(fail_on_first, propagate=torch.clone)(rank)
    replayed = amonarch.compile(lambda x, y: (x + 1, y.slice_mesh(dp=1, tp=1).to_mesh(last)))
    for result in (
        bad.reduce("dp").reduce("tp").slice_mesh(dp=1, tp=1),
        bad.slice_mesh(dp=0, tp=0).to_mesh(last),
        replayed(bad, rank),
    ):
        with pytest.raises(Traced):
            await fetch_shard(result)
    assert {int(path.name) for path in tmp_path.iterdir()} <= {os.getpid(), pids_of(mesh)[0]}


async def test_object_collectives_unpickle_only_what_a_member_has_sealed(pair):
    def exchange(group, seal):
        objects, size = [{"from": group.rank()}], torch.tensor([len(pickle.dumps(1))])
        if seal or group.rank():
            dist.broadcast_object_list(objects, 0, group)
        else:
            dist.broadcast(size, 0, group)
            dist.broadcast(torch.tensor([*pickle.dumps(1)], dtype=torch.uint8), 0, group)
        return objects[0]

    call, group = remote(exchange).call_on_all_and_fetch, pair.process_group("dp")
    assert await call(group, True) == [{"from": 0}] * 2
    with pytest.raises(dist.DistNetworkError, match="sealed"):
        await call(group, False)


@contextlib.contextmanager
def short_of_memory(pid):
    before = resource.prlimit(pid, resource.RLIMIT_AS)
    limit = psutil.Process(pid).memory_info().vms + (40 << 20)
    resource.prlimit(pid, resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_AS, before)


@pytest.fixture
def new_pair():
    """A shared worker may have room from earlier tests, or get it when their tensors go."""
    with amonarch.local_mesh(dp=2, device="cpu") as mesh:
        yield mesh


@pytest.mark.parametrize("short", [0, 1])
async def test_no_memory_fails_that_value_alone_on_every_member(new_pair, short):
    pair = new_pair
    first, second = pair.slice(dp=0), pair.slice(dp=1)

    def move(x):
        return x.slice_mesh(dp=0).to_mesh(second)

    with pair.activate():
        large, small = torch.empty(36 << 20), torch.ones(())
    await amonarch.ready([large, small.reduce("dp"), move(small)])
    with short_of_memory(pids_of(pair)[short]):
        reduced, moved = large.reduce("dp"), move(large)
        assert await fetch_all(move(small.reduce("dp"))) == [2]
    for failed in (reduced.slice_mesh(dp=0), reduced.slice_mesh(dp=1), moved):
        with pytest.raises(amonarch.RemoteException, match="allocate memory") as caught:
            await failed
        assert caught.value.rank == short
    with first.activate():
        pieces = torch.arange(transfers.PIECE_BYTES // 8 + 3)
    with second.activate():
        assert await fetch_shard((pieces.to_mesh(second) == torch.arange(len(pieces))).all())


async def test_a_closure_that_found_no_memory_is_sent_again(one):
    data = bytes(144 << 20)
    measure = remote(lambda: len(data)).call_on_all_and_fetch
    with one.activate():
        failing = pytest.raises(amonarch.RemoteException, match="no memory to receive")
        with short_of_memory(pids_of(one)[0]), failing:
            await measure()
        assert await measure() == [len(data)]


def refuse_threads(refuse):
    def start(thread):
        raise RuntimeError("can't start new thread")

    start.real = getattr(threading.Thread.start, "real", threading.Thread.start)
    threading.Thread.start = start if refuse else start.real


async def test_no_threads_fails_the_value_and_no_worker(pair):
    def summed(group):
        dist.all_reduce(total := torch.ones(()), group=group)
        return total

    second = pair.slice(dp=1)
    ways = [
        lambda x: x.slice_mesh(dp=1).to_mesh(pair),
        lambda x: remote(summed, propagate=lambda _: torch.ones(()))(pair.process_group("dp")),
    ]
    with Stream("short of threads").activate(), pair.activate():
        x = await amonarch.ready(torch.ones(()))
        call_on_all(second, refuse_threads, True)
        try:
            assert await fetch_all(x.reduce("dp")) == [2, 2]  # which needs none on one host
            for way in ways:
                with pytest.raises(RuntimeError, match="new thread"):
                    await way(x).slice_mesh(dp=0)
        finally:
            call_on_all(second, refuse_threads, False)
        assert [await fetch_all(way(x)) for way in ways] == [[1, 1], [2, 2]]


async def test_pipes_and_the_debugger_outlast_a_lack_of_threads(one):
    def count(pipe):
        yield from range(9)

    with one.activate():
        before = amonarch.create_pipe(count)
        assert await before.recv() == 0
        call_on_all(one, refuse_threads, True)
        try:
            before.close()
            with (
                pytest.raises(RuntimeError, match="new thread"),
                amonarch.create_pipe(count) as new,
            ):
                await new.recv()
            await one.debugger.release_frames()
        finally:
            call_on_all(one, refuse_threads, False)
        assert await fetch_shard(torch.ones(())) == 1


async def test_no_memory_for_a_pipes_message_fails_the_pipe_and_no_worker(one):
    def large(pipe):
        pipe.send(0)
        pipe.recv()
        pipe.send(torch.empty(36 << 20))

    with one.activate(), amonarch.create_pipe(large) as pipe:
        await pipe.recv()
        with short_of_memory(pids_of(one)[0]):
            pipe.send("now")
            with pytest.raises(amonarch.RemoteException, match="MemoryError"):
                await pipe.recv()


@pytest.mark.parametrize("reduction", ["sum", "max"])
async def test_no_memory_to_fold_spares_the_collectives_behind(pair, reduction):
    def fail_once():
        def fold(*_):
            folds.fold = real
            raise MemoryError

        real, folds.fold = folds.fold, fold

    with pair.activate():
        x = torch.ones(())
    call_on_all(pair.slice(dp=1), fail_once)
    failed, behind = x.reduce("dp", reduction), x.reduce("dp")
    assert await fetch_all(behind) == [2, 2]
    with pytest.raises(amonarch.RemoteException, match="MemoryError"):
        await fetch_all(failed)


def test_a_fault_that_cannot_be_reported_ends_the_process():
    script = """
import runpy, sys, time
def report(job):
    raise MemoryError
runpy.run_path(sys.argv[1])["Spare"](report).start(print, "stream")
time.sleep(60)
"""
    done = subprocess.run([sys.executable, "-c", script, threads.__file__], capture_output=True)
    assert done.returncode == 1
    assert b"MemoryError" in done.stderr


def set_limit(nbytes):
    before, queues.UNRECEIVED_BYTES = queues.UNRECEIVED_BYTES, nbytes
    return before


async def test_sends_within_a_rank_are_held_back_without_deadlock(one, tmp_path):
    side, (before,) = Stream("side"), call_on_all(one, set_limit, 8)
    try:
        with one.activate(), Gate(tmp_path) as gate:
            with side.activate():
                remote(gate.wait)()
            moved = [torch.full((), step).to_mesh(one, stream=side) for step in range(5)]
            with side.activate():
                back = [(x + 1).to_mesh(one, stream=Stream("main")) for x in moved]
            eventually(lambda: one.status().result()[0].running.get("main") == "Send")
        assert await fetch_shard(back) == [1, 2, 3, 4, 5]
    finally:
        call_on_all(one, set_limit, before)


def test_a_connection_whose_descriptor_went_to_a_unix_socket_counts_as_closed():
    watcher = wiring.Wiring("127.0.0.1", 1, jammed=lambda: None)
    device = watcher.listen()
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as watched,
        socket.socket(socket.AF_UNIX) as local_server,
        socket.socket(socket.AF_UNIX) as successor,
    ):
        local_server.bind(f"\0amonarch-test-{os.getpid():032}")  # as long as an IPv6 address
        local_server.listen()
        successor.connect(local_server.getsockname())
        watcher._listeners.add(server.getsockname())
        watcher.survey()
        assert watcher.closed == 0
        os.dup2(successor.fileno(), watched.fileno())
        eventually(lambda: watcher.closed == 1)
    watcher.retire(device)


def test_a_thread_that_never_wakes_is_jammed_and_gloos_is_not():
    listener = wiring.Wiring("127.0.0.1", 30, jammed=lambda: None)
    device = listener.listen()
    assert not wiring._is_jammed(0.1)
    listener.retire(device)
    released = threading.Event()
    asleep = threading.Thread(target=released.wait)
    asleep.start()
    Path(f"/proc/self/task/{asleep.native_id}/comm").write_text("asleep")
    try:
        eventually(lambda: wiring._is_jammed(0.001, "asleep"))
    finally:
        released.set()
