"""`amonarch worker`: serves one rank of a `listen_mesh`."""

from __future__ import annotations

import argparse
import ctypes
import os
import sys

from amonarch.host.joining import NotServing, serve
from amonarch.transport.access import KEY_VARIABLE, parse_address

# Innermost first: torchrun or mpirun may run inside a Slurm job, whose variables it then inherits.
_RANK_VARIABLES = (
    ("RANK", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "MPI_LOCALRANKID"),
    ("PMIX_RANK", ""),  # PMIx tells the local rank only through its library
    ("SLURM_PROCID", "SLURM_LOCALID"),
)


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "serve one rank of a listen_mesh"
    parser = commands.add_parser(
        "worker", help=summary, description=f"Serve one rank. The key is read from {KEY_VARIABLE}."
    )
    parser.add_argument("--connect", required=True, metavar="ADDRESS", help="as HOST:PORT")
    parser.add_argument("--rank", type=int, help="default: from torchrun, mpirun or srun")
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
        rank, local_rank = _ranks() if options.rank is None else (options.rank, None)
        if not options.timeout >= 0:
            raise ValueError(f"--timeout is a number of seconds, not {options.timeout}")
        if not (key := _take_key()):
            raise ValueError(f"set {KEY_VARIABLE} to the `key` that listen_mesh() was given")
    except ValueError as error:
        print(f"amonarch worker: {error}", file=sys.stderr)
        return 2
    try:
        serve(controller, key, rank, local_rank, options.interface, min(options.timeout, 1e8))
    except NotServing as error:
        print(f"amonarch worker: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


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
