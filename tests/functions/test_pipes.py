import asyncio
import contextlib
import dataclasses
import glob
import itertools
import os
import signal
import threading
from unittest import mock

import anyio
import psutil
import pytest
import torch
from support import assert_same, eventually, fail_on, is_gone
from torch.utils.data import DataLoader

import amonarch
from amonarch import RemoteException, create_pipe, fetch_all, inspect, remote, remote_generator
from amonarch.worker.pipes import pipe as pipes


async def test_a_data_loader_with_workers_feeds_each_rank_until_the_data_ends(pair):
    def load(pipe, rows):
        share = torch.arange(rows * 2.0).view(rows, 2).chunk(pipe.sizes["dp"])[pipe.ranks["dp"]]
        for batch in DataLoader(share, batch_size=2, num_workers=2):
            yield {"batch": batch, "length": len(batch)}

    with pair.activate():
        pipe = create_pipe(remote(load), rows=6)
    received = [await fetch_all(message) async for message in pipe]
    assert [[rank["length"] for rank in ranks] for ranks in received] == [[2, 2], [1, 1]]
    assert_same(received[1][1]["batch"], torch.tensor([[10.0, 11]]))
    with pytest.raises(EOFError):
        await pipe.recv()


async def test_two_ways_and_a_send_never_queues_behind_a_recv(one):
    def scale(pipe, factor):
        for value in pipe:
            pipe.send(value * factor)

    with one.activate(), create_pipe(scale, torch.tensor([1.0, 2.0])) as pipe:
        answer = pipe.recv()
        pipe.send(torch.ones(2) + 2)
        assert inspect(await answer).tolist() == [3, 6]
        for number in range(200):
            pipe.send(number)
        assert [inspect(await pipe.recv())[0] for _ in range(200)] == list(range(200))
        pipe.send(fail_on(0, torch.ones(2)))
        with pytest.raises(ValueError, match="planned failure"):
            await pipe.recv()
    with pytest.raises(amonarch.UsageError, match="closed"):
        pipe.send(1)


def test_freeing_a_workers_end_does_not_wait_for_the_producers_lock():
    producer = pipes._Producer(mock.Mock(), mock.Mock())
    producer._closer = pipes.start_vital(producer._wind_down, "closer")
    ends = [pipes.WorkersPipe(producer)]
    with producer._changed:
        freeing = threading.Thread(target=ends.clear)
        freeing.start()
        freeing.join(20)
        assert not freeing.is_alive()
    pipes.finish_closing()
    assert producer.claim().arrived.done()


async def test_a_propagator_gives_handles_at_once(one, live_tensors):
    def producer(pipe, width):
        for _ in range(3):
            yield torch.arange(width) * pipe.recv(), torch.ones(1)
        yield torch.zeros(width + 1), torch.ones(1)
        yield pipe.recv().repeat(width), torch.ones(1)

    @remote_generator(producer, max_messages=2)
    def numbers(pipe, width):
        while True:
            yield torch.empty(width, dtype=torch.int64), torch.empty(1)

    with one.activate():
        pipe = numbers(3)
        early = [pipe.recv()[0] for _ in range(3)]
        for factor in (1, 2, 3):
            pipe.send(torch.tensor(factor) * one.rank().add(1))
        assert inspect(torch.stack(early[::-1])).tolist() == [[0, 3, 6], [0, 2, 4], [0, 1, 2]]
        with pytest.raises(RemoteException, match=r"producer returned.*\(4,\).*\(3,\)"):
            await pipe.recv()[0]
        pipe.send(torch.tensor(7))
        assert [message[0].tolist() async for message in pipe] == [[7, 7, 7]]
        with pytest.raises(EOFError, match="async for"):
            await pipe.recv()[0]
    del early
    assert live_tensors() == [0] * 4


async def test_back_pressure_and_closing_ends_the_producer_and_its_children(one, tmp_path):
    def count(pipe):
        batches = iter(DataLoader(range(1000), num_workers=2))
        for number in itertools.count():
            (tmp_path / str(number)).touch()
            pipe.send((os.getpid(), int(next(batches))))

    with one.activate():
        pipe = create_pipe(count, max_messages=3)
    pid, _ = await pipe.recv()
    assert pid not in (os.getpid(), one.status().result()[0].pid)
    eventually((tmp_path / "4").exists)
    assert [(await pipe.recv())[1] for _ in range(2)] == [1, 2]
    eventually((tmp_path / "6").exists)
    family = [pid, *(child.pid for child in psutil.Process(pid).children())]
    del pipe
    eventually(lambda: all(map(is_gone, family)))
    assert len(family) == 3 and len(os.listdir(tmp_path)) == 7


