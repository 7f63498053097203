"""Workers in a Slurm job, which submitit submits."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from amonarch.launch.extras import IMPORTED_FROM, require
from amonarch.launch.listening import layout_for
from amonarch.launch.opening import Opening
from amonarch.launch.options import Options
from amonarch.launch.scheduled import FailedStart, Scheduled, Standing, check_count
from amonarch.launch.supervision import keep_from_forks
from amonarch.transport.access import KEY_VARIABLE
from amonarch.transport.memory_files import memory_file

_RESERVED = {
    *("array", "error", "export", "export-file", "nodes", "ntasks", "output", "parsable"),
    *("quiet", "wait", "wrap"),
}
# Defaults in the environment that an option does not override, but adds to or conflicts with.
_RIVALS = {
    r"gpus|gres=.*gpu": r"SBATCH_(GPUS.*|GRES=.*gpu.*|TRES_PER_TASK=.*gpu.*)",
    r"cpus-per-task=": r"SBATCH_CPUS_PER_GPU=.*",
    r"oversubscribe=True": r"SBATCH_EXCLUSIVE=.*",
}
_QUEUED = {"PENDING", "CONFIGURING", "SUSPENDED", "REQUEUED", "REQUEUE_HOLD", "RESV_DEL_HOLD"}
_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "FORGOTTEN", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}
# A node's first task serves the ranks of all its tasks, and the others end at once. It notes its
# exit for each, since Slurm tells nothing of one task's end while the job's others go on.
_ONE_FOR_ALL = (
    '[ "$SLURM_LOCALID" = 0 ] || exit 0; "$@"; code=$?; IFS=,; for task in $SLURM_GTIDS; do '
    'echo $code $SLURM_PROCID > "$0/${SLURM_JOB_ID}_$task.exit"; done; exit $code'
)
# Its input ends when this process does, however that happens.
_CANCEL_AT_END = 'jobs=$(cat); [ -z "$jobs" ] || scancel --quiet $jobs; [ -z "$1" ] || rm -rf "$1"'


def slurm_mesh(
    sizes: Mapping[str, int] | None = None,
    /,
    *,
    partition: str | None = None,
    time: int | str | None = None,
    workers_per_node: int | None = None,
    cpus_per_worker: int | None = None,
    gpus_per_worker: int | None = None,
    sbatch: Mapping[str, object] | None = None,
    setup: Sequence[str] = (),
    folder: str | os.PathLike[str] | None = None,
    address: str | None = None,
    interface: str | None = None,
    ports: Iterable[int] | None = None,
    device: str | torch.device | None = None,
    threads: int | None = None,
    stall_after: float = 60.0,
    lost_after: float = 30.0,
    start_timeout: float = 600.0,
    **dims: int,
) -> Opening:
    """A mesh in a Slurm job, which it submits.

    Slurm's variables, such as `SBATCH_ACCOUNT`, give defaults for what the call leaves open, except
    those for output, arrays, waiting and the environment. The other options are those of
    `listen_mesh` and `local_mesh`.

    Args:
        partition: By default, Slurm's.
        time: The job's limit in minutes, or as `sbatch` takes it.
        workers_per_node: By default, the job takes as few nodes as fit.
        cpus_per_worker: It is also the default for `threads`. A node's workers share their cores.
        gpus_per_worker: By default 1 if `device` is "cuda", and else 0.
        sbatch: More long options, such as `{"account": "lab", "exclusive": True}`. `False` turns
            off a default of that name.
        setup: Shell lines that run first, such as `["module load cuda"]`.
        folder: Where the logs are kept. The nodes must see it, and this process's Python. By
            default it is a temporary folder in the working directory.
        address: Where this process listens. By default, under its host's name and on any port.
    """
    check_count("workers_per_node", workers_per_node, 1)
    check_count("cpus_per_worker", cpus_per_worker, 1)
    check_count("gpus_per_worker", gpus_per_worker, 0)
    threads = cpus_per_worker if threads is None else threads
    options = Options(device, threads, stall_after, lost_after, start_timeout)
    layout = layout_for(sizes, dims)
    if isinstance(setup, str) or not all(isinstance(line, str) for line in setup):
        raise TypeError(f"`setup` is a list of shell lines, not {setup!r}")
    flags = _checked_flags(sbatch, partition=partition, time=time, cpus_per_task=cpus_per_worker)
    if gpus_per_worker is None and not any(
        n.startswith(("gpus", "gres")) and flags[n] for n in flags
    ):
        gpus_per_worker = 1 if options.device == "cuda" else None
    if gpus_per_worker is not None:
        flags["gpus-per-task"] = gpus_per_worker or False
    parent = Path(folder or ".").expanduser().absolute()
    if re.search(r"[%\\\n]", str(parent)):
        raise ValueError(f"Slurm cannot write logs under {str(parent)!r}; pass another `folder`")
    submitit = require("submitit", "slurm")
    if shutil.which("sbatch") is None:
        raise FileNotFoundError("sbatch is not on PATH; run this on a host of a Slurm cluster")
    engine = _Slurm(submitit, flags, list(setup), workers_per_node, parent, folder is not None)
    address = _own_address() if address is None else address
    launcher = Scheduled(engine, len(layout.ranks), options, address, interface, ports)
    return Opening(layout, launcher, options, launcher.address)


def _checked_flags(sbatch: Mapping[str, object] | None, **named: object) -> dict[str, object]:
    """`False` is kept, since it turns off what the environment would turn on."""
    if not isinstance(sbatch, Mapping | None):
        raise TypeError(f"`sbatch` is a dict such as {{'account': 'lab'}}, not {sbatch!r}")
    flags = {}
    for given, value in [*(sbatch or {}).items(), *named.items()]:
        name = str(given).removeprefix("--").replace("_", "-")
        # A line break would end the script's comment, and what follows would run as a command.
        if not re.fullmatch(r"[a-z][a-z-]*", name) or re.search(r"[\r\n\0]", str(value)):
            raise ValueError(f"{given!r}: {value!r} is not one long option of sbatch, on one line")
        if name in _RESERVED:
            raise ValueError(
                f"slurm_mesh decides sbatch's --{name}; use the mesh's dimensions, "
                "`workers_per_node`, `folder` or `setup` instead"
            )
        if value is not None:
            flags[name] = value
    return flags


def _own_address() -> str:
    """Some hosts know their own name as loopback, while others know it better."""
    with contextlib.suppress(OSError):
        if not (host := socket.gethostbyname(socket.gethostname())).startswith("127."):
            return f"{host}:0"
    return "0.0.0.0:0"


class _Task(NamedTuple):
    job: str
    number: int


class _Slurm:
    """One job has all ranks. Those that lose their supervisors come back in another."""

    name = "Slurm"
    longest_pause = 10.0

    def __init__(
        self,
        submitit: ModuleType,
        flags: dict[str, object],
        setup: list[str],
        workers_per_node: int | None,
        parent: Path,
        keep_logs: bool,
    ) -> None:
        self._submitit = submitit
        self._flags = flags
        self._setup = setup
        self._workers_per_node = workers_per_node
        self._parent = parent
        self._keep_logs = keep_logs
        self._folder = Path()
        self._canceller: _Canceller | None = None
        self._tasks: dict[int, _Task] = {}
        #: The option that names the first job's cluster, if Slurm chose one. Later jobs join it.
        self._where: list[str] = []

    def place(self, ranks: Sequence[int], command: list[str], key: str) -> None:
        if self._canceller is None:
            self._parent.mkdir(parents=True, exist_ok=True)
            # For this user alone, since the job runs what it finds there.
            self._folder = Path(tempfile.mkdtemp(prefix="amonarch-slurm-", dir=self._parent))
            self._canceller = _Canceller(None if self._keep_logs else self._folder)
        before = self._jobs()
        self._tasks = {rank: task for rank, task in self._tasks.items() if rank not in ranks}
        self._cancel(before - self._jobs())
        with _exported(key) as exported:
            job = self._submit(list(ranks), command, exported)
        self._tasks |= {rank: _Task(job, number) for number, rank in enumerate(ranks)}
        self._canceller.add(*self._where, job)

    def look(self, ranks: Sequence[int]) -> Standing:
        states = {
            job: self._state(job) for job in sorted({self._tasks[rank].job for rank in ranks})
        }
        failures = {}
        for rank in ranks:
            job, number = self._tasks[rank]
            if noted := self._read(f"{job}_{number}.exit").split():
                code, first = noted
                how = f"exited with code {code} in Slurm job {job} before it joined."
                failures[rank] = FailedStart(how, self._read(f"{job}_{first}_log.out"))
            elif (state := states[job][0]) in _ENDED:
                # The script's own output goes with the first task's.
                output = self._read(f"{job}_{number}_log.out") or self._read(f"{job}_0_log.out")
                unseen = f"There is no log. Can the nodes write to {self._folder}? Pass `folder`."
                logged = (self._folder / f"{job}_0_log.out").exists() or state == "CANCELLED"
                how = f"had not joined when Slurm job {job} ended ({state})."
                failures[rank] = FailedStart(how, output if logged else unseen)
        waiting = " ".join(
            f"Slurm job {job} is queueing ({state if reason == 'None' else reason})."
            for job, (state, reason) in states.items()
            if state in _QUEUED
        )
        return Standing(failures, waiting, queued=bool(waiting))

    def release(self) -> None:
        if self._canceller is not None:
            self._cancel(self._jobs())  # if this fails, the canceller tries again at exit
            self._canceller.dismiss()
            if not self._keep_logs:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _jobs(self) -> set[str]:
        return {task.job for task in self._tasks.values()}

    def _read(self, name: str) -> str:
        try:
            return (self._folder / name).read_text(errors="replace")
        except FileNotFoundError:
            return ""

    def _state(self, job: str) -> tuple[str, str]:
        """And the reason for it. Submitit would ask sacct, which needs a database and lags."""
        asked = ["--noheader", "--states=all", f"--jobs={job}", "--format=%T %r"]
        answer = _run("squeue", *self._where, *asked)
        if "Invalid job id" in answer.stderr:
            return "FORGOTTEN", ""
        if answer.returncode:  # Slurm is busy or restarting, and the job may be well
            return "PENDING", answer.stderr.strip()
        state, _, reason = re.sub(r"CLUSTER: .*", "", answer.stdout).strip().partition(" ")
        return state, reason

    def _cancel(self, jobs: set[str]) -> None:
        if jobs:
            answer = _run("scancel", "--quiet", *self._where, *jobs)
            if answer.returncode and answer.stderr:
                raise RuntimeError(f"scancel {' '.join(jobs)}: {answer.stderr}")

    def _submit(self, ranks: list[int], command: list[str], exported: str) -> str:
        tasks = len(ranks)
        shape: dict[str, object] = {"nodes": f"1-{tasks}", "use-min-nodes": True}
        if most := self._workers_per_node:
            shape = {"nodes": math.ceil(tasks / most), "ntasks-per-node": min(most, tasks)}
        # The job outlives a task or a node. And submitit's signal to requeue would end the workers.
        lasting = {"no-kill": True, "no-requeue": True, "signal": "CONT@0", "open-mode": "append"}
        ours = {"ntasks": tasks, "export-file": exported}
        flags = lasting | shape | self._flags | ours
        step = ["--export=ALL", "--no-kill", "--kill-on-bad-exit=0", "--wait=0"]
        step.append("--cpu-bind=none")  # or a node's workers would share its first task's cores
        if cpus := flags.get("cpus-per-task"):  # which some releases' srun does not inherit
            step.append(f"--cpus-per-task={cpus}")
        # NCCL is faster between GPUs that see each other, so each task is shown all of the job's.
        # With --gpu-bind=none, some releases would show it other jobs' as well.
        unbind = "unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK"
        python = shlex.join(["sh", "-c", _ONE_FOR_ALL, str(self._folder), sys.executable])
        executor = self._submitit.SlurmExecutor(self._folder, python=python)
        executor.update_parameters(
            job_name="amonarch",
            time=None,  # submitit's is five minutes
            wckey=None,
            stderr_to_stdout=True,
            setup=[*self._setup, unbind],
            srun_args=step,
            additional_parameters={name: v for name, v in flags.items() if v is not False},
        )
        job_in = executor._get_job_id_from_submission_command

        def note_cluster(said: str) -> str:
            if chosen := re.search(r"job \d+ on cluster (\S+)", said):
                self._where = [f"--clusters={chosen[1]}"]
            return str(job_in(said))

        # These two are what submitit's plugins override. It has no option for either.
        executor._make_submission_command = lambda path: [*_sbatch(flags), *self._where, str(path)]
        executor._get_job_id_from_submission_command = note_cluster
        return str(executor.submit(_supervising_task(), ranks, command).job_id)


def _sbatch(flags: Mapping[str, object]) -> list[str]:
    """Variables override a script's #SBATCH lines, so the options go on the command line too.

    Variables still give the defaults that a site or a user has set for everything else.
    """
    same = "|".join(name.upper().replace("-", "_") for name in (*flags, *_RESERVED, "array-inx"))
    given = "\n".join(f"{name}={value}" for name, value in flags.items())
    rivals = [
        variable for option, variable in _RIVALS.items() if re.search(f"(?m)^({option})", given)
    ]
    overruled = "|".join([f"(SBATCH|SLURM)_({same})=", *rivals])
    unset = [n for n, v in os.environ.items() if re.match(overruled, f"{n}={v}")]
    options = [f"--{n}" if v is True else f"--{n}={v}" for n, v in flags.items() if v is not False]
    return ["env", *(f"-u{name}" for name in unset), "sbatch", *options]


class _Canceller:
    """A process that cancels the jobs if this one is killed, even those that are still queueing."""

    def __init__(self, folder: Path | None) -> None:
        ours, theirs = socket.socketpair()
        self._jobs = keep_from_forks(ours)
        with theirs:
            self._process = subprocess.Popen(
                ["sh", "-c", _CANCEL_AT_END, "amonarch-canceller", folder or ""],
                env=_without_filters(),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def add(self, *arguments: str) -> None:
        with contextlib.suppress(ConnectionError):  # somebody has killed it
            self._jobs.sendall(" ".join([*arguments, ""]).encode())

    def dismiss(self) -> None:
        self._process.kill()
        self._process.wait()
        self._jobs.close()


@contextlib.contextmanager
def _exported(key: str) -> Iterator[str]:
    """A path for sbatch's --export-file. In memory, so that no file or other child has the key."""
    fallback = "" if IMPORTED_FROM.name.endswith("-packages") else str(IMPORTED_FROM)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), fallback]))
    # Those of a job that this process is in would describe the new one wrongly.
    own = re.compile(r"SLURM_(?!CONF$|CONF_SERVER$)|SRUN_|SUBMITIT_")
    variables = {name: value for name, value in os.environ.items() if not own.match(name)}
    variables |= {KEY_VARIABLE: key, "PYTHONPATH": path}
    with open(memory_file(), "wb") as file:
        file.writelines(os.fsencode(f"{name}={value}\0") for name, value in variables.items())
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"


def _supervising_task() -> Callable[[list[int], list[str]], None]:
    """Nested, so that it travels by value and submitit's process need not import torch too."""

    def supervise(ranks: list[int], command: list[str]) -> None:
        tasks = [int(task) for task in os.environ["SLURM_GTIDS"].split(",")]
        options = ["--rank=" + ",".join(str(ranks[task]) for task in tasks)]
        for local, task in enumerate(tasks):
            options.append(f"--env={ranks[task]}:SLURM_PROCID={task}")
            options.append(f"--env={ranks[task]}:SLURM_LOCALID={local}")
        os.execv(sys.executable, [sys.executable, *command, *options])

    return supervise


def _without_filters() -> dict[str, str]:
    """The user's defaults would have squeue and scancel pass over the job, or ask elsewhere."""
    filters = ("SQUEUE_", "SCANCEL_", "SLURM_CLUSTERS")
    return {name: value for name, value in os.environ.items() if not name.startswith(filters)}


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=_without_filters(),
        start_new_session=True,  # out of the reach of Ctrl-C
    )
