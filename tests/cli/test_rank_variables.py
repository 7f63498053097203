"""`amonarch worker` takes its rank from the innermost launcher."""

import os

import pytest

from amonarch import cli
from amonarch.cli import worker

SRUN = {"SLURM_PROCID": "7", "SLURM_LOCALID": "3"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_LOCAL_RANK": "1", "PMIX_RANK": "5"}


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        (SRUN, (7, 3)),
        ({"PMIX_RANK": "2"}, (2, None)),
        (SRUN | {"PMIX_RANK": "2"}, (2, None)),
        (SRUN | {"PMIX_RANK": "7", "PMI_RANK": "4", "MPI_LOCALRANKID": "0"}, (4, 0)),
        (SRUN | MPIRUN, (5, 1)),
        (MPIRUN | {"RANK": "9", "LOCAL_RANK": "2"}, (9, 2)),
    ],
)
def test_the_rank_and_the_local_rank_come_from_one_launcher(monkeypatch, variables, ranks):
    served = []
    monkeypatch.setattr(os, "environ", variables | {"AMONARCH_KEY": "key"})
    monkeypatch.setattr(worker, "serve", lambda _, __, seats, *rest: served.append(seats[0][:2]))
    assert cli.main(["worker", "--connect", "127.0.0.1:1"]) == 0
    assert served == [ranks]


@pytest.mark.parametrize(
    ("variables", "options", "seats"),
    [
        ({}, "--workers=2", [(0, None, {}), (1, None, {})]),
        (SRUN, "--workers=2 --rank=4", [(4, None, {}), (5, None, {})]),
        (SRUN, "--workers=2", [(14, 6, {}), (15, 7, {})]),
        (
            {},
            "--rank=5,1 --env=1:A=b=c --env=1:B=",
            [(5, None, {}), (1, None, {"A": "b=c", "B": ""})],
        ),
    ],
)
def test_the_ranks_of_a_supervisor_with_several_workers(monkeypatch, variables, options, seats):
    served = []
    monkeypatch.setattr(os, "environ", variables | {"AMONARCH_KEY": "key"})
    monkeypatch.setattr(worker, "serve", lambda _, __, seats, *rest: served.extend(seats))
    assert cli.main(["worker", "--connect", "127.0.0.1:1", *options.split()]) == 0
    assert served == seats


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ("--workers=0", "from 1 to"),
        ("--workers=1000000000", "from 1 to"),
        ("--rank=1,1", "2 different ones"),
        ("--rank=1,2 --workers=3", "3 different ones"),
        ("--rank=1 --env=2:A=b", "a rank served here"),
        ("--rank=1 --env=A=b", "RANK:NAME=VALUE"),
    ],
)
def test_ranks_that_do_not_add_up_are_refused(capsys, options, told):
    assert cli.main(["worker", "--connect", "127.0.0.1:1", *options.split()]) == 2
    assert told in capsys.readouterr().err
