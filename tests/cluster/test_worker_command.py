"""`listen_mesh`, with workers that other programs start."""

import contextlib
import os
import signal
import sys
import sysconfig

import psutil
import pytest
from hosts import HERE
from supervisors import KEY, assert_works, sockets
from support import call_on_all, eventually, is_gone, pids_of
from training import losses_on

from amonarch import WorkerLost, fetch_all, listen_mesh

AMONARCH = f"{sysconfig.get_path('scripts')}/amonarch"


def listening(address, **options):
    return listen_mesh(address, key=KEY, device="cpu", threads=1, start_timeout=90, **options)


def variable(mesh, name):
    return call_on_all(mesh, lambda: os.environ.get(name))


async def test_torchrun_on_two_hosts_with_a_chosen_interface_and_ports(
    new_host, start, local_losses
):
    hosts, ports = [new_host(), new_host()], range(29601, 29604)
    opening = listening(f"{HERE}:29600", dp=2, interface="eth1", ports=ports)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun += [f"--master-addr={hosts[0].addresses[0]}", "--master-port=29500"]
    worker = ["-m", "amonarch", "worker", "--connect", opening.address]
    agents = [
        start(host.command(*torchrun, f"--node-rank={node}", *worker))
        for node, host in enumerate(hosts)
    ]
    async with opening as mesh:
        assert await losses_on(mesh) == local_losses
        assert [rank.host for rank in await mesh.status()] == [host.name for host in hosts]
        assert variable(mesh, "GROUP_RANK") == ["0", "1"]
        ours = {each.laddr.port for each in sockets([os.getpid()], psutil.CONN_LISTEN)}
        assert len(ours) == 3 and ours <= {29600, *ports}
        theirs = call_on_all(mesh, lambda: sockets([os.getpid()], psutil.CONN_ESTABLISHED))
        for connections, other in zip(theirs, hosts[::-1], strict=True):
            assert {each.raddr.ip for each in connections} == {HERE, other.addresses[1]}
    assert [agent.wait(60) for agent in agents] == [0, 0]


@pytest.mark.parametrize(
    ("launcher", "rank_variable"),
    [
        ("srun --ntasks=2", "SLURM_PROCID"),
        ("mpirun --allow-run-as-root --oversubscribe -n 2", "OMPI_COMM_WORLD_RANK"),
    ],
)
async def test_the_rank_comes_from_the_launcher(
    slurm, start, local_losses, launcher, rank_variable
):
    opening = listening("127.0.0.1:0", dp=2)
    job = start([*launcher.split(), AMONARCH, "worker", "--connect", opening.address])
    async with opening as mesh:
        assert await losses_on(mesh) == local_losses
        assert variable(mesh, rank_variable) == variable(mesh, "LOCAL_RANK") == ["0", "1"]
    assert job.wait(60) == 0


async def test_workers_started_by_hand_before_the_controller(start, local_losses):
    command = [sys.executable, "-m", "amonarch", "worker", "--connect", "localhost:29610"]
    workers = [start([*command, "--rank", rank]) for rank in "10"]
    async with listening("localhost:29610", dp=2) as mesh:
        assert await losses_on(mesh) == local_losses
        parents = [psutil.Process(pid).ppid() for pid in pids_of(mesh)]
        assert parents == [worker.pid for worker in workers[::-1]]
    assert [worker.wait(60) for worker in workers] == [0, 0]


def test_a_worker_on_loopback_is_refused_beside_one_on_another_host(new_host, processes):
    opening = listening("0.0.0.0:29611", n=2)
    opening._shell.start()
    far = processes.worker(f"{HERE}:29611", 0, first=new_host().enter)
    eventually(lambda: "has joined" in far.output)
    near = processes.worker("127.0.0.1:29611", 1)
    assert near.wait() == 1 and "one cannot reach the other" in near.output
    processes.worker("127.0.0.1:29611", 1, "--interface=eth0")
    with opening as mesh:
        assert_works(mesh)


def test_nothing_from_an_old_mesh_enters_a_new_one_on_the_same_address(processes):
    secrets = set()
    for attempt in range(20):
        opening = listening("127.0.0.1:29620", n=1, ports=[29621])
        supervisor = processes.worker(opening.address, 0)
        with opening as mesh:
            secrets.add(opening._launcher.posts[0].secret)
            value = mesh.rank("n") + 100 * attempt
            assert value.item() == 100 * attempt
            (pid,) = pids_of(mesh)
            under_way = [fetch_all(value + step) for step in range(50)]
            os.kill(pid, signal.SIGKILL)
            eventually(lambda pid=pid: is_gone(pid))
            with pytest.raises(WorkerLost):
                value.item()
            for step, future in enumerate(under_way):
                with contextlib.suppress(WorkerLost):
                    assert future.result() == [100 * attempt + step]
        assert supervisor.wait() == 0, supervisor.output
    assert len(secrets) == 20
