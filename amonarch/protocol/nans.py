"""What a `NanProbe` asks for. Probes are issued only around commands that are being watched."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

#: For each rank whose part has padding: the shape to view the part in, and the real lengths.
Unpadded = Mapping[int, tuple[tuple[int, ...], tuple[int, ...]]]


class Sought(NamedTuple):
    """These ranks look for NaNs, and with `inf` for infinities too."""

    ranks: Sequence[int]
    inf: bool


class BeforeWrite(NamedTuple):
    """The next op writes to what it reads, so look at its inputs now."""

    unpadded: tuple[Unpadded, ...]


class BeforeReduce(NamedTuple):
    """Its result has the lowest and the highest of each read, for the other ranks to see."""

    unpadded: tuple[Unpadded, ...]


class InFunctions(NamedTuple):
    """Whether to watch each op of the functions that run from now on."""

    on: bool


class AfterOp(NamedTuple):
    """The first `outputs` of the reads are what `op` made or wrote, and the rest are its inputs.

    `numbers` are its scalars that are not finite. `where` goes at the end of a report. With
    `deferred`, the report is only kept for an `AfterNode`. If `is_collective`, the one input
    is the stack of every rank's `BeforeReduce`.

    An op on lists of tensors has `rows`: for each output and then each input, its position in its
    list. An input that is in no list has `None`, and goes into every row.
    """

    op: str
    outputs: int
    unpadded: tuple[Unpadded, ...]
    numbers: tuple[str, ...]
    where: str
    deferred: bool
    is_collective: bool = False
    rows: tuple[int | None, ...] = ()


class AfterNode(NamedTuple):
    """The reads have outlived a node of backward, whose formula may mask a NaN that it makes.

    `otherwise` is the report for a NaN that no watched op made, if that is to fail too.
    """

    unpadded: tuple[Unpadded, ...]
    otherwise: str | None


class AfterBackward(NamedTuple):
    """Its result has the first failure that an `AfterNode` with an `otherwise` found."""


Moment = BeforeWrite | BeforeReduce | InFunctions | AfterOp | AfterNode | AfterBackward


def is_itemwise(op: str) -> bool:
    """Whether it computes each position of its lists apart from the others."""
    return "_foreach_" in op or any(f"._fused_{name}" in op for name in ("ada", "sgd"))


def leaves_garbage(op: str) -> bool:
    """Whether its result holds whatever was in that memory."""
    return "empty" in op or "resize" in op
