"""With no memory, threads or descriptors for one thing, that thing fails and the mesh goes on."""

import contextlib
import gc
import os
import resource
import signal
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
from support import Gate, assert_same, call_on_all, eventually, pids_of

import amonarch
from amonarch import (
    RemoteException,
    Stream,
    WorkerLost,
    distribute,
    fetch_all,
    fetch_shard,
    inspect,
    ready,
)
from amonarch.controller.controller import KEPT_STREAMS
from amonarch.controller.shell import peers
from amonarch.transport.link import Link, LinkError

# Above what malloc serves from memory that it has already reserved.
LARGE = 160 << 20


@pytest.fixture(scope="module")
def duo():
    """It starts while over 1,024 files are open."""
    soft, hard = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        with contextlib.ExitStack() as files:
            for _ in range(1100):
                files.callback(os.close, os.open(os.devnull, os.O_RDONLY))
            mesh = stack.enter_context(amonarch.local_mesh(n=2, device="cpu"))
        yield mesh


@contextlib.contextmanager
def limited(pid, kind, limit):
    before = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, kind, before)


def short_of_memory(pid):
    return limited(pid, resource.RLIMIT_AS, psutil.Process(pid).memory_info().vms + (40 << 20))


def short_of_descriptors(pid, spare=0):
    used = {*map(int, os.listdir(f"/proc/{pid}/fd"))}
    free = [number for number in range(len(used) + spare + 1) if number not in used]
    return limited(pid, resource.RLIMIT_NOFILE, free[spare])


def lose(mesh, rank):
    one = mesh.slice(n=rank)
    os.kill(pids_of(one)[0], signal.SIGKILL)
    eventually(lambda: one.status().exception())


def assert_works(mesh):
    assert fetch_all((mesh.rank("n") + 1).reduce("n")).result(60) == [3, 3]


def test_a_restart_with_too_few_descriptors_can_be_called_again(duo):
    lose(duo, 1)
    failures = 0
    for spare in range(4):  # the shared memory, nng's pipe and the listener each need some
        with short_of_descriptors(os.getpid(), spare):
            restarted = duo.restart()
            if spare == 3:
                break  # the worker may be waiting to be accepted
            failures += isinstance(restarted.exception(60), WorkerLost)
        assert isinstance(duo.status().exception(60), WorkerLost)
    restarted.exception(60)
    duo.restart().result(60)
    assert failures == 3
    assert_works(duo)


def test_a_restart_that_fails_for_one_rank_or_is_cancelled_replaces_the_rest(duo):
    lose(duo, 0), lose(duo, 1)
    refusing = mock.patch.object(
        peers, "Link", side_effect=[MemoryError(), mock.DEFAULT], wraps=Link
    )
    with refusing, pytest.raises(WorkerLost, match=r"rank 0 .*MemoryError"):
        duo.restart().result(60)
    assert inspect(duo.slice(n=1).rank() + 1) == 1
    assert duo.restart().cancel()
    duo.restart().result(60)
    assert_works(duo)


def test_a_supervisor_that_cannot_start_a_worker_keeps_the_others(duo):
    kept = distribute(torch.ones(2), duo.slice(n=0))
    supervisor = psutil.Process(pids_of(duo)[0]).ppid()
    lose(duo, 1)
    held = psutil.Process(supervisor).num_fds()
    with short_of_descriptors(supervisor, 2), pytest.raises(WorkerLost, match="open files"):
        duo.restart().result(60)
    assert psutil.Process(supervisor).num_fds() <= held
    duo.restart().result(60)
    assert_same(inspect(kept), torch.ones(2))


def test_a_supervisor_that_cannot_be_started_again_fails_only_that_restart(duo):
    os.kill(psutil.Process(pids_of(duo)[0]).ppid(), signal.SIGKILL)
    eventually(lambda: all(duo.slice(n=rank).status().exception() for rank in range(2)))
    refusing = mock.patch("subprocess.Popen", side_effect=BlockingIOError("no more processes"))
    with refusing:
        with pytest.raises(WorkerLost, match="no more processes"):
            duo.restart().result(60)
        assert all(duo.slice(n=rank).status().exception(60) for rank in range(2))
    duo.restart().result(60)
    assert_works(duo)


def test_a_large_upload_needs_no_descriptor(duo):
    refusing = mock.PropertyMock(side_effect=LinkError("cannot open a descriptor"))
    pid = pids_of(duo)[0]
    with mock.patch.object(Link, "writable_fd", refusing):
        os.kill(pid, signal.SIGSTOP)
        try:
            while not refusing.called:
                last = fetch_shard(distribute(torch.ones(15_000), duo.slice(n=0))[:4] * 6)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert_same(last.result(60), torch.full([4], 6.0))


