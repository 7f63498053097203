"""The commands that a stream runs, in order.

A worker keeps one table from *refs* (integers) to tensors, definitions and other objects. Commands
name what they use in `reads` and what they add in `results`. A command's ident is its position
among all that the controller issued (deletes aside), so commands can be held back or replayed.

The two most frequent commands are bare, to keep them cheap:

- an `int` deletes that ref;
- a `tuple` runs an op: see `op_commands.py`.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from amonarch.protocol.geometry import Layout
from amonarch.protocol.metadata import Meta
from amonarch.protocol.nans import Moment, Sought
from amonarch.protocol.replies import Origin
from amonarch.torch_compat.settings import Settings

Refs = tuple[int, ...]


class Variation(NamedTuple):
    """Ranks that differ along `dims` draw different random numbers."""

    layout: Layout
    dims: tuple[str, ...]


Seed = tuple[int, tuple[Variation, ...]]
#: For a call that draws no random numbers.
NO_SEED: Seed = (0, ())


class Input(NamedTuple):
    """In an op's arguments: its `position`th tensor input."""

    position: int


class Scalar(NamedTuple):
    """In an op's arguments: the `position`th scalar, which each call sends."""

    position: int


class Output(NamedTuple):
    """A promised tensor. `storage` is the position of the input that it is a view of.

    A position past the inputs names a new storage that several of a function's results share.
    In a command, a view's `offset` counts from the input's own.
    """

    meta: Meta
    storage: int | None = None
    offset: int = 0


class OpSpec(NamedTuple):
    """An op for one signature.

    `outputs` follows the op's flattened returns, with `None` for those that get no ref.
    `overwrites` are the `writes` whose old values do not matter. `unchecked` are the outputs whose
    size only the kernel knows. `settings` has those that the result depends on. Unpickling
    `source` defines an op that torch does not ship.
    """

    name: str
    args: tuple[object, ...]
    kwargs: dict[str, object]
    inputs: int
    scalars: int
    outputs: tuple[Output | None, ...]
    writes: tuple[int, ...]
    overwrites: tuple[int, ...]
    unchecked: tuple[int, ...]
    random: bool
    settings: Settings
    source: bytes | None


class FunctionSpec(NamedTuple):
    """A pickled callable or dotted path, and the `sys.path` to find its imports on."""

    name: str
    payload: bytes
    path: tuple[str, ...]


class GroupSpec(NamedTuple):
    """A `torch.distributed` group for users' functions."""

    layout: Layout
    dims: tuple[str, ...]


class RecordingSpec(NamedTuple):
    """One stream's `part` of a recording, whose commands name *slots* in place of refs.

    `outside` gives the refs of the slots that it captured, and `writes` has those it mutates.
    `ranks` is set if it spans meshes, which must then tell each other of a failure.
    """

    name: str
    outside: dict[int, int]
    arguments: Refs
    results: Refs
    writes: frozenset[int]
    part: int
    parts: int
    ranks: tuple[int, ...] | None
    backend: str | None


Spec = OpSpec | FunctionSpec | GroupSpec | RecordingSpec


class Define(NamedTuple):
    results: Refs
    spec: Spec
    reads: Refs = ()


class Upload(NamedTuple):
    """`data` is a `Data` when sent, and so a host tensor when received."""

    results: Refs
    data: Any
    meta: Meta
    reads: Refs = ()


class Coordinate(NamedTuple):
    """Makes a 0-d tensor of each rank's index along `dims`."""

    results: Refs
    layout: Layout
    dims: tuple[str, ...]
    reads: Refs = ()


class Restride(NamedTuple):
    """Makes a view of a tensor's storage, which grows if the view needs it."""

    reads: Refs
    results: Refs
    meta: Meta
    offset: int


class Fetch(NamedTuple):
    """The one command that is answered: by every rank, and by `senders` with the values."""

    reads: Refs
    senders: Sequence[int]
    results: Refs = ()


