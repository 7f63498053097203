import asyncio
import gc
import os
import sys

import anyio
import pytest
import torch
from support import Gate, eventually

import amonarch
from amonarch import Stream, fetch_all, get_active_mesh


def ranks_of(mesh):
    with mesh.activate():
        return amonarch.remote(lambda: int(os.environ["RANK"])).call_on_all_and_fetch().result()


def test_geometry(mesh, pytestconfig):
    assert (mesh.names, mesh.sizes) == (("dp", "tp"), {"dp": 2, "tp": 2})
    assert (mesh.size(), mesh.size("dp"), mesh.size(["tp", "dp"])) == (4, 2, 4)
    assert mesh.device == torch.device("cuda" if pytestconfig.getoption("cuda") else "cpu")
    assert mesh.slice(dp=1).sizes == {"tp": 2}
    assert mesh(dp=slice(1, 2)).sizes == {"dp": 1, "tp": 2}
    assert ranks_of(mesh) == [0, 1, 2, 3]
    assert ranks_of(mesh.slice({"tp": 1})) == [1, 3]
    assert ranks_of(mesh.flatten("all").slice(all=slice(None, None, -1))) == [3, 2, 1, 0]


def test_meshes_with_the_same_ranks_and_dimensions_are_interchangeable(mesh):
    again = mesh.flatten("all").split(all=("a", "tp"), tp=2).rename(a="dp")
    assert again == mesh and hash(again) == hash(mesh) and mesh.slice(dp=0) != mesh.slice(dp=1)
    assert fetch_all(again.rank("dp") + mesh.rank("tp")).result() == [0, 1, 1, 2]


def test_rank(mesh):
    assert fetch_all(mesh.rank(("tp", "dp"))).result() == [0, 2, 1, 3]
    assert (mesh.rank("dp").dtype, mesh.rank("dp").shape) == (torch.int64, ())
    part = mesh.slice(dp=1)
    with part.activate():
        assert mesh.rank("dp").mesh == part and fetch_all(mesh.rank("dp")).result() == [1, 1]
    with mesh.activate():
        assert part.rank("tp").mesh == part


@pytest.mark.parametrize(
    ("misuse", "error", "text"),
    [
        (lambda mesh: mesh.slice(pp=0), ValueError, "unknown dimension 'pp'.*'dp', 'tp'"),
        (lambda mesh: mesh.slice(dp=2), IndexError, "dp=2 is out of range"),
        (lambda mesh: mesh.slice(dp=slice(1, 1)), ValueError, "selects no rank"),
        (lambda mesh: mesh.slice(dp=slice(0, 3)), IndexError, "out of range"),
        (lambda mesh: mesh.slice(dp=0.5), TypeError, "integer"),
        (lambda mesh: mesh.split(dp=("a", "b"), a=3), ValueError, "does not split"),
        (lambda mesh: mesh.split(dp=("a", "b")), ValueError, "all but one"),
        (lambda mesh: mesh.rename(dp="tp"), ValueError, "two dimensions named"),
        (lambda mesh: mesh.rank("pp"), ValueError, "unknown dimension"),
        (lambda mesh: mesh.size(["dp", "dp"]), ValueError, "repeats"),
        (lambda mesh: amonarch.fetch_shard(mesh.rank("dp"), dp=2), IndexError, "out of range"),
        (lambda mesh: amonarch.fetch_shard(mesh.rank("dp"), pp=0), ValueError, "unknown"),
        (lambda _: amonarch.local_mesh(dp=0), ValueError, "at least 1"),
        (lambda _: amonarch.local_mesh(dp="2"), TypeError, "integer"),
        (lambda _: amonarch.local_mesh(dp=1, device="tpu"), ValueError, "'cpu' or 'cuda'"),
        (lambda _: amonarch.local_mesh(dp=999, device="cuda"), ValueError, "999 GPUs"),
        (lambda _: amonarch.local_mesh(dp=1, threads=0), ValueError, "threads"),
        (lambda _: amonarch.local_mesh(dp=1, lost_after=0), ValueError, "lost_after"),
    ],
)
def test_bad_geometry_is_refused_at_the_call(mesh, misuse, error, text):
    with pytest.raises(error, match=text):
        misuse(mesh)


