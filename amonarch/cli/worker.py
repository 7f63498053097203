"""`amonarch worker`: serves one or more ranks of a `listen_mesh`.

Without `--rank`, the first rank is `--workers` times the first of these variables that is set:
`RANK`, `OMPI_COMM_WORLD_RANK`, `PMI_RANK`, `PMIX_RANK` and `SLURM_PROCID`. `--env` takes effect
after torch was imported. The exit code is 0 when the mesh closes, 1 if the supervisor was refused
or lost its controller, and 2 for a bad option.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import re
import sys

from amonarch.host.joining import NotServing, ServedRank, serve
from amonarch.transport.access import KEY_VARIABLE, parse_address

# Innermost first: torchrun or mpirun may run inside a Slurm job, whose variables it then inherits.
_RANK_VARIABLES = (
    ("RANK", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "MPI_LOCALRANKID"),
    ("PMIX_RANK", ""),  # PMIx tells the local rank only through its library
    ("SLURM_PROCID", "SLURM_LOCALID"),
)
_MOST_WORKERS = 4096


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "serve ranks of a listen_mesh"
    parser = commands.add_parser(
        "worker", help=summary, description=f"Serve ranks. The key is read from {KEY_VARIABLE}."
    )
    parser.add_argument("--connect", required=True, metavar="ADDRESS", help="as HOST:PORT")
    parser.add_argument(
        "--rank",
        type=_rank_list,
        metavar="N[,N...]",
        help="the first rank, or all of them (default: from torchrun, mpirun or srun)",
    )
    parser.add_argument(
        "--workers", type=int, metavar="N", help="how many ranks to serve on this host (default: 1)"
    )
    parser.add_argument(
        "--env",
        action="append",
        default=[],
        metavar="RANK:NAME=VALUE",
        help="an environment variable for one rank; may be repeated",
    )
    parser.add_argument("--interface", metavar="NAME", help="the network that tensors cross")
    parser.add_argument(
        "--timeout",
        type=float,
        default=600.0,
        metavar="SECONDS",
        help="how long to wait for the controller (default: %(default)g)",
    )
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    try:
        controller = parse_address(options.connect)
        served = _served_ranks(options.rank, options.workers, options.env)
        if not options.timeout >= 0:
            raise ValueError(f"--timeout is a number of seconds, not {options.timeout}")
        if not (key := _take_key()):
            raise ValueError(f"set {KEY_VARIABLE} to the `key` that listen_mesh() was given")
    except ValueError as error:
        print(f"amonarch worker: {error}", file=sys.stderr)
        return 2
    try:
        serve(controller, key, served, options.interface, min(options.timeout, 1e8))
    except NotServing as error:
        print(f"amonarch worker: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _rank_list(text: str) -> list[int]:
    try:
        return [int(rank) for rank in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"give a rank such as 0, or 0,2,4, not {text!r}") from None


def _served_ranks(
    given: list[int] | None, workers: int | None, settings: list[str]
) -> list[ServedRank]:
    count = len(given or [0]) if workers is None else workers
    if not 1 <= count <= _MOST_WORKERS:
        raise ValueError(f"--workers is a number from 1 to {_MOST_WORKERS}, not {count}")
    local_first = None
    if given is None:
        alone = workers is not None and not any(name in os.environ for name, _ in _RANK_VARIABLES)
        process, local = (0, None) if alone else _ranks()
        given, local_first = [process * count], None if local is None else local * count
    ranks = given if len(given) > 1 else range(given[0], given[0] + count)
    if not len(set(ranks)) == len(ranks) == count:
        raise ValueError(f"--rank must give the first rank, or {count} different ones")
    variables: dict[int, dict[str, str]] = {rank: {} for rank in ranks}
    for setting in settings:
        parts = re.fullmatch(r"(\d+):([^=]+)=(.*)", setting, re.DOTALL)
        if parts is None or int(parts[1]) not in variables:
            raise ValueError(f"--env is RANK:NAME=VALUE for a rank served here, not {setting!r}")
        variables[int(parts[1])][parts[2]] = parts[3]
    return [
        ServedRank(rank, None if local_first is None else local_first + at, variables[rank])
        for at, rank in enumerate(ranks)
    ]


def _take_key() -> str:
    """Takes it out, so that users' code and its children cannot log it with the rest."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    if place := getenv(KEY_VARIABLE.encode()):  # `ps e` shows this memory, even once it is unset
        ctypes.memset(place, 0, len(ctypes.string_at(place)))
    return os.environ.pop(KEY_VARIABLE, "")


def _ranks() -> tuple[int, int | None]:
    for name, local_name in _RANK_VARIABLES:
        if name in os.environ:
            rank, local_rank = os.environ[name], os.environ.get(local_name, "")
            if not rank.isdecimal():
                raise ValueError(f"{name} is {rank!r}, which is no rank; correct it or pass --rank")
            return int(rank), int(local_rank) if local_rank.isdecimal() else None
    raise ValueError("pass --rank, or start this with torchrun, mpirun or srun")
