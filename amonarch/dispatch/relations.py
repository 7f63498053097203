"""How the ranks' values relate after an op that each rank has run on its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from amonarch.dispatch.arguments import Template
from amonarch.dispatch.traits import Traits
from amonarch.handles.place import Place
from amonarch.handles.spread import Copies, Spread, joined
from amonarch.protocol.commands import Input


class Relations(NamedTuple):
    """`made` has a spread for each new tensor, and `written` for each input that is written.

    Along the mesh dimensions in `varying`, a random op draws different numbers.
    """

    made: list[Spread]
    written: dict[int, Spread]
    varying: tuple[str, ...]


def relate(
    place: Place, traits: Traits, template: Template, spreads: Sequence[Spread], outputs: int
) -> Relations:
    """For inputs of these `spreads`, of which only the ranks' own values count."""
    random = traits.draws(template.bound)
    writes = template.positions(traits.written(template.bound))
    everything = joined(spreads, place.equal)
    varying = zip(place.layout.names, everything, strict=True)
    dims = tuple(name for name, relation in varying if random and relation is Copies.DIFFER)
    if everything == place.equal:
        return Relations([everything] * outputs, dict.fromkeys(writes, everything), dims)

    ignored = set() if random else set(traits.overwrites)
    # `dropout` draws into an `empty_like`, which has to remember that the ranks differ.
    if traits.takes_only_shape and not random and "empty" not in traits.name:
        ignored.add("self")
    read = [at for at, name in enumerate(template.names) if name not in ignored]
    spread = joined((spreads[at] for at in read), place.equal)
    if not traits.itemwise:
        return Relations([spread] * outputs, dict.fromkeys(writes, spread), dims)

    # An optimizer's lists hold copies beside parameters that differ, and each stays what it is.
    lists = (value for value in template.bound.values() if isinstance(value, list))
    row_of = {
        item.position: row
        for items in lists
        for row, item in enumerate(items)
        if isinstance(item, Input)
    }
    shared = [spreads[at] for at in read if at not in row_of and at not in writes]
    rows = dict.fromkeys(row_of.values(), joined(shared, place.equal))
    for at in filter(row_of.__contains__, read):
        rows[row_of[at]] = joined((rows[row_of[at]], spreads[at]), place.equal)
    return Relations(
        [rows[made % len(rows)] for made in range(outputs)],
        {at: rows[row_of[at]] if at in row_of else spread for at in writes},
        dims,
    )