class Promise(NamedTuple):
    """What a function was said to return. A slot is `None` for an `OpaqueRef`.

    With no slots, the call has one result, to wait for it by.
    """

    skeleton: bytes
    slots: tuple[Output | None, ...]


class Returns(enum.Enum):
    """When nothing was promised, a call has one result. This is what fetching that gives."""

    NOTHING = enum.auto()
    VALUE = enum.auto()  # its skeleton and its tensors
    BUNDLE = enum.auto()  # its skeleton and its tensors' metadata; `Unbundle` gives them refs
    GENERATOR = enum.auto()  # not for fetching: later calls take it first, and advance it


class Modes(NamedTuple):
    """The caller's torch settings."""

    grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    settings: Settings
    inference: bool = False


class Rehearsal(NamedTuple):
    """What a function did on shape-only tensors, for the simulator.

    Each op is `(name, args, kwargs, flattened returns)`, with a `Meta` in place of each tensor.
    `scratch_bytes` is the most device memory that it held beyond its results. Each collective is
    `(its group's position among the call's handles, pattern, bytes)`.
    """

    ops: tuple[tuple[str, Sequence[object], dict[str, object], list[Meta | None]], ...]
    scratch_bytes: int
    collectives: tuple[tuple[int, str, int], ...] = ()


class Call(NamedTuple):
    """Runs a function. `reads` is the function, then what fills the slots of `arguments`.

    Slots that `arguments` does not use hold process groups that the function may reach.
    `writes` are positions among the slots, and `names` say which argument holds each slot.
    `gradients` are the slots that came as a `.grad`. For the `gradless` ones, the controller will
    ask for any `.grad` that the function makes. A `withheld` slot has the owner of a `.grad` that
    another stream has. Only the simulator reads `cost`.
    """

    reads: Refs
    results: Refs
    arguments: bytes
    names: tuple[str, ...]
    writes: tuple[int, ...]
    returns: Promise | Returns
    modes: Modes
    seed: Seed
    cost: float | Rehearsal | None = None
    gradients: tuple[int, ...] = ()
    gradless: tuple[int, ...] = ()
    withheld: tuple[int, ...] = ()


class Unbundle(NamedTuple):
    """Gives refs to a function's results, once the controller has seen that ranks agree.

    `orders` says, for ranks that listed them in another order, where each result is.
    """

    reads: Refs
    results: Refs
    metas: tuple[Meta | None, ...]
    orders: dict[int, list[int]]


class Reduce(NamedTuple):
    """A collective over the first `len(metas)` of `reads`.

    Its outputs are `results`, or if there are none, are written to the rest of `reads`.
    """

    reads: Refs
    results: Refs
    metas: tuple[Meta, ...]
    layout: Layout
    dims: tuple[str, ...]
    reduction: str
    scatter: bool


def reduced_meta(meta: Meta, size: int, reduction: str, scatter: bool) -> Meta:
    """What `Reduce` makes of a tensor, over a group of `size`."""
    shape = meta.shape[1:] if scatter else meta.shape
    if reduction == "stack":
        shape = (size, *shape)
    inexact = meta.dtype.is_floating_point or meta.dtype.is_complex
    dtype = torch.float32 if reduction == "avg" and not inexact else meta.dtype
    return Meta.contiguous(shape, dtype, meta.device)


class Route(NamedTuple):
    source: Layout
    source_stream: str
    target: Layout
    target_stream: str


class Send(NamedTuple):
    reads: Refs
    metas: tuple[Meta, ...]
    route: Route
    results: Refs = ()


class Receive(NamedTuple):
    """The other half of `Send`. A rank outside the route's target makes zeros."""

    results: Refs
    metas: tuple[Meta, ...]
    route: Route
    reads: Refs = ()


class Lend(NamedTuple):
    """On the owner's stream: offers a tensor. The result is the owner's end of the loan."""

    reads: Refs
    results: Refs


