"""The active mesh, stream and block. One `ContextVar` holds them, so each task has its own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from amonarch.controller.backend import Backend
from amonarch.controller.sites import Site
from amonarch.protocol.commands import Variation

if TYPE_CHECKING:
    from amonarch.handles.capture import Capture, Step
    from amonarch.handles.mesh import Mesh


class Activation:
    """One `activate()`. It lives for as long as any task inherits it.

    `mock` is the mesh of `mock_cuda()`, which takes only the tensors that ask for a GPU.
    """

    def __init__(self, mesh: Mesh | None, mock: Mesh | None = None) -> None:
        self.mesh = mesh
        self.mock = mock


class StepWatch(Protocol):
    def around(self, controller: Backend, steps: Sequence[Step], site: Site) -> Sequence[Step]:
        """What to issue in place of `steps`."""


@dataclass(frozen=True, slots=True)
class Scope:
    activation: Activation | None = None
    stream: str = "main"
    variations: tuple[Variation, ...] = ()
    capture: Capture | None = None
    #: In a call of `backward()`, which makes the first gradients before autograd starts.
    backward: bool = False
    #: Whether that call wants only some of the gradients, as `autograd.grad` does.
    backward_selects: bool = False
    #: Whether code that backward runs, such as a recomputation, has activated its own.
    backward_chose_mesh: bool = False
    backward_chose_stream: bool = False
    watch: StepWatch | None = None
    #: The stream on which ops may skip `submit`, if any.
    direct: str | None = field(init=False)

    def __post_init__(self) -> None:
        is_plain = self.capture is None and self.watch is None
        object.__setattr__(self, "direct", self.stream if is_plain else None)


_scope = ContextVar("amonarch.scope", default=Scope())  # noqa: B039  (it is frozen)
current = _scope.get
default = Activation(None)


@contextlib.contextmanager
def changed(**fields: Any) -> Iterator[None]:
    # Not `reset(token)`: IPython may leave a block in another context than it entered it.
    previous = {name: getattr(current(), name) for name in fields}
    _scope.set(replace(current(), **fields))
    try:
        yield
    finally:
        _scope.set(replace(current(), **previous))


def update(**fields: Any) -> None:
    """For the rest of this task."""
    _scope.set(replace(current(), **fields))


def active_mesh() -> Mesh | None:
    """The mesh on which new tensors are made, or `None` if they are local."""
    return (current().activation or default).mesh


def mesh_for_factories() -> Mesh | None:
    activation = current().activation or default
    return activation.mesh or activation.mock


def forget_after_fork() -> None:
    _scope.set(Scope())
    default.mesh = None
