"""An op's command is a bare tuple, which is cheapest to send. Only this module knows its order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from amonarch.protocol.commands import OpSpec, Seed

OpCommand = tuple[Any, ...]
#: How the names start of the ops whose results depend on where in its storage an input lies.
OFFSET_OPS = ("aten.as_strided", "aten.view.dtype", "aten.view_as_")


class OpParts(NamedTuple):
    """`definition` is the ref of the op's `OpSpec`. Only a random op has a `seed`."""

    definition: int
    results: Sequence[int]
    inputs: Sequence[int]
    scalars: Sequence[object]
    seed: Seed | None


def pack_op(
    definition: object,
    results: Sequence[object],
    inputs: Sequence[object],
    scalars: Sequence[object],
    seed: object = None,
) -> OpCommand:
    """Takes the fields of `OpParts`, or what stands for them, such as generated code's names."""
    if seed is None:
        return (definition, *results, *inputs, *scalars)
    return (definition, *results, *inputs, *scalars, seed)


def op_definition(command: OpCommand) -> int:
    """The ref of the `OpSpec` that `unpack_op` needs."""
    return command[0]  # type: ignore[no-any-return]


def unpack_op(command: OpCommand, spec: OpSpec) -> OpParts:
    end = len(command) - spec.random
    scalars = end - spec.scalars
    inputs = scalars - spec.inputs
    seed = command[end] if spec.random else None
    parts = command[0], command[1:inputs], command[inputs:scalars], command[scalars:end], seed
    return tuple.__new__(OpParts, parts)  # twice as fast as the constructor