def test_activation_nests_and_leaves_nothing_behind(mesh, one):
    gc.collect()  # earlier tests' tasks hold their activations
    assert get_active_mesh() is None
    with mesh.activate():
        with one.activate():
            assert torch.ones(1).mesh == get_active_mesh() == one
            with amonarch.no_mesh.activate():
                assert type(torch.ones(1)) is torch.Tensor and get_active_mesh() is None
        assert torch.ones(1).mesh == mesh
    assert type(torch.ones(1)) is torch.Tensor
    assert not torch.overrides._get_current_function_mode_stack()


async def test_interleaved_tasks_each_keep_their_own_mesh_and_stream(mesh):
    async def make(part, name):
        made = []
        with part.activate(), Stream(name).activate():
            for _ in range(3):
                await asyncio.sleep(0)
                made.append(await (torch.ones(2) + 1))
        return {(tensor.mesh, tensor.stream.name) for tensor in made}

    async def stay_local():
        await asyncio.sleep(0)
        return type(torch.ones(2))

    left, right = mesh.slice(dp=0), mesh.slice(dp=1)
    placed = await asyncio.gather(make(left, "a"), make(right, "b"), stay_local())
    assert placed == [{(left, "a")}, {(right, "b")}, torch.Tensor]


async def test_a_child_task_outlives_the_block_that_it_inherited(mesh):
    go = asyncio.Event()

    async def child():
        await go.wait()
        return torch.ones(1)

    with mesh.activate():
        task = asyncio.create_task(child())
        assert (await asyncio.to_thread(torch.ones, 1)).mesh == mesh
        assert (await anyio.to_thread.run_sync(torch.ones, 1)).mesh == mesh
    assert type(torch.ones(1)) is torch.Tensor
    go.set()
    assert (await task).mesh == mesh


def test_the_default_mesh_is_a_fallback(mesh, one):
    amonarch.set_default_mesh(mesh)
    try:
        assert torch.ones(1).mesh == mesh
        with one.activate():
            assert torch.ones(1).mesh == one
        with amonarch.no_mesh.activate():
            assert type(torch.ones(1)) is torch.Tensor
    finally:
        amonarch.set_default_mesh(None)
    assert type(torch.ones(1)) is torch.Tensor


async def test_status_answers_while_a_stream_is_busy(pair, tmp_path):
    before = await pair.status()
    x = amonarch.distribute(torch.arange(1000.0), pair)
    with Gate(tmp_path) as gate:
        held = gate.hold(x)
        busy = eventually(lambda: (s := pair.status().result())[1].running and s)
    assert [(rank.rank, rank.coords) for rank in busy] == [(0, {"dp": 0}), (2, {"dp": 1})]
    assert busy[1].running == {"main": "_after"} and busy[1].pid != os.getpid()
    await held
    after = await pair.status()
    assert not after[0].running and after[0]["tensors"] == before[0].tensors + 2
    assert after[0].tensor_bytes == before[0].tensor_bytes + 8000
    assert after[1].first_uncompleted_ident["main"] > busy[1].first_uncompleted_ident["main"]


def test_workers_get_their_environment(mesh):
    def look():
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
        return [os.environ[name] for name in names], os.getcwd(), torch.get_num_threads(), sys.path

    with mesh.activate():
        names, directory, threads, path = (
            amonarch.remote(look).call_on_shard_and_fetch(shard={"dp": 1}).result()
        )
    assert (names, directory) == (["2", "2", "4"], os.getcwd())
    assert threads == max(1, len(os.sched_getaffinity(0)) // 4)
    assert os.path.dirname(__file__) in path
