"""A stream as a plain value: its name."""

from __future__ import annotations

import weakref
from typing import Self, cast

_by_name: weakref.WeakValueDictionary[str, NamedStream] = weakref.WeakValueDictionary()


class NamedStream:
    """A `Stream`, less what it does with tensors."""

    name: str

    def __new__(cls, name: str) -> Self:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a stream's name must be a non-empty string, not {name!r}")
        stream = super().__new__(cls)
        stream.name = name
        return cast(Self, _by_name.setdefault(name, stream))

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.name,)

    # Two threads that make one name at once may each get an object.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, NamedStream) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"


def is_held(name: str) -> bool:
    """Whether the program still has the `Stream`, and so is likely to use it again."""
    return name in _by_name
