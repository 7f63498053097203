"""Ray is told that it has two GPUs. It numbers them for its tasks without looking for them."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest
import ray
from supervisors import assert_works, family
from support import call_on_all, eventually, is_gone, pids_of, run_script, start_script
from training import losses_on

from amonarch import WorkerLost, ray_mesh, ready

STORE_BYTES = 100 << 20


@pytest.fixture(scope="module")
def cluster():
    resources = {"num_cpus": 3, "num_gpus": 2, "resources": {"licence": 2}}
    context = ray.init(**resources, include_dashboard=False, object_store_memory=STORE_BYTES)
    yield context.address_info["address"]
    ray.shutdown()


@pytest.fixture(autouse=True)
def all_is_given_back(cluster):
    yield
    eventually(lambda: not groups())
    eventually(lambda: ray.available_resources().get("CPU") == 3)


def groups():
    return [g for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]


def command_lines():
    return [process.info for process in psutil.process_iter(["cmdline"])]


def visible_gpus(mesh):
    return call_on_all(mesh, lambda: os.environ["CUDA_VISIBLE_DEVICES"])


async def test_it_trains_in_a_placement_group_with_the_gpus_that_ray_assigns(local_losses):
    async with ray_mesh(dp=2, resources={"licence": 1}) as mesh:
        assert await losses_on(mesh) == local_losses
        (group,) = groups()
        assert list(group["bundles"].values()) == [{"CPU": 1, "GPU": 1, "licence": 1}] * 2
        assert sorted(visible_gpus(mesh)) == ["0", "1"] and str(mesh.device) == "cpu"
        assert "GPU" not in ray.available_resources()
        pids = pids_of(mesh)
        assert len({psutil.Process(pid).ppid() for pid in pids}) == 1
    eventually(lambda: all(map(is_gone, pids)))


def test_restart_replaces_a_worker_a_supervisor_or_rays_own_process():
    with ray_mesh(n=2, device="cpu") as mesh:
        assert visible_gpus(mesh) == ["", ""]
        for generations in range(3):
            first, last = pids_of(mesh)
            worker = psutil.Process(last)
            [worker, *worker.parents()][generations].kill()
            eventually(lambda last=last: is_gone(last))
            with pytest.raises(WorkerLost):
                ready(mesh.rank("n").reduce("n")).result()
            mesh.restart().result()
            assert_works(mesh)
            assert (pids_of(mesh)[0] == first) == (generations == 0)  # they share a supervisor


def test_the_key_is_in_no_command_line_or_log_of_rays():
    with (opening := ray_mesh(n=1)):
        commands = str(command_lines())
    files = Path(os.environ["TMPDIR"]).glob("ray/session_2*/logs/**/*")
    logs = str([path.read_bytes() for path in files if path.is_file()])
    assert f"--connect={opening.address}" in commands and "amonarch rank 0" in logs
    assert opening._launcher._key not in commands + logs


def test_a_cluster_that_is_too_small_is_named(caplog):
    with pytest.raises(WorkerLost, match="Missing ranks: 0, 1, 2, 3") as lost:
        ray_mesh(n=4, start_timeout=4).__enter__()
    for told in (str(lost.value), caplog.text):
        assert "Waiting for Ray to place 4 workers" in told and "{'CPU': 3.0} in all" in told


def test_a_worker_that_cannot_start_shows_why():
    with pytest.raises(WorkerLost, match="has no interface 'nothing0'"):
        ray_mesh(n=1, interface="nothing0").__enter__()


def test_a_killed_controller_gives_its_group_back(cluster, tmp_path):
    source = """
        import amonarch, time
        with amonarch.ray_mesh(n=1) as mesh:
            print(mesh.status().result()[0].pid)
            time.sleep(100)
    """
    with start_script(tmp_path, source, env={"RAY_ADDRESS": cluster}) as controller:
        try:
            pids = family(psutil.Process(int(controller.stdout.readline())).ppid())
            assert len(groups()) == 1
        finally:
            controller.send_signal(signal.SIGKILL)
    eventually(lambda: all(map(is_gone, pids)))


def test_a_script_starts_a_ray_if_there_is_none_and_finishes_its_work_at_exit(tmp_path):
    source = """
        import amonarch, time
        mesh = amonarch.ray_mesh(n=1).__enter__()
        with mesh.activate():
            amonarch.remote(lambda: time.sleep(1) or print("finished"), propagate="inspect")()
    """
    env = {"RAY_ADDRESS": "local", "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(STORE_BYTES)}
    result = run_script(tmp_path, source, env=env)
    assert result.returncode == 0 and "finished" in result.stdout, result.stderr


def test_a_ray_that_is_started_for_the_mesh_fits_it_and_keeps_to_this_machine(tmp_path):
    source = """
        import json, os
        del os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # which `isolated` sets
        import amonarch, psutil
        cores = len(os.sched_getaffinity(0))
        with amonarch.ray_mesh(n=1, cpus_per_worker=cores + 1, start_timeout=60) as mesh:
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            sockets = [each for process in family for each in process.net_connections()]
            addresses = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
            print(json.dumps([addresses, [" ".join(process.cmdline()) for process in family]]))
    """
    env = {"RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(STORE_BYTES)}
    result = run_script(tmp_path, source, env=env)
    assert result.returncode == 0, result.stderr
    addresses, commands = json.loads(result.stdout.splitlines()[-1])
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    assert any("gcs_server" in command for command in commands)
    # The process that asks for clouds' metadata, which this module's own Ray does have.
    assert "UsageStatsHead" in str(command_lines()) and "UsageStatsHead" not in str(commands)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "TIGHT"},
        {"resources": {"GPU": 1}},
        {"cpus_per_worker": 0},
        {"device": "cuda", "gpus_per_worker": 0},
    ],
)
def test_bad_options_are_refused_at_the_call(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        ray_mesh(n=2, **options)
