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
    monkeypatch.setattr(worker, "serve", lambda _, __, *rest: served.append(rest[:2]))
    assert cli.main(["worker", "--connect", "127.0.0.1:1"]) == 0
    assert served == [ranks]
