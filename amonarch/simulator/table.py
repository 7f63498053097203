"""A report in words and rows, for the terminal and the notebook."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import shutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from amonarch.simulator.work import Collective, Function, OpWork, Sending
from amonarch.tensors.traits import traits_of

if TYPE_CHECKING:
    from amonarch.simulator.report import Cohort, Report

HEADER = ("ranks", "compute", "communication", "idle", "peak memory", "live at end", "fits")
_ROWS = 32
_HOLDERS = 5


def seconds_text(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3), ("us", 1e6)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.{4 if seconds < 1e4 else 9}g} {unit}"
    return f"{seconds * 1e9:.4g} ns" if seconds else "0 s"


def bytes_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def summary(report: Report) -> str:
    capacity, count = report.hardware.memory, len(report.ranks)
    verdict = "fits in" if report.fits else "DOES NOT FIT in"
    limit = "" if capacity == math.inf else f", which {verdict} {bytes_text(capacity)}"
    ranks = f"{count:,} rank{'s' * (count != 1)} of {report.hardware.name}"
    peak = bytes_text(report.peak_memory)
    return f"{seconds_text(report.time)} on {ranks}. Peak memory {peak}{limit}."


def fullest(report: Report) -> Cohort:
    return max(report._cohorts, key=lambda cohort: cohort.changes.peak)


def shown(report: Report, most: int) -> list[Cohort]:
    """Evenly spaced, with the fullest among them."""
    cohorts = report._cohorts
    if len(cohorts) <= most:
        return cohorts
    chosen = {cohorts[at * (len(cohorts) - 1) // (most - 2)] for at in range(most - 1)}
    return sorted({*chosen, fullest(report)}, key=lambda cohort: cohort.ranks[0])


def rows(report: Report) -> list[list[str]]:
    found = []
    cohorts = shown(report, _ROWS)
    for cohort in cohorts:
        rank = cohort.first
        times = map(seconds_text, (rank.compute, rank.communication, rank.idle))
        sizes = map(bytes_text, (rank.peak_memory, rank.memory))
        found.append([cohort.label, *times, *sizes, "yes" if rank.fits else "NO"])
    if left_out := len(report.ranks) - sum(len(cohort.ranks) for cohort in cohorts):
        found.append([f"and {left_out} more ranks", *[""] * (len(HEADER) - 1)])
    return found


def holders(cohort: Cohort) -> list[list[str]]:
    held = cohort.first.peak_holders
    found = [
        [bytes_text(each.nbytes), f"{os.path.basename(each.filename)}:{each.lineno}", each.line]
        for each in held[:_HOLDERS]
    ]
    if rest := held[_HOLDERS:]:
        found.append([bytes_text(sum(each.nbytes for each in rest)), "other lines", ""])
    return found


def notes(report: Report) -> list[str]:
    """What may make the figures mislead."""
    works, hardware, found = report._timing.workload.works, report.hardware, []
    functions = (getattr(work, "function", work) for work in works)
    called = [each for each in functions if isinstance(each, Function)]
    unpriced = {each.name: None for each in called if each.seconds is None and not each.ops}
    if names := ", ".join(name for name in unpriced if name not in hardware.op_costs):
        found.append(f"These functions have no cost=, so their time is left out: {names}.")
    known = {each.name for each in works}
    if names := ", ".join(n for n in hardware.op_costs if n not in known and not _is_op(n)):
        found.append(f"These op_costs name no op or function that workers run: {names}.")
    is_free = hardware.link_bandwidth == hardware.network_bandwidth == math.inf
    talks = any(isinstance(work, Collective | Sending) for work in works)
    if is_free and talks and len(report.ranks) > 1:
        found.append("This hardware has no link_bandwidth, so data moves between ranks for free.")
    if any(isinstance(op, OpWork) and op.flops and op.host_bytes and not op.nbytes for op in works):
        found.append(
            "Some matrix products are of host tensors, which take no device memory and are timed "
            'only roughly. Make tensors with device="cuda", or use Simulator(device="cpu").'
        )
    return found


def _is_op(name: str) -> bool:
    """As "mm", "aten.mm" or "aten.mm.default", in any namespace."""
    namespace, *rest = name.split(".")
    with contextlib.suppress(AttributeError, RuntimeError):
        found = getattr(torch.ops, namespace) if rest else torch.ops.aten
        op: Any = functools.reduce(getattr, rest or [name], found)
        overloads = [getattr(op, each) for each in op.overloads()] if len(rest) < 2 else [op]
        # Torch takes a composite, such as matmul, apart before it reaches a worker.
        return not all(traits_of(overload).composite for overload in overloads)
    return False


def text(report: Report) -> str:
    parts = [summary(report), _aligned([HEADER, *rows(report)], right=range(1, len(HEADER)))]
    if report.peak_memory:
        cohort = fullest(report)
        lines = map(_clipped, _aligned(holders(cohort), right=[0]).splitlines())
        parts.append("\n".join([f"At the peak ({cohort.label}):", *lines]))
    return "\n\n".join([*parts, *notes(report)])


def _clipped(line: str) -> str:
    """A line of source that wrapped in a terminal would break up the columns."""
    width = shutil.get_terminal_size((0, 0)).columns
    return f"{line[: width - 3]}..." if 3 < width < len(line) else line


def _aligned(lines: Sequence[Sequence[str]], right: Sequence[int]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[at]) if at in right else cell.ljust(widths[at])
            for at, cell in enumerate(line)
        ).rstrip()
        for line in lines
    )
