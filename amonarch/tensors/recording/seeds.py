"""Which of a recording's seeds are fresh draws, so that a replay draws what eager code would."""

from __future__ import annotations

import secrets
from typing import NamedTuple

import torch

from amonarch.errors import UsageError
from amonarch.tensors.rng import draw_values


class Draws(NamedTuple):
    """A replay takes `number` seeds from `generator`.

    If the function reseeds it, `state` follows. Under `fork_rng`, the draws are `undone`.
    """

    generator: torch.Generator
    number: int
    state: torch.Tensor | None
    undone: bool

    def take(self) -> list[int]:
        state = self.generator.get_state() if self.undone else self.state
        values = draw_values(self.number, self.generator)
        if state is not None:
            self.generator.set_state(state)
        return values


class _Watched:
    def __init__(self, generator: torch.Generator) -> None:
        self.before = generator.get_state()
        self.calls = 0
        # A seed that no program uses, so that its own `manual_seed` shows.
        self.marker = secrets.randbits(62)
        generator.manual_seed(self.marker)


class SeedTracer:
    def __init__(self) -> None:
        self._watched = {torch.default_generator: _Watched(torch.default_generator)}

    def drawing_from(self, generator: torch.Generator) -> None:
        if generator not in self._watched:
            self._watched[generator] = _Watched(generator)
        self._watched[generator].calls += 1

    def finish(self, name: str, used: set[int]) -> tuple[list[Draws], dict[int, int]]:
        """The draws of one replay, and where among them each of the `used` seeds is, if at all."""
        draws: list[Draws] = []
        positions: dict[int, int] = {}
        for generator, watched in self._watched.items():
            after, reseeded = generator.get_state(), generator.initial_seed() != watched.marker
            fresh = draw_values(watched.calls, generator.manual_seed(watched.marker))
            count = max((at + 1 for at, value in enumerate(fresh) if value in used), default=0)
            undone = torch.equal(generator.manual_seed(watched.marker).get_state(), after)
            draw_values(count, generator)
            if not (reseeded or undone or torch.equal(generator.get_state(), after)):
                raise UsageError(
                    f"{name} draws random numbers on the controller, which every replay would "
                    "repeat; draw them inside mesh.activate(), or pass them as an argument"
                )
            start = sum(earlier.number for earlier in draws)
            positions |= {value: start + at for at, value in enumerate(fresh[:count])}
            if count or reseeded:
                draws.append(Draws(generator, count, after if reseeded else None, undone))
        return draws, positions

    def restore(self) -> None:
        for generator, watched in self._watched.items():
            generator.set_state(watched.before)
