"""The one walker of trees: it finds the leaves in Python values, and makes copies with others.

A tree is any nesting of containers, dataclasses and other Python objects. It may share parts or
contain itself, and a copy then does too. Objects are read and made without running their classes'
code, so a copy has all that the original had, whatever its `__init__` or `__getstate__` would do.
"""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from amonarch.shipping.anatomy import NATIVES, Anatomy, anatomy_of

T = TypeVar("T")
Leaf = TypeVar("Leaf")

Kinds = type[Leaf] | tuple[type[Leaf], ...]


def find(
    tree: object, kinds: Kinds[Leaf], *, closed: Kinds[object] = (), objects: bool = True
) -> list[Leaf]:
    """The instances of `kinds` in a tree, each once, from left to right.

    Neither they nor instances of `closed` are looked into. Without `objects`, only containers,
    dataclasses and namespaces are.
    """
    walk = _Walk(tree, kinds, closed, objects)
    return [walk.values[at] for at in walk.holes]


def extract(
    tree: object,
    kinds: Kinds[Leaf],
    *,
    closed: Kinds[object] = (),
    objects: bool = True,
    apart: bool = False,
) -> tuple[list[Leaf], Skeleton]:
    """What `find` gives, and the rest of the tree as it is now.

    With `apart`, a leaf comes once more for each place that only plain containers lead to. What an
    object shares, such as a module's tied parameters, still comes once.
    """
    walk = _Walk(tree, kinds, closed, objects, apart)
    if bystanders := walk.bystanders():
        walk = _Walk(tree, kinds, closed, objects, apart, bystanders)
    return [walk.values[at] for at in walk.holes], Skeleton(walk)


def extract_new(
    tree: object, kinds: Kinds[Leaf], old: Container[int]
) -> tuple[list[Leaf], Skeleton]:
    """Like `extract`, but a copy shares the objects whose ids are in `old`, and no others."""
    walk = _Walk(tree, kinds, (), objects=True, skipped=old)
    return [walk.values[at] for at in walk.holes], Skeleton(walk)


def replace(tree: T, kinds: Kinds[Leaf], function: Callable[[Leaf], object]) -> T:
    """A copy of the tree with `function` applied to each leaf, once."""
    leaves, skeleton = extract(tree, kinds)
    copy: T = skeleton.fill([function(leaf) for leaf in leaves])
    return copy


