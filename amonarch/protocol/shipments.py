"""A function as it travels, with what a worker must bring up to date before it runs."""

from __future__ import annotations

from typing import NamedTuple


class Holder(NamedTuple):
    """What has variables: a module, or what `path` leads to in it, by attributes and dicts' keys.

    A `copied` one has gone by value, so a worker has only the copies that its objects kept: the
    globals of the module's functions, or with a `path`, the class that has that name and token.
    """

    module: str
    path: tuple[str, ...] = ()
    copied: bool = False


#: In place of a pickle: the variable was deleted, or its value cannot travel.
DELETED, WORKERS_OWN = b"", b"."


class Binding(NamedTuple):
    """A variable's pickled value. A change gives a new `version`, and aliases have the same one."""

    holder: Holder
    name: str
    version: int
    payload: bytes


class Shipment(NamedTuple):
    """`reloads` has each reloaded module with the number of its latest reload, in that order.

    `generators` are pickled, and fill the arguments' slots from the end. Those of a `recorded`
    call take in its seed, so that each replay draws anew.
    """

    function: bytes
    reloads: tuple[tuple[str, int], ...] = ()
    bindings: tuple[Binding, ...] = ()
    generators: tuple[bytes, ...] = ()
    recorded: bool = False
