"""The code in docs/clusters.md, with its meshes cut down to the two CPU ranks that fit here."""

import os
import sys
from types import SimpleNamespace

import manual
import ray
from supervisors import KEY

import amonarch

LISTENING, ON_RAY, ON_SLURM = manual.snippets("clusters")


async def run(source, **given):
    def smaller(launcher, **changes):
        def open_mesh(*args, **options):
            assert changes.keys() <= options.keys()
            return launcher(*args, **options | changes)

        return open_mesh

    launchers = SimpleNamespace(
        listen_mesh=smaller(amonarch.listen_mesh, tp=1),
        ray_mesh=smaller(amonarch.ray_mesh, dp=2, cpus_per_worker=1),
        slurm_mesh=smaller(
            amonarch.slurm_mesh, dp=2, workers_per_node=2, device="cpu", partition="main"
        ),
    )
    body = 'sums = await fetch_all((mesh.rank("dp") + 1).reduce("dp"))'
    given |= {"amonarch": launchers, "fetch_all": amonarch.fetch_all}
    assert (await manual.run(source.replace("...", body), **given))["sums"] == [3, 3]


async def test_listen_mesh(start, monkeypatch):
    monkeypatch.setenv("AMONARCH_KEY", KEY)
    command = [sys.executable, "-m", "amonarch", "worker", "--connect", "127.0.0.1:29600"]
    workers = [start([*command, "--rank", rank]) for rank in "01"]
    await run(LISTENING.replace("10.0.0.1", "127.0.0.1"), os=os)
    assert [worker.wait(60) for worker in workers] == [0, 0]


async def test_ray_mesh():
    def init(address):
        ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)

    try:
        await run(ON_RAY, ray=SimpleNamespace(init=init))
    finally:
        ray.shutdown()


async def test_slurm_mesh(slurm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    await run(ON_SLURM)
