"""What a task has to do, whatever the hardware."""

import enum
from dataclasses import dataclass

import torch

from amonarch.protocol.commands import GroupSpec, Route


@dataclass(frozen=True)
class OpWork:
    """One op for one signature, as a function in `Hardware.op_costs` gets it.

    Attributes:
        name: Such as "aten.mm.default".
        flops: By torch's formula, or 0 if it has none.
        nbytes: What it reads and writes in device memory.
        host_bytes: What it reads and writes in the host's memory.
        dtype: The one that it computes in.
        shapes: Those of the tensor arguments.
        causal: Whether it is an attention that skips half of its `flops`.
    """

    name: str
    flops: int = 0
    nbytes: int = 0
    host_bytes: int = 0
    dtype: torch.dtype = torch.float32
    shapes: tuple[tuple[int, ...], ...] = ()
    causal: bool = False


@dataclass(frozen=True)
class FunctionWork:
    """A remote function. It takes `seconds` if it said so, and else as long as its `ops`."""

    name: str
    seconds: float | None = None
    ops: tuple[OpWork, ...] = ()


@dataclass(frozen=True)
class Free:
    """It takes the controller's time, and none of the device's: a view, say."""

    name: str


class Pattern(enum.Enum):
    ALL_REDUCE = "all-reduce"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_GATHER = "all-gather"
    ALL_TO_ALL = "all-to-all"


@dataclass(frozen=True)
class Collective:
    """`nbytes` is the whole: what an all-gather gives, and what the others take."""

    name: str
    groups: GroupSpec
    pattern: Pattern
    nbytes: int


@dataclass(frozen=True)
class Together:
    """A function that starts when its whole group has come."""

    name: str
    groups: GroupSpec
    function: FunctionWork


@dataclass(frozen=True)
class Transfer:
    """One end of a copy between meshes."""

    name: str
    route: Route
    nbytes: int


class Sending(Transfer):
    """It does not wait for its receivers."""


class Receiving(Transfer):
    """Its task follows that of the `Sending`."""


@dataclass(frozen=True)
class Waiting:
    """A stream waits for a task on another stream of the same rank."""

    name: str


@dataclass(frozen=True)
class Awaiting:
    """The controller waits until every rank has finished a task."""

    name: str


Local = OpWork | FunctionWork | Free
Work = Local | Collective | Together | Sending | Receiving | Waiting | Awaiting