def places(tree: object) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each value that keys and indices lead to, with those, parents first and from left to right.

    A value is opened only after it has been yielded. A tree that contains itself has no end.
    """
    unvisited: list[tuple[tuple[Any, ...], object]] = [((), tree)]
    while unvisited:
        path, value = unvisited.pop()
        yield path, value
        if isinstance(value, Mapping | list | tuple):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            unvisited += reversed([((*path, key), item) for key, item in items])


def refuse_iterators(tree: object, skeleton: Skeleton) -> None:
    """Nobody can see the leaves in a generator without using it up."""
    if any(hasattr(kind, "__next__") for kind in set(map(type, skeleton.constants))):
        for iterator in find(tree, Iterator, objects=False):  # type: ignore[type-abstract]
            raise TypeError(f"a {type(iterator).__name__} can be read only once; pass a list")


class Skeleton:
    """A tree without its leaves, which it does not keep alive.

    `constants` has the values that are neither leaves nor copied, keys included, with `None` in
    the other places. Two trees with equal `structure()` and `constants` differ in leaves alone.
    `apart` has the numbers of the leaves that were taken apart, in order.
    """

    def __init__(self, walk: _Walk) -> None:
        self._holes = walk.holes
        self.apart = walk.apart
        self._nodes = _in_building_order(walk.nodes) if walk.shares else walk.nodes
        self.constants = list(walk.values)
        for at in walk.holes:
            self.constants[at] = None
        for node in walk.nodes:
            self.constants[node.at] = None

    def structure(self) -> Hashable:
        nodes = [(node.anatomy.kind, node.names, *node.children) for node in self._nodes]
        return *self._holes, *nodes

    def fill(self, leaves: Sequence[object]) -> Any:
        """A new tree. Containers, modules and what held a leaf are copies; the rest is shared."""
        values = list(self.constants)
        for at, leaf in zip(self._holes, leaves, strict=True):
            values[at] = leaf
        for at, anatomy, _, _ in self._nodes:
            if anatomy.native.empty is not None:
                values[at] = anatomy.native.empty(anatomy.kind)
        for at, anatomy, names, children in self._nodes:
            values[at] = anatomy.build(values[at], names, [values[child] for child in children])
        return values[0]

    def align(self, other: Skeleton) -> list[tuple[int, int]] | None:
        """The numbers of the leaves that are in the same places, or `None` if the trees differ."""
        our_holes, their_holes = ({at: n for n, at in enumerate(s._holes)} for s in (self, other))
        our_nodes, their_nodes = ({node.at: node for node in s._nodes} for s in (self, other))
        pairs, unvisited, seen = [], [(0, 0)], set()
        while unvisited:
            a, b = pair = unvisited.pop()
            if pair in seen:
                continue
            seen.add(pair)
            if a in our_holes and b in their_holes:
                pairs.append((our_holes[a], their_holes[b]))
            elif a in our_nodes and b in their_nodes:
                if self._outline(our_nodes[a]) != other._outline(their_nodes[b]):
                    return None
                unvisited += zip(our_nodes[a].children, their_nodes[b].children, strict=True)
            elif a in our_holes or a in our_nodes or b in their_holes or b in their_nodes:
                return None
        return sorted(pairs)

    def _outline(self, node: _Node) -> object:
        items = node.children[: len(node.children) - len(node.names)]
        keys = items[len(items) % 2 :: 2] if issubclass(node.anatomy.kind, Mapping) else ()
        return node.anatomy.kind, node.names, len(items), [self.constants[at] for at in keys]


class _Node(NamedTuple):
    """A value that was opened. Its children are its items, and then its attributes `names`."""

    at: int
    anatomy: Anatomy
    names: tuple[object, ...]
    children: list[int]


_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


class _Walk:
    """Numbers the values of a tree. `holes` are the leaves' numbers; `nodes` has children first."""

    def __init__(
        self,
        tree: object,
        kinds: Kinds[object],
        closed: Kinds[object],
        objects: bool,
        apart: bool = False,
        skipped: Container[int] = (),
    ) -> None:
        self.values: list[Any] = []
        self.holes: list[int] = []
        self.apart: list[int] = []
        self.nodes: list[_Node] = []
        self.shares = False
        values, numbers = self.values, dict[int, int]()
        unfinished: list[tuple[Iterator[object], list[int], _Node, int]] = []
        rest: Iterator[object] = iter((tree,))
        siblings: list[int] = []
        # The unfinished nodes that only plain containers lead to, and the place above the root.
        plain = {-1} if apart else set()
        while True:
            for value in rest:
                at = len(values)
                kind: type = type(value)
                is_leaf, is_apart = issubclass(kind, kinds), len(plain) > len(unfinished)
                is_numbered = kind not in _ATOMS and not (is_leaf and is_apart)
                if is_numbered and (first := numbers.setdefault(id(value), at)) != at:
                    siblings.append(first)
                    self.shares = True
                    if first in plain:  # a cycle has no end of places
                        plain.clear()
                    continue
                siblings.append(at)
                values.append(value)
                if is_leaf:
                    if is_apart:
                        self.apart.append(len(self.holes))
                    self.holes.append(at)
                elif is_numbered and (anatomy := anatomy_of(kind)) is not None:  # type: ignore[arg-type]
                    if issubclass(kind, closed) or id(value) in skipped:
                        continue
                    if objects or anatomy.is_container:
                        names, children = anatomy.open(value)
                        if is_apart and (kind in NATIVES or (anatomy.is_container and not names)):
                            plain.add(at)
                        node = _Node(at, anatomy, names, [])
                        unfinished.append((rest, siblings, node, len(self.holes)))
                        rest, siblings = iter(children), node.children
                        break
            else:
                if not unfinished:
                    return
                rest, siblings, node, holes_before = unfinished.pop()
                self.nodes.append(node)
                if node.at in plain and len(self.holes) > holes_before:
                    del numbers[id(values[node.at])]  # to be walked again in its next place
                plain.discard(node.at)

    def bystanders(self) -> set[int]:
        """The ids of the objects that need no copy, as no leaf can be reached from them."""
        idle = {node.at for node in self.nodes if not node.anatomy.always_copied}
        if not idle:
            return idle
        parents = defaultdict(list)
        for node in self.nodes:
            for child in node.children:
                parents[child].append(node.at)
        holders = list(self.holes)
        for at in holders:
            holders += parents.pop(at, ())
        return {id(self.values[at]) for at in idle.difference(holders)}


def _in_building_order(nodes: list[_Node]) -> list[_Node]:
    """In a cycle, a node may come before a tuple that it holds, which has no empty form."""
    unmade = {node.at for node in nodes if node.anatomy.native.empty is None}
    ordered, late, needs = [], {}, {}
    for node in nodes:
        if missing := unmade.intersection(node.children):
            late[node.at], needs[node.at] = node, missing
        else:
            ordered.append(node)
            unmade.discard(node.at)
    if late:
        order = graphlib.TopologicalSorter(needs).static_order()
        ordered += [late[at] for at in order if at in late]
    return ordered
