"""The a100 preset against published runs. Exits with 1 if a mean error is above its target.

The folder holds `all_reduce_{2,4,8}_gpus.csv`, `steps_one_node.csv` and `steps_many_nodes.csv`,
which the VIA Research Group at KAIST measured and published with vTrain
(github.com/VIA-Research/vTrain, MIT licence). docs/benchmarks.md has the results.

The files have 3,072, 720 and 55 rows of commit `f8dda847`, which are compared with
`examples/plan_gpt.py`. Every second row is fitted, or on one node every sixth, and there every
twelfth of the others is compared. That split was fixed before any fit, and the form of the model
was chosen on the fitted rows alone. Four of the constants lie at a bound that `fit_a100.py` sets,
so the data alone does not settle them.
"""

from __future__ import annotations

import argparse
import csv
import functools
import gc
import pickle
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import amonarch

sys.path.insert(0, str(Path(__file__).parents[3] / "examples"))

from plan_gpt import Job, Plan, Step, record_step
from sharded_gpt import Model


class AllReduce(NamedTuple):
    gpus: int
    nbytes: int
    seconds: float

    def record(self) -> Step:
        simulator = amonarch.Simulator(gpu=self.gpus)
        with simulator.mesh as mesh, mesh.activate():
            buffer = torch.empty(self.nbytes // 4, device=mesh.device)
            # The measurements are means over calls in a row, so a first one hides the controller.
            buffer.reduce_("gpu")
            before = simulator.workload()
            buffer.reduce_("gpu")
            return Step(before, simulator.workload())


class Training(NamedTuple):
    job: Job
    plan: Plan
    seconds: float

    def record(self) -> Step:
        return record_step(self.job, self.plan)


Row = AllReduce | Training


def _columns(path: Path, *names: str) -> list[list[float]]:
    """Of two columns with one name, the first."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *rows = filter(None, csv.reader(file))
        if missing := [name for name in names if name not in header]:
            raise ValueError(f"it has no column {missing[0]!r}")
        return [[float(row[header.index(name)]) for name in names] for row in rows]
    except (OSError, ValueError, IndexError) as error:
        raise SystemExit(f"cannot read {path}: {error}; see --help") from None


def all_reduces(folder: Path) -> list[Row]:
    return [
        AllReduce(gpus, int(nbytes), nanoseconds / 1e9)
        for gpus in (2, 4, 8)
        for nbytes, nanoseconds in _columns(
            folder / f"all_reduce_{gpus}_gpus.csv", "size(B)", "time(ns)"
        )
    ]


def steps(name: str, folder: Path) -> list[Row]:
    names = ["# layers", "hidden size", "attention heads", "sequence length"]
    names += ["global batch", "micro batch"]
    names += [f"{kind} parallelism" for kind in ("pipeline", "data", "tensor")]
    rows: list[Row] = []
    for *sizes, milliseconds in _columns(folder / name, *names, "iteration time (ms)"):
        n = list(map(int, sizes))
        rows.append(Training(Job(Model(*n[:4]), *n[4:6]), Plan(*n[6:]), milliseconds / 1e3))
    return rows


class Part(NamedTuple):
    """The first of every `fit_every` rows is for fitting. A quick run samples the rest."""

    name: str
    read: Callable[[Path], list[Row]]
    fit_every: int
    sample_every: int
    target: float

    def fitted(self, folder: Path) -> list[Row]:
        return self.read(folder)[:: self.fit_every]

    def held_out(self, folder: Path) -> list[Row]:
        return [row for at, row in enumerate(self.read(folder)) if at % self.fit_every]


ALL_REDUCE = Part("All-reduce", all_reduces, 2, 1, 0.05)
ONE_NODE = Part("Steps on one node", functools.partial(steps, "steps_one_node.csv"), 6, 12, 0.15)
MANY_NODES = Part(
    "Steps on many nodes", functools.partial(steps, "steps_many_nodes.csv"), 2, 1, 0.2
)
PARTS = (ALL_REDUCE, ONE_NODE, MANY_NODES)


def recorded(row: Row, cache: Path | None) -> Step:
    if cache is None or isinstance(row, AllReduce):
        return row.record()
    model = row.job.model
    sizes = (model.layers, model.hidden, model.heads, model.seq, *row.job[1:], *row.plan)
    path = cache / f"{'-'.join(map(str, sizes))}.pickle"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_bytes(pickle.dumps(row.record()))
        path.with_suffix(".part").rename(path)
    return pickle.loads(path.read_bytes())


def compare(folder: Path, every_row: bool = False, cache: Path | None = None) -> bool:
    """Prints a Markdown table of the rows that were not fitted. True if every target holds."""
    gc.set_threshold(100_000)
    hardware, held = amonarch.Hardware.preset("a100"), True
    chosen = [part.held_out(folder)[:: 1 if every_row else part.sample_every] for part in PARTS]
    print("| A100 runs | Rows | Mean error | Bias | Worst | Slowest row | Time | Target | |")
    print("|---|---|---|---|---|---|---|---|---|")
    for part, rows in zip(PARTS, chosen, strict=True):
        if not rows:
            raise SystemExit(f"{part.name}: {folder} has no row but those for fitting")
        errors, took = [], []
        for row in rows:
            start = time.perf_counter()
            errors.append(recorded(row, cache).seconds(hardware) / row.seconds - 1)
            took.append(time.perf_counter() - start)
        mean = statistics.fmean(map(abs, errors))
        held &= mean <= part.target
        print(
            f"| {part.name} | {len(rows)} | {mean:.1%} | {statistics.fmean(errors):+.1%} | "
            f"{max(errors, key=abs):+.0%} | {max(took):.1f} s | {sum(took):.0f} s | "
            f"{part.target:.0%} | {'holds' if mean <= part.target else 'MISSED'} |",
            flush=True,
        )
    return held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--all", action="store_true", help="every row that was not fitted")
    parser.add_argument("--cache", type=Path, help="a folder of your own that keeps the workloads")
    options = parser.parse_args()
    sys.exit(0 if compare(options.folder, options.all, options.cache) else 1)


if __name__ == "__main__":
    main()
