"""Which of a recording's seeds are fresh draws, so that a replay draws what eager code would."""

from __future__ import annotations

import secrets
from typing import NamedTuple

import torch

from amonarch.errors import UsageError
from amonarch.handles.rng import draw_values
from amonarch.torch_compat.tensors import generator_key


class Draws(NamedTuple):
    """A replay takes `number` seeds from `generator`.

    If the function reseeds it, `state` follows. Under `fork_rng`, only `kept` of them count.
    """

    generator: torch.Generator
    number: int
    state: torch.Tensor | None
    kept: int

    def take(self) -> list[int]:
        values = draw_values(self.kept, self.generator)
        state = self.state
        if self.number > self.kept:
            state = self.generator.get_state() if state is None else state
            values += draw_values(self.number - self.kept, self.generator)
        if state is not None:
            self.generator.set_state(state)
        return values


class _Watched:
    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator
        self.before = generator.get_state()
        self.calls = 0
        # A seed that no program uses, so that its own `manual_seed` shows.
        self.marker = secrets.randbits(62)
        generator.manual_seed(self.marker)


class SeedTracer:
    def __init__(self) -> None:
        self._watched: dict[int, _Watched] = {}
        self.watch(torch.default_generator)

    def watch(self, generator: torch.Generator) -> None:
        if generator_key(generator) not in self._watched:
            self._watched[generator_key(generator)] = _Watched(generator)

    def drawing_from(self, generator: torch.Generator) -> None:
        # Of one that was not watched, there is no telling whether the body has just seeded it.
        if generator_key(generator) not in self._watched:
            raise UsageError(
                "a compiled function draws from a Generator that it makes, or reaches indirectly; "
                "make the Generator outside, and pass it as an argument"
            )
        self._watched[generator_key(generator)].calls += 1

    def finish(self, name: str, used: set[int]) -> tuple[list[Draws], dict[int, int]]:
        """The draws of one replay, and where among them each of the `used` seeds is, if at all."""
        draws: list[Draws] = []
        positions: dict[int, int] = {}
        for watched in self._watched.values():
            generator = watched.generator
            after, reseeded = generator.get_state(), generator.initial_seed() != watched.marker
            fresh = draw_values(watched.calls, generator.manual_seed(watched.marker))
            count = max((at + 1 for at, value in enumerate(fresh) if value in used), default=0)
            kept = count if reseeded else _draws_until(generator, watched.marker, after, count)
            if kept is None:
                raise UsageError(
                    f"{name} draws random numbers on the controller, which every replay would "
                    "repeat; draw them inside mesh.activate(), or pass them as an argument"
                )
            start = sum(earlier.number for earlier in draws)
            positions |= {value: start + at for at, value in enumerate(fresh[:count])}
            if count or reseeded:
                draws.append(Draws(generator, count, after if reseeded else None, kept))
        return draws, positions

    def restore(self) -> None:
        for watched in self._watched.values():
            watched.generator.set_state(watched.before)


def _draws_until(
    generator: torch.Generator, seed: int, state: torch.Tensor, most: int
) -> int | None:
    generator.manual_seed(seed)
    for count in range(most + 1):
        if torch.equal(generator.get_state(), state):
            return count
        draw_values(1, generator)
    return None
