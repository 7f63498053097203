"""The node has four CPUs, and two device files that Slurm hands out as GPUs."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
from supervisors import assert_works
from support import call_on_all, eventually, is_gone, pids_of, start_script
from training import losses_on

from amonarch import WorkerLost, ready, slurm_mesh


def ask(*command):
    plain = {name: os.environ[name] for name in ("PATH", "SLURM_CONF")}
    return subprocess.run(command, env=plain, capture_output=True, text=True, check=True).stdout


def jobs(states="PENDING,RUNNING"):
    return ask("squeue", "--noheader", f"--states={states}", "--format=%i").split()


@pytest.fixture(autouse=True)
def nothing_is_left(slurm, tmp_path, monkeypatch):
    (directory := tmp_path / "working directory").mkdir()
    monkeypatch.chdir(directory)
    yield
    eventually(lambda: not jobs("PENDING,RUNNING,COMPLETING") and not any(directory.iterdir()))


async def until(condition):
    return await asyncio.to_thread(eventually, condition)


async def test_it_queues_trains_and_cancels_its_job(local_losses, caplog, tmp_path):
    rival = ask("sbatch", "--parsable", "--exclusive", "--output=/dev/null", "--wrap=sleep 100")
    options = {"time": 5, "partition": "main", "gpus_per_worker": 1, "threads": 1}
    text = "it's $(touch here) `or here`"
    logs = tmp_path / "the logs"
    opening = slurm_mesh(
        dp=2, **options, sbatch={"comment": text}, setup=["export SET_UP=yes"], folder=logs
    )
    starting = asyncio.ensure_future(opening.__aenter__())
    (job,) = await until(lambda: "is queueing (Resources)" in caplog.text and jobs("PENDING"))
    assert f"Slurm job {job} is queueing" in caplog.text and not starting.done()
    ask("scancel", rival.strip())
    async with await starting as mesh:
        assert await losses_on(mesh) == local_losses
        names = ["SLURM_JOB_ID", "SLURM_PROCID", "SET_UP", "CUDA_VISIBLE_DEVICES"]
        seen = call_on_all(mesh, lambda: [os.environ.get(name) for name in names])
        assert seen == [[job, rank, "yes", "0,1"] for rank in "01"]
        described = ask("scontrol", "show", "job", job)
        assert "TimeLimit=00:05:00" in described and f"Comment={text}" in described
        shown = [described, ask("scontrol", "write", "batch_script", job, "-"), caplog.text]
        shown += [process.info for process in psutil.process_iter(["cmdline"])]
        pids = pids_of(mesh)
    assert job not in jobs()
    eventually(lambda: all(map(is_gone, pids)))
    shown += [path.read_bytes() for path in logs.rglob("*") if path.is_file()]
    assert "has joined" in str(shown) and opening._launcher._key not in str(shown)


async def test_time_in_the_queue_does_not_count_and_giving_up_cancels(caplog):
    opening = slurm_mesh(n=1, sbatch={"hold": True}, start_timeout=2)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(opening.__aenter__(), 5)
    assert "is queueing (JobHeld" in caplog.text and not jobs()


def test_restart_keeps_the_job_for_a_worker_and_submits_another_for_a_supervisor():
    with slurm_mesh(n=2, workers_per_node=2, cpus_per_worker=1) as mesh:
        for generations in range(2):
            (first, last), job = pids_of(mesh), jobs()
            assert psutil.Process(first).ppid() == psutil.Process(last).ppid()
            worker = psutil.Process(last)
            [worker, *worker.parents()][generations].kill()
            eventually(lambda last=last: is_gone(last))
            with pytest.raises(WorkerLost):
                ready(mesh.rank("n").reduce("n")).result()
            mesh.restart().result()
            assert_works(mesh)
            assert (pids_of(mesh)[0] == first) == (jobs() == job) == (generations == 0)
    assert not jobs()


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"partition": "nowhere"}, "invalid partition"),
        ({"setup": ["echo no such module; exit 3"]}, r"(?s)ended \(FAILED\).*no such module"),
        ({"interface": "nothing0"}, "(?s)exited with code 1.*no interface 'nothing0'"),
    ],
)
def test_a_job_that_cannot_start_shows_why(options, told):
    with pytest.raises(WorkerLost, match=told):
        slurm_mesh(n=1, **options).__enter__()


def test_variables_give_defaults_and_override_nothing(monkeypatch):
    hostile = {
        **{"SBATCH_PARTITION": "nowhere", "SBATCH_TIMELIMIT": "1", "SBATCH_EXCLUSIVE": "exclusive"},
        **{"SBATCH_GPUS": "7", "SBATCH_GRES": "gpu:7", "SBATCH_CPUS_PER_GPU": "9"},
        **{"SBATCH_EXPORT": "NONE", "SLURM_EXPORT_ENV": "NONE", "SRUN_EXPORT_ENV": "NONE"},
        **{"SBATCH_ARRAY_INX": "0-3", "SBATCH_WAIT": "1", "SBATCH_REQUEUE": "1"},
        **{"SBATCH_OUTPUT": "stray", "SBATCH_ERROR": "stray", "SBATCH_GET_USER_ENV": "1"},
        **{"SLURM_JOB_ID": "999", "SLURM_NTASKS": "5", "SLURM_MEM_PER_CPU": "99999"},
        **{"SQUEUE_USERS": "nobody", "SCANCEL_NAME": "other", "AMONARCH_KEY": "another mesh's"},
    }
    for name, value in (hostile | {"SBATCH_JOB_NAME": "default"}).items():
        monkeypatch.setenv(name, value)
    options = {"partition": "main", "time": 5, "cpus_per_worker": 1, "gpus_per_worker": 1}
    with slurm_mesh(n=1, **options, sbatch={"exclusive": False}, start_timeout=100) as mesh:
        assert_works(mesh)
        (job,) = jobs()
        expected = {"TimeLimit=00:05:00", "NumCPUs=1", "NumTasks=1", "Requeue=0", "JobName=default"}
        assert expected <= set(ask("scontrol", "show", "job", job).split())
    assert not jobs()


# Clusters need an accounting database, so these stand between amonarch and the one that is here.
OTHER_CLUSTER = """#!/bin/bash
cluster=$SLURM_CLUSTERS; unset SLURM_CLUSTERS
for word; do
    case $word in --clusters=*) cluster=${word#*=} ;; *) rest+=("$word") ;; esac
done
case ${0##*/}:$cluster in
    sbatch:*far) sed -i /--clusters/d "${rest[-1]}"; echo "$(REAL "${rest[@]}") on cluster far" ;;
    squeue:far) echo CLUSTER: far; REAL "${rest[@]}" ;;
    scancel:far) REAL "${rest[@]}" ;;
    *) echo "Invalid job id specified" >&2; exit 1 ;;
