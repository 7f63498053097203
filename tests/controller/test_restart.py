"""What a replaced worker has lost, and how it gets it back."""

import asyncio
import gc
import os
import signal
import threading

import psutil
import pytest
import resilient_training
import torch
import torch.distributed as dist
from support import Gate, assert_same, call_on_all, eventually, fail_on, per_rank, pids_of
from torch import nn

import amonarch
from amonarch import OpaqueRef, Stream, WorkerLost, distribute, fetch_all, inspect, ready, remote

side = Stream("side")


@pytest.fixture(scope="module")
def trio():
    with amonarch.local_mesh(n=3, device="cpu", lost_after=1) as mesh:
        yield mesh


def lose(mesh, *ranks):
    for rank in ranks:
        one = mesh.slice(n=rank)
        os.kill(pids_of(one)[0], signal.SIGKILL)
        eventually(lambda one=one: one.status().exception())


def replace(mesh, *ranks):
    lose(mesh, *ranks)
    mesh.restart().result()


def assert_lost(tree):
    with pytest.raises(WorkerLost, match="has been replaced"):
        ready(tree).result()


def test_with_nothing_lost_it_does_nothing(trio):
    pids = pids_of(trio)
    assert trio.restart().result() is None and pids_of(trio) == pids
    with pytest.raises(amonarch.UsageError, match="coalescing"), amonarch.coalescing():
        trio.restart()


def test_a_lost_tensor_is_an_error_until_it_is_overwritten_whole(trio):
    local = torch.arange(12.0).view(3, 4)
    x, scalar = distribute(local, trio), distribute(torch.tensor(2.0), trio)
    row, turned, corner = x[1], x.t(), x[1:, 2:].view(torch.int32)
    replace(trio, 1)
    for lost in (x, row, turned, x + 1, x.reduce("n").slice_mesh(n=0)):
        assert_lost(lost)
    with pytest.raises(WorkerLost):
        scalar.item()
    assert_same(inspect(x.slice_mesh(n=2)), local)

    row.copy_(distribute(-local[1], trio))
    assert_same(fetch_all(x[1]).result(), [-local[1]] * 3)
    assert_lost(x)
    x.copy_(distribute(local := local * 3, trio))
    expected = [local[1], local.t(), local[1:, 2:].view(torch.int32)]
    assert_same(fetch_all([row, turned, corner]).result(), [expected] * 3)
    row.zero_()
    assert inspect(turned, n=1)[:, 1].tolist() == [0] * 4


@pytest.mark.parametrize("warmup", [0, 4])
def test_a_compiled_step_works_again_after_a_load(trio, tmp_path, warmup):
    torch.manual_seed(0)
    model = distribute(nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1)), trio)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batches = torch.randn(8, 6, 4)

    @amonarch.compile(warmup=1 + warmup)
    def step(batch):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        amonarch.reduce_([p.grad for p in model.parameters()], "n", "avg")
        optimizer.step()
        return loss.detach()

    def train(steps):
        torch.manual_seed(steps.start)
        return fetch_all([step(distribute(batches[at], trio, {"n": 0})) for at in steps]).result()

    def state():
        return [model.state_dict(), optimizer.state_dict()]

    train(range(3))
    amonarch.save(state(), tmp_path, replicated="n").result()
    expected = train(range(3, 8))
    replace(trio, 0)
    with pytest.raises(WorkerLost, match="load"):
        train(range(3, 4))
    amonarch.load(tmp_path, into=state()).result()
    assert_same(train(range(3, 8)), expected)


def test_borrows_that_were_out_go_on(trio):
    used, unused = (distribute(torch.arange(4.0), trio)[1:] for _ in range(2))
    (lent, borrow), (fresh, other) = side.borrow(used, True), side.borrow(unused, True)
    with side.activate():
        lent.add_(1)
    replace(trio, 2)
    with side.activate():
        assert_lost(lent * 2)
        for tensor in (lent, fresh):
            tensor.copy_(distribute(torch.arange(3.0), trio))
    borrow.drop()
    other.drop()
    assert_same(fetch_all([used, unused]).result(), [[torch.arange(3.0)] * 2] * 3)


def test_objects_stay_lost_and_process_groups_work_again(trio):
    group = trio.process_group("n")
    total = remote(lambda group, t: dist.all_reduce(t, group=group), mutates=["t"])
    with trio.activate():
        kept = remote(lambda: OpaqueRef([]))().result()
        unread = remote(lambda: torch.ones(2))()
    with pytest.raises(ValueError):  # so that the survivors' group is past its first generation
        total(group, fail_on(0, trio.rank("n"))).result()
    replace(trio, 1)
    assert_lost([kept, unread.result()])
    with pytest.raises(WorkerLost):
        remote(lambda ref: setattr(ref, "value", 1), mutates=["ref"])(kept).result()
    assert_lost(kept)
    total(group, x := trio.rank("n") + 1).result()
    assert fetch_all(x).result() == [6] * 3


