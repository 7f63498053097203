"""When a replay lets go of each value, on a worker and in the simulator."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence


def deaths(named: Sequence[Iterable[int]], kept: Container[int]) -> list[list[int]]:
    """For each step, given the slots that it reads or makes: those that nothing needs after it.

    `kept` has the slots that outlive the replay: its results, and all that comes from outside.
    """
    last = {slot: step for step, slots in enumerate(named) for slot in slots}
    dying: list[list[int]] = [[] for _ in named]
    for slot, step in last.items():
        if slot not in kept:
            dying[step].append(slot)
    return dying
