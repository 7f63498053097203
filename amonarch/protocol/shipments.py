"""A function as it travels, with what a worker must bring up to date before it runs."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import NamedTuple


class Holder(NamedTuple):
    """Where paths start: at a module, or at the value that came with the version `parcel`.

    A `copied` one has gone by value, so a worker has only the copies that its objects kept: the
    globals of the module's functions, or the class that has this `token`.
    """

    module: str
    parcel: int = 0
    copied: bool = False
    token: str = ""


#: In place of a pickle: the entry was deleted, or it goes back to what the worker had in it.
DELETED, WORKERS_OWN = b"", b"."

#: A holder, and the pickled keys that lead from it to an object, whatever has been bound since.
Address = tuple[Holder, bytes]


class Binding(NamedTuple):
    """The value that the controller gave to a variable, or to an entry or attribute inside one.

    Each change has a higher `number`. Aliases have the same `version` of the value. `shared` are
    the objects in it that the worker has from its own imports. A change that was `made_by` the
    import of another module is not needed where that import has run too.
    """

    holder: Holder
    path: bytes
    variable: str
    number: int
    version: int
    payload: bytes
    shared: tuple[Address, ...] = ()
    made_by: str = ""

    @property
    def address(self) -> Address:
        return self.holder, self.path


class Reading(NamedTuple):
    """The variables that a call could read. There may be thousands, so `names` is one string.

    `changed` has the number of the latest change in each, if there was any.
    """

    holder: Holder
    names: str
    changed: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, holder: Holder, names: Set[str], latest: Mapping[str, int]) -> Reading:
        changed = tuple(item for item in latest.items() if item[0] in names)
        return cls(holder, "".join(f"{name}\0" for name in sorted(names)), changed)

    def variables(self) -> dict[str, int]:
        """Each with the number of the latest change in it, or 0."""
        return dict.fromkeys(self.names.split("\0")[:-1], 0) | dict(self.changed)


class Prelude(NamedTuple):
    """When the controller imported this module, the modules that it `uses` had these changes."""

    holder: Holder
    uses: frozenset[str]
    bindings: tuple[Binding, ...]


class Shipment(NamedTuple):
    """`reloads` has each reloaded module with the number of its latest reload, in that order.

    `generators` are pickled, and fill the arguments' slots from the end. Those of a `recorded`
    call take in its seed, so that each replay draws anew.
    """

    function: bytes
    reloads: tuple[tuple[str, int], ...] = ()
    bindings: tuple[Prelude | Reading | Binding, ...] = ()
    generators: tuple[bytes, ...] = ()
    recorded: bool = False