esac
"""


@pytest.fixture
def on_another_cluster(tmp_path):
    """A `PATH` on which jobs are found only under `--clusters=far`."""
    (folder := tmp_path / "bin").mkdir()
    for name in ("sbatch", "squeue", "scancel"):
        (folder / name).write_text(OTHER_CLUSTER.replace("REAL", shutil.which(name)))
        (folder / name).chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


@pytest.mark.parametrize(("asked", "default"), [("near,far", "near"), (None, "near,far")])
async def test_a_job_is_watched_and_cancelled_on_its_own_cluster(
    on_another_cluster, caplog, asked, default
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", on_another_cluster)
        patch.setenv("SLURM_CLUSTERS", default)
        opening = slurm_mesh(n=1, sbatch={"hold": True, "clusters": asked})
        starting = asyncio.ensure_future(opening.__aenter__())
        await until(lambda: "is queueing (JobHeld" in caplog.text or starting.done())
        starting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await starting
    assert not jobs()


def test_a_killed_controllers_job_leaves_the_queue(tmp_path, on_another_cluster):
    source = f"""
        import amonarch, os
        os.environ.update(PATH={on_another_cluster!r}, SCANCEL_NAME="other")
        amonarch.slurm_mesh(n=1, sbatch=dict(hold=True, clusters="far")).__enter__()
    """
    with start_script(tmp_path, source) as controller:
        try:
            assert "is queueing" in controller.stderr.readline()
            assert jobs() and any(Path.cwd().iterdir())
        finally:
            controller.kill()
    eventually(lambda: not jobs())


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"sbatch": {"ntasks": 3}}, "decides sbatch's --ntasks"),
        ({"sbatch": {"comment": "two\nlines"}}, "on one line"),
        ({"setup": "module load cuda"}, "list of shell lines"),
        ({"folder": "100%"}, "another `folder`"),
    ],
)
def test_bad_options_are_refused_at_the_call(options, told):
    with pytest.raises((TypeError, ValueError), match=told):
        slurm_mesh(n=1, **options)