def test_a_worker_with_no_memory_for_what_it_is_sent_fails_that_alone(duo):
    kept, host = distribute(torch.arange(4.0), duo), torch.zeros(LARGE, dtype=torch.uint8)
    length = amonarch.remote(lambda tensor, data: len(data))
    with short_of_memory(pids_of(duo)[1]):
        uploaded = distribute(host, duo)
        for failed in (ready(uploaded), length(kept, bytes(LARGE))):
            with pytest.raises(RemoteException, match=r"rank 1 .*no memory to receive"):
                failed.result(60)
    assert inspect(uploaded[:2].slice_mesh(n=0)).tolist() == [0, 0]
    assert length(kept, bytes(8 << 20)).result(60) == 8 << 20
    assert_same(fetch_all(kept).result(), [torch.arange(4.0)] * 2)


@pytest.mark.slow
def test_a_recording_that_a_worker_had_no_memory_for_is_sent_again(duo):
    host, one = torch.ones(LARGE, dtype=torch.uint8), duo.slice(n=1)
    step = amonarch.compile(lambda x: x + distribute(host, one)[:2], verify=False)
    x = distribute(torch.ones(2), one)
    with short_of_memory(pids_of(one)[0]), pytest.raises(RemoteException, match="no memory"):
        ready(step(x)).result(60)
    assert [inspect(step(x)).tolist() for _ in range(2)] == [[2, 2]] * 2


def test_a_controller_with_no_memory_for_an_answer_fails_that_alone(duo):
    with duo.slice(n=0).activate():
        large = torch.ones(LARGE, dtype=torch.uint8)
        make = amonarch.remote(lambda: bytes(LARGE))
        ready(large).result(60)
        gc.collect()
        with short_of_memory(os.getpid()):
            errors = [
                fetch_shard(large).exception(60),
                make.call_on_shard_and_fetch().exception(60),
            ]
    assert all(type(e) is MemoryError and "controller" in str(e) for e in errors), errors
    assert inspect(large).all()


def test_a_worker_with_no_memory_for_a_copy_waits_for_the_controller(duo):
    one = duo.slice(n=0)
    with one.activate():
        large = torch.ones(LARGE, dtype=torch.uint8)
    ready(large).result(60)
    take = Link._take

    def slowly(link, frame):
        time.sleep(0.01)  # for longer than a sender waits before it copies
        take(link, frame)

    with short_of_memory(pids_of(one)[0]), mock.patch.object(Link, "_take", slowly):
        fetched = fetch_shard(large)
        large.zero_()
        assert fetched.result(60).all()


def test_many_small_tensors_in_one_answer_arrive_whole(duo):
    tensors = [torch.randn(size) for size in [15_000, 3, 0, 1025] * 80]
    assert_same(inspect(distribute(tensors, duo), n=1), tensors)


def test_output_waits_in_bounded_space_while_the_controller_does_not_read(duo, tmp_path, capsys):
    def flood(tensor):
        def held():
            return psutil.Process().memory_info().data + 512 * os.fstat(1).st_blocks

        Gate(tmp_path).wait()
        print("first")
        before = held()
        for _ in range(8):
            os.write(1, (b"x" * 1023 + b"\n") * 8192)
            time.sleep(0.15)
        time.sleep(0.5)
        print("last")
        Gate(tmp_path, "done").open()
        return held() - before

    one, (gate, done) = duo.slice(n=0), (Gate(tmp_path), Gate(tmp_path, "done"))
    grown = amonarch.remote(flood)(distribute(torch.ones(1), one))
    eventually(gate.reached)
    with mock.patch.object(Link, "receive", lambda link: time.sleep(0.01) or ()):
        gate.open()
        eventually(lambda: os.path.exists(done.path))
    assert grown.result(60) < 24 << 20
    seen = []
    eventually(lambda: seen.append(capsys.readouterr().out) or "] last\n" in "".join(seen))
    assert "] first\n" in "".join(seen) and "left out" in "".join(seen)