async def test_a_producers_exception_or_death_reaches_the_reader(pair):
    def fragile(pipe, die):
        yield 1
        if pipe.ranks["dp"] == 1:
            if die:
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyError("no such shard")
        yield 2

    with pair.activate():
        raising = create_pipe(fragile, die=False)
        dying = create_pipe(fragile, die=True)
    assert await raising.recv() == await dying.recv() == 1
    shown = r"(?s)raising = create_pipe.*raise KeyError\(.no such shard"
    for _ in range(2):
        with pytest.raises(KeyError, match=shown):
            await raising.recv()
    with pytest.raises(RemoteException, match=r"rank 2 .*fragile was killed by SIGKILL"):
        [message async for message in dying]


def test_misuse_is_refused(one):
    with pytest.raises(amonarch.UsageError, match="activate"):
        create_pipe(print)
    with one.activate():
        with pytest.raises(ValueError, match="max_messages"):
            create_pipe(print, max_messages=0)
        with pytest.raises(TypeError, match="generator"):
            create_pipe(remote(print, propagate=len))


async def test_closing_the_mesh_delivers_what_was_sent_and_asked_for(tmp_path):
    def write(pipe):
        yield "started"
        (tmp_path / "log").write_text(" ".join(pipe))

    async with amonarch.local_mesh(n=1, device="cpu") as mesh:
        with mesh.activate():
            pipe = create_pipe(write)
        first = pipe.recv()
        for word in ("all", "of", "it"):
            pipe.send(word)
    assert await first == "started" and (tmp_path / "log").read_text() == "all of it"


async def test_a_wait_that_ends_early_loses_no_message(one):
    async def cancelled_with_a_reader_behind():
        task = asyncio.ensure_future(pipe.recv())
        await asyncio.sleep(0)
        task.cancel()

    async def blocked():
        pipe.recv().result(timeout=0.01)

    async def in_a_cancel_scope():
        with anyio.fail_after(0.01):
            await pipe.recv()

    async def cancelled():
        assert pipe.recv().cancel()

    with one.activate():
        pipe = create_pipe(lambda pipe: (word.upper() for word in pipe))
    for give_up in (
        lambda: asyncio.wait_for(anext(pipe), 0.01),
        lambda: asyncio.wait_for(pipe.recv(), 0.01),
        lambda: asyncio.wait_for(pipe.recv(), 0),
        lambda: asyncio.wait_for(asyncio.gather(pipe.recv(), pipe.recv()), 0.01),
        cancelled_with_a_reader_behind,
        blocked,
        in_a_cancel_scope,
        cancelled,
    ):
        with contextlib.suppress(TimeoutError):
            await give_up()
        first = pipe.recv()
        for word in "abc":
            pipe.send(word)
        assert [await first, await anext(pipe), pipe.recv().result()] == ["A", "B", "C"]
    assert len(asyncio.all_tasks()) == 1


async def test_a_timeout_on_a_pipe_with_a_propagator_keeps_the_handles(one):
    @remote_generator(lambda pipe: (torch.tensor(number) for number in pipe))
    def numbers(pipe):
        while True:
            yield torch.empty((), dtype=torch.int64)

    with one.activate(), numbers() as pipe:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.gather(anext(pipe), anext(pipe)), 0.01)
        first = pipe.recv()
        for number in range(3):
            pipe.send(number)
        assert [first.item(), (await anext(pipe)).item(), pipe.recv().item()] == [0, 1, 2]


async def test_a_data_loader_carries_a_scripts_classes_by_any_start_method(one):
    offsets = [0]

    @dataclasses.dataclass
    class Batch:
        rows: torch.Tensor

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return index + offsets[0]

    def read(pipe):
        for method in ("fork", "forkserver", "spawn"):
            loader = DataLoader(
                Rows(),
                batch_size=4,
                num_workers=1,
                multiprocessing_context=method,
                collate_fn=lambda rows: Batch(torch.tensor(rows)),
                worker_init_fn=lambda _: offsets.insert(0, 10),
            )
            batch = next(batches := iter(loader))
            yield os.getpid(), type(batch) is Batch, batch.rows.tolist()
        pipe.recv()
        del batches

    with one.activate(), create_pipe(read) as pipe:
        for _ in range(3):
            pid, *batch = await pipe.recv()
            assert batch == [True, [10, 11, 12, 13]]
        semaphores = f"/dev/shm/sem.amonarch-{pid}-*"
        assert glob.glob(semaphores)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(RemoteException, match="SIGKILL"):
            await pipe.recv()
    assert not glob.glob(semaphores)
