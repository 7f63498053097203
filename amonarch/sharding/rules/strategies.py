"""What the rules are asked about, and their two kinds of answer.

An answer holds for every call with the same operands and the same arguments that decide shapes.
It never depends on the value of a float or of a position, except as `OnParts.scales` says.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from amonarch.handles.spread import Spread
from amonarch.protocol.metadata import Meta
from amonarch.torch_compat.dispatcher import Args, Kwargs
from amonarch.torch_compat.operators import OpOverload, schema_of


@dataclass(frozen=True, slots=True, eq=False)
class Operand:
    """Stands for one tensor argument. A tensor that is passed twice has two."""

    #: Of the whole.
    meta: Meta
    spread: Spread
    #: A parameter or a view of one, which is never moved to suit another operand.
    parameter: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.meta.shape

    @property
    def ndim(self) -> int:
        return len(self.meta.shape)


@dataclass(frozen=True, slots=True)
class OnParts:
    """Each rank runs one op on its parts.

    `inputs` and `fills` have an entry for each operand, in the order of the arguments, and
    `outputs` for each flat result. An operand that the op writes may be wanted in another spread
    than it has; what is written must then be carried back.
    """

    op: OpOverload
    inputs: tuple[Spread, ...]
    #: What the operand's padding must hold. `None` if it has none, or if anything will do.
    fills: tuple[float | None, ...]
    outputs: tuple[Spread, ...]
    #: The arguments, by name, that differ for the parts, such as the size of a view.
    replaced: Mapping[str, object] = field(default_factory=dict)
    #: It scales a partial sum, which is right only while the call's numbers are finite and not 0.
    scales: bool = False
    #: No rule could use a split, so the op runs on gathered tensors.
    gathers: bool = False
    #: It serves any call whose sizes are alike. See `precedents.py`.
    is_precedent: bool = field(default=False, compare=False)

    def arguments(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The call's arguments, as `op` takes them."""
        if not self.replaced:
            return args, kwargs
        left = dict(self.replaced)
        names = (argument.name for argument in schema_of(self.op).arguments)
        positional = [left.pop(name, arg) for name, arg in zip(names, args, strict=False)]
        return positional, {**kwargs, **left}


class Parts(Protocol):
    """How a `Composed` strategy gets from global tensors to their parts, and back."""

    def of(self, tensor: torch.Tensor, spread: Spread, fill: float | None = None) -> torch.Tensor:
        """The padded part that `tensor` has under `spread`, to be read only."""

    def join(self, part: torch.Tensor, spread: Spread, shape: Sequence[int]) -> torch.Tensor:
        """The global tensor of this shape that has these parts."""

    def offset(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """Where along `dim` each rank's part starts, as a 0-d part."""


@dataclass(frozen=True, slots=True)
class Composed:
    """`function(parts, *args, **kwargs)` does the op's work, writes included, by other ops.

    It is given the global tensors themselves, below autograd. Its results share no memory with
    its arguments, even if the op is a view, and may have other strides than the op's.
    """

    function: Callable[..., object]


Strategy = OnParts | Composed