def test_streams_that_get_no_thread_still_give_their_values(duo):
    def refuse_threads(refusing):
        threading.stack_size(1 << 46 if refusing else 0)

    first, second, x = Stream("threadless"), Stream("also threadless"), duo.rank("n") + 1
    call_on_all(duo, refuse_threads, True)
    try:
        lent, borrow = first.borrow(x)
        with borrow, first.activate():
            moved = (lent * 2).to_mesh(duo, second)
        with second.activate():
            names = call_on_all(duo, lambda: threading.current_thread().name)
            assert fetch_all(moved + 1).result(60) == [3, 5]
        assert len(duo.status().result(60)) == 2 and names == ["amonarch-spare"] * 2
    finally:
        call_on_all(duo, refuse_threads, False)
    with second.activate():
        assert call_on_all(duo, lambda: threading.current_thread().name)[0].endswith(second.name)


@pytest.mark.slow
def test_dropped_streams_give_up_their_threads_and_their_tensors_still_work(duo):
    def counts():
        gc.collect()
        threads = psutil.Process(pids_of(duo)[0]).num_threads()
        return threads, len(duo._world.controller.lanes())

    before, held, kept = counts(), Stream("held"), {}
    for name in ["held", *map(str, range(100))]:
        with Stream(name).activate():
            kept[name] = duo.rank("n") + len(kept)
    ready(kept).result(60)
    eventually(lambda: counts()[0] <= before[0] + KEPT_STREAMS + 1)
    streams = duo.status().result()[0].first_uncompleted_ident
    assert held.name in streams and "0" not in streams
    with kept["0"].stream.activate():
        assert fetch_all(kept["0"] * 2).result(60) == [2, 4]
        with pytest.raises(RemoteException, match="test_shortage"):
            inspect(kept["0"] // 0)
    tensors = duo.status().result()[0].tensors
    kept.clear()
    eventually(lambda: counts()[1] <= before[1] + KEPT_STREAMS + 1)
    assert duo.status().result()[0].tensors <= tensors - 101


def test_dropped_streams_give_up_their_connections_and_can_connect_again(duo):
    @amonarch.remote
    def total(group):
        torch.distributed.all_reduce(value := torch.ones(1), group=group)
        return value.item()

    def communicate(name):
        sent = duo.rank("n").slice_mesh(n=1).to_mesh(duo.slice(n=0), stream := Stream(name))
        with stream.activate():
            summed, called = (duo.rank("n") + 1).reduce("n"), total(duo.process_group("n"))
            back = sent.to_mesh(duo, Stream("main"))
        assert (fetch_all([summed, back]).result(60), called.result(60)) == ([[3, 1]] * 2, 2)

    def counts():
        return [(worker.num_fds(), worker.num_threads()) for worker in workers]

    workers = [*map(psutil.Process, pids_of(duo))]
    with mock.patch("amonarch.controller.controller.KEPT_STREAMS", 1):
        communicate("first")
        eventually(lambda: len(duo.status().result()[0].first_uncompleted_ident) <= 3)
        before = counts()
        for name in [*"abcdef", "first", "a", "b"]:
            communicate(name)
        # One channel of the main stream's may outlast its group.
        eventually(lambda: (torch.tensor(counts()) <= torch.tensor(before) + 6).all())
        for name in "cd":
            communicate(name)


def test_dropped_streams_leave_no_process_group_and_a_kept_one_goes_on(duo):
    @amonarch.remote
    def total(group, fails=False):
        if fails and group.rank():
            raise ValueError("planned")
        torch.distributed.all_reduce(value := torch.ones(1), group=group)
        return value.item() * len(torch.distributed.get_process_group_ranks(group))

    def live_groups():
        gc.collect()
        return sum(type(each).__name__ == "HostedGroup" for each in gc.get_objects())

    def use(name):
        with Stream(name).activate():
            group = duo.process_group("n")
            assert isinstance(total(group, fails=True).exception(60), ValueError)
            assert total(group).result(60) == 4
            return duo.rank("n")

    def on_workers():
        gc.collect()  # a place and its groups are a cycle
        return max(call_on_all(duo, live_groups))

    before = on_workers()
    with mock.patch("amonarch.controller.controller.KEPT_STREAMS", 1):
        kept = use("revived")  # which keeps its place, and so its group
        for number in range(12):
            use(f"passing {number}")
            if number % 4 == 3:
                use("revived")
        eventually(lambda: on_workers() <= before + 4)
    del kept


def test_a_closed_mesh_holds_no_shared_memory_and_no_descriptor():
    def held():
        process = psutil.Process()
        return process.num_fds(), sum("amonarch" in m.path for m in process.memory_maps(False))

    before = held()
    with amonarch.local_mesh(n=1, device="cpu") as mesh:
        kept = distribute(torch.ones(1 << 20), mesh) + 1
        assert inspect(kept).sum() == 2 << 20
    eventually(lambda: held() <= before, 10)
    with pytest.raises(amonarch.MeshClosed):
        kept + 1
