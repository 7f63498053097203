"""`amonarch plan` against published H100 runs. Exits with 1 if the mean error is above its target,
or if a run is said not to fit. With `--fit`, it fits the constants of the preset again.

The folder holds `fsdp_steps.csv`, which MosaicML measured and published with LLM Foundry
(github.com/mosaicml/llm-foundry, Apache 2.0). docs/benchmarks.md has the results.

The file has 35 runs of commit `8c8dd48f`, of GPTs with 0.76 to 65 billion parameters. Its columns
are `layers`, `hidden`, `heads`, `seq`, `gpus`, `micro_batch`, `accumulation`, `sharding`,
`recompute`, `parameters` and `tokens_per_second`. Each run is planned as a `GPT2Config` with exact
GELU and no dropout. Every second row is fitted, for the least mean error within plausible bounds.
"""

from __future__ import annotations

import argparse
import csv
import gc
import pickle
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from fitting import Constant, fit
from transformers import GPT2Config

import amonarch
from amonarch.planner.blueprints import Blueprint
from amonarch.planner.jobs import Choices
from amonarch.planner.trials import Trial, run_trial
from amonarch.simulator.reports.outcome import Outcome

TARGET = 0.08
CONSTANTS = [
    Constant("flops_efficiency", 0.65, 0.5, 0.8),
    Constant("attention_efficiency", 0.2, 0.1, 0.7),
    Constant("memory_efficiency", 0.75, 0.4, 0.92),
]


class Run(NamedTuple):
    trial: Trial
    tokens_per_second: float

    def seconds(self, hardware: amonarch.Hardware) -> float:
        return self.trial.step(Outcome(self.trial.graph, hardware)).seconds


def simulated(row: dict[str, str]) -> Trial:
    n = {name: int(text) for name, text in row.items() if text.isdecimal()}
    config = GPT2Config(
        vocab_size=50368,
        n_positions=n["seq"],
        n_embd=n["hidden"],
        n_layer=n["layers"],
        n_head=n["heads"],
        activation_function="gelu",
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    )
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        blueprint = Blueprint(folder)
    if blueprint.parameters != n["parameters"]:
        raise ValueError(f"a row has {n['parameters']} parameters, not {blueprint.parameters}")
    flags = row["recompute"] == "True", row["sharding"] == "SHARD_GRAD_OP"
    choices = Choices(1, n["gpus"], 1, n["micro_batch"], n["accumulation"], *flags)
    return run_trial(blueprint, choices, n["seq"])


def _cached(row: dict[str, str], cache: Path | None) -> Trial:
    if cache is None:
        return simulated(row)
    path = cache / f"{'-'.join(filter(str.isalnum, row.values()))}.pickle"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_bytes(pickle.dumps(simulated(row)))
        path.with_suffix(".part").rename(path)
    return pickle.loads(path.read_bytes())


def runs_in(folder: Path, cache: Path | None) -> list[Run]:
    path = folder / "fsdp_steps.csv"
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        if len(rows) < 2:
            raise ValueError("it has fewer than two rows")
        return [Run(_cached(row, cache), float(row["tokens_per_second"])) for row in rows]
    except (OSError, ValueError, KeyError) as error:
        raise SystemExit(f"cannot use {path}: {error!r}; see --help") from None


def compare(runs: list[Run], hardware: amonarch.Hardware, each: bool) -> bool:
    """Prints a Markdown table. True if the targets hold."""
    figures = [run.trial.figures(hardware) for run in runs]
    pairs = zip(figures, runs, strict=True)
    errors = [ours.tokens_per_second / run.tokens_per_second - 1 for ours, run in pairs]
    for run, ours, error in zip(runs, figures, errors, strict=True) if each else ():
        print(
            f"{error:+7.1%} {ours.peak / 1e9:5.1f} GB  --seq {run.trial.seq} {ours.choices.flags}"
        )
    print(
        "| H100 runs | Rows | Mean error | Bias | Worst | Fit in memory | Highest peak | Target | |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    held = True
    for name, rows in {"Fitted": slice(0, None, 2), "Held out": slice(1, None, 2)}.items():
        some, fitting = errors[rows], sum(ours.fits for ours in figures[rows])
        mean = statistics.fmean(map(abs, some))
        holds = mean <= TARGET and fitting == len(some)
        held &= holds
        print(
            f"| {name} | {len(some)} | {mean:.1%} | {statistics.fmean(some):+.1%} | "
            f"{max(some, key=abs):+.0%} | {fitting} | "
            f"{max(ours.peak for ours in figures[rows]) / 1e9:.1f} GB | {TARGET:.0%} | "
            f"{'holds' if holds else 'MISSED'} |"
        )
    return held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fit", action="store_true", help="fit to every second row first")
    parser.add_argument("--each", action="store_true", help="print every row's error")
    parser.add_argument("--cache", type=Path, help="a folder of your own that keeps the workloads")
    options = parser.parse_args()
    gc.set_threshold(100_000)
    runs, hardware = runs_in(options.folder, options.cache), amonarch.Hardware.preset("h100")
    if options.fit:
        steps = [(run, run.trial.tokens / run.tokens_per_second) for run in runs[::2]]
        hardware = fit(hardware, CONSTANTS, {"Fitted rows": steps}, rounds=3)
    sys.exit(0 if compare(runs, hardware, options.each) else 1)


if __name__ == "__main__":
    main()
