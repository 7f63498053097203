"""A user's generator between two of its items."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Generator, Iterator
from typing import Never

from amonarch.errors import UsageError
from amonarch.torch_compat.task_modes import CarriedModes
from amonarch.worker import rng


class Suspended:
    """It keeps the modes and the random state that it had, while other work uses the thread."""

    def __init__(
        self, name: str, iterator: object, seed: int, device: str, states: rng.States
    ) -> None:
        self.generator: Generator[object, Never, object] | None = None
        if not isinstance(iterator, Iterator):
            raise UsageError(
                f"iterate() is for a function that yields, and {name} returned a "
                f"{type(iterator).__name__}; use call_on_shard_and_fetch()"
            )
        self.generator = iterator if inspect.isgenerator(iterator) else (x for x in iterator)
        self._randomness = seed, device, states
        self._modes = CarriedModes()

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        with rng.seeded_function(*self._randomness), self._modes.worn():
            yield

    def __del__(self) -> None:
        """If a failure kept it from being closed, its `with` blocks still end in its own modes."""
        if self.generator is not None:
            with self._modes.worn():
                self.generator = None
            self._modes.discard()