class Attach(NamedTuple):
    """On the borrower's stream: makes its end of the loan whose other end is `loan`."""

    results: Refs
    loan: int
    reads: Refs = ()


class FirstUse(NamedTuple):
    """On the borrower's stream: waits for the offer, and gives a ref to what was offered."""

    reads: Refs
    results: Refs


class Used(NamedTuple):
    """On the borrower's stream: follows each use, since any might be the last."""

    reads: Refs
    results: Refs = ()


class Reclaim(NamedTuple):
    """On the owner's stream: waits until the borrower is past its `uses`."""

    reads: Refs
    uses: int
    results: Refs = ()


class OpenPipe(NamedTuple):
    """`reads` is the function, then the tensors that fill the slots of `arguments`."""

    reads: Refs
    results: Refs
    name: str
    arguments: bytes
    layout: Layout
    max_messages: int
    seed: Seed
    origin: Origin


class PipeSend(NamedTuple):
    """`reads` is the pipe, then the tensors that fill the slots of `skeleton`."""

    reads: Refs
    skeleton: bytes
    results: Refs = ()


class PipeClaim(NamedTuple):
    """Reserves the next message without waiting. `Fetch` and `Unbundle` take it as a bundle."""

    reads: Refs
    results: Refs


class Collect(NamedTuple):
    """Waits for a claimed message, and gives refs to its tensors."""

    reads: Refs
    results: Refs
    name: str
    promise: Promise


class ClosePipe(NamedTuple):
    reads: Refs
    results: Refs = ()


class NanProbe(NamedTuple):
    """Looks for NaNs in what it reads, and fails the tensors in which an op has made one."""

    reads: Refs
    results: Refs
    sought: Sought
    moment: Moment


class Parameter(NamedTuple):
    """In a recording: a scalar or a seed's value that each replay sends."""

    position: int


class Line(NamedTuple):
    """A recorded command. `step` is its place in the whole recording."""

    step: int
    ranks: Sequence[int]
    command: AnyCommand
    origin: Origin


class Extend(NamedTuple):
    """Adds a chunk of lines to a recording."""

    reads: Refs
    lines: list[Line]
    results: Refs = ()


class Replay(NamedTuple):
    """Runs a recording's part. A rank has only those `arguments` and `results` of its meshes.

    `serial` is the same for all parts of one replay.
    """

    recording: int
    arguments: Refs
    results: Refs
    parameters: tuple[object, ...]
    serial: int


Command = (
    Define
    | Upload
    | Coordinate
    | Restride
    | Fetch
    | Call
    | Unbundle
    | Reduce
    | Send
    | Receive
    | Lend
    | Attach
    | FirstUse
    | Used
    | Reclaim
    | OpenPipe
    | PipeSend
    | PipeClaim
    | Collect
    | ClosePipe
    | NanProbe
    | Extend
    | Replay
)
AnyCommand = Command | tuple[Any, ...] | int


def fill_arguments(value: object, inputs: Sequence[object], scalars: Sequence[object]) -> Any:
    """Part of an `OpSpec`'s arguments, with values in place of each `Input` and `Scalar`."""
    if isinstance(value, Input):
        return inputs[value.position]
    if isinstance(value, Scalar):
        return scalars[value.position]
    if isinstance(value, list | tuple):
        return [fill_arguments(item, inputs, scalars) for item in value]
    if isinstance(value, dict):
        return {name: fill_arguments(item, inputs, scalars) for name, item in value.items()}
    return value


def flatten_returns(returned: object) -> list[Any]:
    """What an op returned, in the order of `OpSpec.outputs`."""
    if not isinstance(returned, tuple | list):
        return [returned]
    return [leaf for item in returned for leaf in flatten_returns(item)]


def structure_of(returned: object) -> list[object] | None:
    """The nest of lists that `flatten_returns` takes apart, with `None` for each leaf."""
    return [structure_of(item) for item in returned] if isinstance(returned, list | tuple) else None
