"""Seeds for random commands. They come from the controller's generator, so `torch.manual_seed`,
`fork_rng` and `checkpoint` work as they are."""

from __future__ import annotations

import torch

from amonarch.handles import scope
from amonarch.handles.caches import remember
from amonarch.handles.capture import open_capture
from amonarch.handles.issue import in_backward
from amonarch.protocol.commands import Seed, Variation
from amonarch.torch_compat.task_modes import local

_REMEMBERED = 1 << 16

# A checkpoint's recomputation draws its forward's seeds again, perhaps outside `vary_rng`.
_forward_variations: dict[int, tuple[Variation, ...]] = {}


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
        return value, _forward_variations.get(value, variations)
    remember(_forward_variations, value, variations, _REMEMBERED)
    return value, variations
