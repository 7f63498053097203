"""Runs contenders in processes of their own, in turns, and compares their medians."""

from __future__ import annotations

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).parent
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
    "PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parent.parent / "examples")]),
}
_MARK = "figures: "


class Target(NamedTuple):
    """`ours` may be at most `limit` times `theirs`, and no less than `floor` times.

    Both are `(contender, figure)`.
    """

    work: str
    ours: tuple[str, str]
    theirs: tuple[str, str]
    limit: float | None
    unit: str
    against: str
    floor: float = 0


def median_seconds(work: Callable[[], object], repeats: int, warmup: int = 1) -> float:
    times = []
    for _ in range(warmup + repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warmup:])


def in_turns(works: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """The median seconds of each. Taking turns, they share any drift in the machine's speed."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(1 + repeats):
        for name, work in works.items():
            times[name].append(median_seconds(work, 1, warmup=0))
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def report(figures: dict[str, float]) -> None:
    print(f"\n{_MARK}{json.dumps(figures)}", flush=True)


def run_contender(name: str) -> dict[str, float] | None:
    """`name` is `module:function`. `None` if its package is missing, or it cannot run here."""
    module, function = name.split(":")
    code = f"import harness, {module}; harness.report({module}.{function}())"
    with subprocess.Popen(
        [sys.executable, "-c", code],
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=900)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    for line in output.splitlines():
        if line.startswith(_MARK):
            return json.loads(line.removeprefix(_MARK))
    if "No module named 'monarch'" in output:
        return None
    raise RuntimeError(f"{name} failed:\n{output[-4000:]}")


def compare(targets: Sequence[Target], rounds: int) -> bool:
    """Prints a Markdown table. True if every target that could be measured holds."""
    names = list(dict.fromkeys(side[0] for t in targets for side in (t.ours, t.theirs)))
    results: dict[str, list[Any]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names:
            print(f"round {number + 1} of {rounds}: {name}", file=sys.stderr)
            results[name].append(run_contender(name))

    def figure(name: str, key: str) -> float | None:
        return None if None in results[name] else statistics.median(r[key] for r in results[name])

    print(
        "| Work | amonarch | Against | Theirs | Ratio | Target | |\n|---|---|---|---|---|---|---|"
    )
    held = True
    for target in targets:
        ours, theirs, unit = figure(*target.ours), figure(*target.theirs), target.unit
        if ours is None:
            print(f"| {target.work} | needs root | {target.against} | | | | skipped |")
            continue
        row = f"| {target.work} | {ours:.4g} {unit} | {target.against} |"
        if theirs is None:
            print(f"{row} not installed | | | skipped |")
            continue
        holds = target.limit is None or target.floor <= ours / theirs <= target.limit
        held &= holds
        verdict = "| |" if target.limit is None else f"{_range(target)} | {_word(holds)} |"
        print(f"{row} {theirs:.4g} {unit} | {ours / theirs:.3g} | {verdict}")
    return held


def _range(target: Target) -> str:
    return f"{target.floor:.3g} to " * bool(target.floor) + f"{target.limit:.3g}"


def _word(holds: bool) -> str:
    return "holds" if holds else "MISSED"
