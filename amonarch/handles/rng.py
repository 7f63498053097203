"""Seeds for random commands. They come from the controller's generator, so `torch.manual_seed`,
`fork_rng` and `checkpoint` work as they are.

A seed has 63 bits, so two ops do not share one, and streams cannot race for a generator. At least
the last 32,768 seeds are remembered with their `vary_rng`, for a checkpoint's recomputation. One
that may need an older seed's is refused.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Mapping
from contextvars import ContextVar

import torch

from amonarch.errors import UsageError
from amonarch.handles import scope
from amonarch.handles.capture import open_capture
from amonarch.handles.issue import in_backward
from amonarch.handles.spread import Copies, Spread
from amonarch.protocol.commands import Seed, Variation
from amonarch.protocol.geometry import Layout
from amonarch.torch_compat.lineage import is_older_than, next_node_number
from amonarch.torch_compat.task_modes import local

_REMEMBERED = 1 << 15

Variations = tuple[Variation, ...]


class _ForwardSeeds:
    """A checkpoint's recomputation draws its forward's seeds again, perhaps outside `vary_rng`."""

    def __init__(self) -> None:
        self._latest: dict[int, Variations] = {}
        self._older: dict[int, Variations] = {}
        self._forgotten: set[Variations] = set()
        # The thread and its next node's number, at the end of the older and the forgotten seeds.
        self._older_until = self._forgotten_until = (0, 0)

    def note(self, value: int, variations: Variations) -> None:
        self._latest[value] = variations
        if len(self._latest) >= _REMEMBERED:
            self._forgotten |= set(self._older.values())
            self._older, self._latest = self._latest, {}
            now = threading.get_ident(), next_node_number()
            self._forgotten_until, self._older_until = self._older_until, now

    def known(self, values: Iterable[int]) -> list[Seed]:
        found = ((value, self._latest.get(value, self._older.get(value))) for value in values)
        return [(value, variations) for value, variations in found if variations is not None]

    def in_backward(self, value: int, active: Variations) -> Variations:
        for _, variations in self.known([value]):
            return variations
        thread, number = self._forgotten_until
        if self._forgotten - {active} and thread == threading.get_ident() and is_older_than(number):
            raise UsageError(
                f"backward draws random numbers for a forward that ran over {_REMEMBERED:,} random "
                "ops ago, and amonarch no longer knows which vary_rng() that was in. Call "
                "backward() sooner, or do not checkpoint that part"
            )
        return active  # a new draw, as in a hook


forward_seeds = _ForwardSeeds()

#: Set while backward runs eagerly through a recorded forward. A recomputation then draws the
#: recording's seeds, for each of which this has the one that the forward's replay used.
replayed_seeds = ContextVar[Mapping[int, int] | None]("amonarch.replayed_seeds", default=None)


def draw_values(count: int, generator: torch.Generator | None) -> list[int]:
    """The same as `count` single draws."""
    with local():
        device = "cpu" if generator is None else generator.device
        values = torch.empty(count, dtype=torch.int64, device=device).random_(generator=generator)
        return values.tolist()


def draw_seed(generator: torch.Generator | None = None) -> Seed:
    if (capture := open_capture()) is not None:
        capture.drawing_from(generator or torch.default_generator)
    (value,) = draw_values(1, generator)
    variations = scope.current().variations
    if in_backward():
        replayed = replayed_seeds.get() or {}
        return replayed.get(value, value), forward_seeds.in_backward(value, variations)
    forward_seeds.note(value, variations)
    return value, variations


@functools.lru_cache(maxsize=256)
def spread_of_draws(layout: Layout, variations: tuple[Variation, ...]) -> Spread:
    """How the numbers relate that the ranks of `layout` draw under these variations."""

    def position(rank: int) -> list[int]:
        return [v.layout.position(rank, v.dims) for v in variations if rank in v.layout.ranks]

    def varies(name: str) -> bool:
        if all(variation.layout == layout for variation in variations):
            return layout.size([name]) > 1 and any(name in v.dims for v in variations)
        return any(position(r) != position(layout.group(r, (name,))[0]) for r in layout.ranks)

    return tuple(Copies.DIFFER if varies(name) else Copies.EQUAL for name in layout.names)


def varied(seed: Seed, variation: Variation) -> Seed:
    """A seed under which the ranks along `variation` draw differently, whatever else varies."""
    layout, dims = variation
    spread = spread_of_draws(layout, seed[1])
    if all(v.layout == layout for v in seed[1]) and all(
        spread[layout.axis(name)] is Copies.DIFFER for name in dims
    ):
        return seed
    return seed[0], (*seed[1], variation)
