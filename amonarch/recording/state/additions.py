"""Containers that a body adds to and never looks at. Each replay adds to them too."""

from __future__ import annotations

import collections
from typing import NamedTuple

from amonarch.recording.state.variables import alike, base_of, contents_of


class Addition(NamedTuple):
    """One call of `append`, `appendleft` or `add`. The `name` is the container's."""

    container: object
    name: str
    method: str
    value: object


def add(container: object, method: str, value: object) -> None:
    getattr(base_of(container), method)(container, value)


def are_all_that_changed(additions: list[Addition], before: tuple[object, ...]) -> bool:
    """They are to one container. Code that is not followed may have changed it too."""
    container = additions[0].container
    if isinstance(container, collections.deque):
        expected: object = collections.deque(before, container.maxlen)
    else:
        expected = base_of(container)(before)
    for addition in additions:
        add(expected, addition.method, addition.value)
    if isinstance(container, set):
        return expected == set(contents_of(container))
    return alike(contents_of(expected), contents_of(container))
