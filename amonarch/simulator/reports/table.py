"""A report in words and rows, for the terminal and the notebook."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import shutil
from collections.abc import Sequence

import torch

from amonarch.dispatch.traits import traits_of
from amonarch.protocol.metadata import bytes_text
from amonarch.simulator.model.work import Collective, FunctionWork, OpWork, Sending
from amonarch.simulator.reports.outcome import Cohort, Outcome

HEADER = ("ranks", "compute", "communication", "idle", "peak memory", "live at end", "fits")
_ROWS = 32
_HOLDERS = 5


def seconds_text(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3), ("us", 1e6)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.{4 if seconds < 1e4 else 9}g} {unit}"
    return f"{seconds * 1e9:.4g} ns" if seconds else "0 s"


def summary(outcome: Outcome) -> str:
    capacity, count = outcome.hardware.memory, outcome.size
    verdict = "fits in" if outcome.fullest.first.fits else "DOES NOT FIT in"
    limit = "" if capacity == math.inf else f", which {verdict} {bytes_text(capacity)}"
    ranks = f"{count:,} rank{'s' * (count != 1)} of {outcome.hardware.name}"
    peak = bytes_text(outcome.fullest.changes.peak)
    return f"{seconds_text(outcome.timing.time)} on {ranks}. Peak memory {peak}{limit}."


def shown(outcome: Outcome, most: int) -> list[Cohort]:
    """Evenly spaced, with the fullest among them."""
    cohorts = outcome.cohorts
    if len(cohorts) <= most:
        return cohorts
    chosen = {cohorts[at * (len(cohorts) - 1) // (most - 2)] for at in range(most - 1)}
    return sorted({*chosen, outcome.fullest}, key=lambda cohort: cohort.ranks[0])


def rows(outcome: Outcome) -> list[list[str]]:
    found = []
    cohorts = shown(outcome, _ROWS)
    for cohort in cohorts:
        rank = cohort.first
        times = map(seconds_text, (rank.compute, rank.communication, rank.idle))
        sizes = map(bytes_text, (rank.peak_memory, rank.memory))
        found.append([cohort.label, *times, *sizes, "yes" if rank.fits else "NO"])
    if left_out := outcome.size - sum(len(cohort.ranks) for cohort in cohorts):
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


def notes(outcome: Outcome) -> list[str]:
    """What may make the figures mislead."""
    works, hardware, found = outcome.timing.graph.works, outcome.hardware, []
    functions = (getattr(work, "function", work) for work in works)
    called = [each for each in functions if isinstance(each, FunctionWork)]
    unpriced = {each.name: None for each in called if each.seconds is None and not each.ops}
    if names := ", ".join(name for name in unpriced if name not in hardware.op_costs):
        found.append(f"These functions have no cost=, so their time is left out: {names}.")
    known = {each.name for each in works}
    if names := ", ".join(n for n in hardware.op_costs if n not in known and not _is_op(n)):
        found.append(f"These op_costs name no op or function that workers run: {names}.")
    is_free = hardware.link_bandwidth == hardware.network_bandwidth == math.inf
    talks = any(isinstance(work, Collective | Sending) for work in works)
    if is_free and talks and outcome.size > 1:
        found.append("This hardware has no link_bandwidth, so data moves between ranks for free.")
    if any(isinstance(op, OpWork) and op.flops and op.host_bytes and not op.nbytes for op in works):
        found.append(
            "Some matrix products are of host tensors, which take no device memory and are timed "
            'only roughly. Make tensors with device="cuda", or use Simulator(device="cpu").'
        )
    return found


def _is_op(name: str) -> bool:
    """As "mm", "aten.mm" or "aten.mm.default", in any namespace."""
    rest = name.split(".")[1:]
    with contextlib.suppress(AttributeError, RuntimeError):
        op = operator.attrgetter(name if rest else f"aten.{name}")(torch.ops)
        overloads = [getattr(op, each) for each in op.overloads()] if len(rest) < 2 else [op]
        # Torch takes a composite, such as matmul, apart before it reaches a worker.
        return not all(traits_of(overload).composite for overload in overloads)
    return False


def text(outcome: Outcome) -> str:
    parts = [summary(outcome), aligned([HEADER, *rows(outcome)], right=range(1, len(HEADER)))]
    if outcome.fullest.changes.peak:
        lines = map(_clipped, aligned(holders(outcome.fullest), right=[0]).splitlines())
        parts.append("\n".join([f"At the peak ({outcome.fullest.label}):", *lines]))
    return "\n\n".join([*parts, *notes(outcome)])


def _clipped(line: str) -> str:
    """A line of source that wrapped in a terminal would break up the columns."""
    width = shutil.get_terminal_size((0, 0)).columns
    return f"{line[: width - 3]}..." if 3 < width < len(line) else line


def aligned(lines: Sequence[Sequence[str]], right: Sequence[int]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[at]) if at in right else cell.ljust(widths[at])
            for at, cell in enumerate(line)
        ).rstrip()
        for line in lines
    )