def test_a_sub_mesh_replaces_its_own_and_work_need_not_wait(trio):
    lose(trio, 0, 2)
    pair = trio.slice(n=slice(2))
    pair.restart()
    assert fetch_all(pair.rank("n").reduce("n")).result() == [1, 1]
    with pytest.raises(WorkerLost, match="rank 2"):
        inspect(trio.rank("n").reduce("n").slice_mesh(n=0))
    first, second = trio.restart(), trio.restart()
    assert second.result() is first.result() is None
    assert fetch_all(trio.rank("n").reduce("n")).result() == [3] * 3


def test_a_survivor_that_lags_fails_the_old_collective_and_joins_the_new(trio, tmp_path):
    values = list(torch.arange(3.0))
    with Gate(tmp_path) as gate:
        held = gate.hold(per_rank(trio.slice(n=0), values[:1]))
        old = per_rank(trio, values).reduce("n")
        replace(trio, 2)
        new = per_rank(trio, values).reduce("n", "max")
    assert fetch_all(new).result() == [2] * 3 and inspect(held) == 0
    assert_lost(old.slice_mesh(n=0))


async def test_a_block_that_another_task_has_open_is_sent_to_the_new_worker(trio):
    x, opened, replaced = distribute(torch.ones(2), trio), asyncio.Event(), asyncio.Event()

    async def fill():
        with amonarch.coalescing():
            doubled = x.fill_(4) * 2
            opened.set()
            await replaced.wait()
        return doubled

    task = asyncio.create_task(fill())
    await opened.wait()
    replace(trio, 1)
    replaced.set()
    assert_same(await fetch_all(await task), [torch.full([2], 8.0)] * 3)


@pytest.mark.parametrize("ends_it", [False, True])
async def test_it_is_refused_while_an_open_block_holds_back_part_of_a_borrow(trio, ends_it):
    x, opened, refused = distribute(torch.ones(2), trio), asyncio.Event(), asyncio.Event()
    lent, borrow = side.borrow(x, mutable=True)

    async def hold_back():
        with amonarch.coalescing(), side.activate():
            borrow.drop() if ends_it else lent.fill_(4)
            opened.set()
            await refused.wait()

    task = asyncio.create_task(hold_back())
    await opened.wait()
    lose(trio, 1)
    with pytest.raises(amonarch.UsageError, match="borrow made outside"):
        trio.restart()
    refused.set()
    await task
    await trio.restart()
    borrow.drop()
    assert_same(await fetch_all(x.fill_(2)), [torch.full([2], 2.0)] * 3)


def test_what_a_stopped_worker_had_yet_to_say_is_ignored(trio, tmp_path):
    victim = trio.slice(n=1)
    pid = pids_of(victim)[0]
    with Gate(tmp_path) as gate:
        x = gate.hold(distribute(torch.ones(2), victim))
        late = amonarch.fetch_shard(x)
        eventually(gate.reached)
        os.kill(pid, signal.SIGSTOP)
        os_threads = psutil.Process(pid).threads()  # each of which stops in its own time
        eventually(lambda: all(psutil.Process(t.id).status() == "stopped" for t in os_threads))
    assert isinstance(late.exception(), WorkerLost)
    restarted = trio.restart()
    if os.path.exists(f"/proc/{pid}"):
        os.kill(pid, signal.SIGCONT)
    restarted.result()
    assert_lost(x)
    assert pids_of(victim) != [pid]


def test_lost_tensors_are_freed_like_any_other(trio):
    def count():
        gc.collect()
        return [rank.tensors for rank in trio.status().result()]

    replace(trio, 0, 1, 2)
    before = count()
    tensors = [distribute(torch.ones(4), trio)[1:] for _ in range(5)]
    tensors[0].drop()
    replace(trio, 1)
    assert count() == [n + 8 for n in before]  # each view holds its base
    del tensors
    assert count() == before


def test_handles_that_the_collector_has_frozen_are_restored_and_stay_frozen(trio):
    x = distribute(torch.ones(2), trio)
    gc.freeze()
    try:
        replace(trio, 1)
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()
    assert_lost(x)
    assert_same(fetch_all(x.fill_(2)).result(), [torch.full([2], 2.0)] * 3)


def test_a_survivor_keeps_no_thread_for_sending_to_a_lost_worker(trio):
    sender, receiver = trio.slice(n=0), trio.slice(n=1)

    def channels_after_a_send():
        assert inspect(sender.rank().to_mesh(receiver)) == 0
        names = call_on_all(sender, lambda: [thread.name for thread in threading.enumerate()])[0]
        return names.count("amonarch-channel")

    before = channels_after_a_send()
    replace(trio, 1)
    eventually(lambda: channels_after_a_send() <= before, 10)


async def test_the_example_ends_on_the_loss_of_an_undisturbed_run(trio, capsys):
    threads = torch.get_num_threads()
    try:
        await resilient_training.main(trio.slice(n=slice(2)).rename(n="dp"), 8, kill_after=7)
    finally:
        torch.set_num_threads(threads)
    printed = capsys.readouterr().out
    losses = [line for line in printed.splitlines() if line.startswith("step")]
    assert "SIGKILL" in printed and "checkpoint of step 5" in printed
    assert losses[8:] == losses[:7] + losses[5:8]
