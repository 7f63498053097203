"""The one walker of trees: it finds the leaves in Python values, and makes copies with others.

A tree is any nesting of containers, dataclasses and other Python objects. It may share parts or
contain itself, and a copy then does too. Objects are read and made without running their classes'
code, so a copy has all that the original had, whatever its `__init__` or `__getstate__` would do.
"""

from __future__ import annotations

import dataclasses
import functools
import graphlib
import types
from collections import OrderedDict, UserList, defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import nn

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
    anatomy: _Anatomy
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
                elif is_numbered and (anatomy := _anatomy_of(kind)) is not None:  # type: ignore[arg-type]
                    if issubclass(kind, closed) or id(value) in skipped:
                        continue
                    if objects or anatomy.is_container:
                        names, children = anatomy.open(value)
                        if is_apart and (kind in _NATIVES or (anatomy.is_container and not names)):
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


class _Native(NamedTuple):
    """How to read and write the items of a built-in type, and so of its subclasses.

    `write` fills what `empty` made. For an immutable type, it takes the class and makes the value.
    """

    read: Callable[[Any], list[object]]
    write: Callable[[Any, list[Any]], object]
    empty: Callable[[Any], object] | None = None


def _read_mapping(base: Any, mapping: object) -> list[object]:
    return [part for item in base.items(mapping) for part in item]


def _write_mapping(base: Any, mapping: object, items: list[object]) -> None:
    for at in range(0, len(items), 2):
        base.__setitem__(mapping, items[at], items[at + 1])


def _write_defaultdict(mapping: Any, items: list[Any]) -> None:
    defaultdict.__init__(mapping, items[0])
    _write_mapping(dict, mapping, items[1:])


def _as_dict(items: list[T]) -> dict[T, T]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _mapping(base: Any) -> _Native:
    read, write = functools.partial(_read_mapping, base), functools.partial(_write_mapping, base)
    return _Native(read, write, base.__new__)


_NATIVES: dict[type, _Native] = {
    tuple: _Native(lambda value: [*tuple.__iter__(value)], tuple.__new__),
    frozenset: _Native(lambda value: [*frozenset.__iter__(value)], frozenset.__new__),
    list: _Native(list.copy, list.extend, list.__new__),
    set: _Native(lambda value: [*set.__iter__(value)], set.update, set.__new__),
    dict: _mapping(dict),
    OrderedDict: _mapping(OrderedDict),
    defaultdict: _Native(
        lambda value: [value.default_factory, *_read_mapping(dict, value)],
        _write_defaultdict,
        defaultdict.__new__,
    ),
    deque: _Native(
        lambda value: [value.maxlen, *deque.__iter__(value)],
        lambda value, items: deque.__init__(value, items[1:], items[0]),
        deque.__new__,
    ),
    types.MappingProxyType: _Native(
        functools.partial(_read_mapping, types.MappingProxyType),
        lambda kind, items: kind(_as_dict(items)),
    ),
    # A view has no life without its dict, so its copy is a list.
    **{
        type(view): _Native(list, lambda _, items: items)
        for mapping in (dict[int, int](), OrderedDict[int, int]())
        for view in (mapping.values(), mapping.items())
    },
}
_STRUCT_SEQUENCE = _Native(list, lambda kind, items: kind(items))  # such as `torch.max` returns
_OBJECTS: dict[type, _Native] = {
    object: _Native(lambda _: [], lambda *_: None, object.__new__),
    types.SimpleNamespace: _Native(lambda _: [], lambda *_: None, types.SimpleNamespace.__new__),
    types.MethodType: _Native(
        lambda method: [method.__func__, method.__self__], lambda kind, items: kind(*items)
    ),
    functools.partial: _Native(
        lambda call: [call.func, len(call.args), *call.args, *_read_mapping(dict, call.keywords)],
        lambda kind, items: functools.partial.__new__(
            kind, items[0], *items[2 : 2 + items[1]], **_as_dict(items[2 + items[1] :])
        ),
    ),
}

# Their objects are parts of the running process. A copy would be of no use, and all is reachable.
_MACHINERY = frozenset(
    {"amonarch", "asyncio", "concurrent", "enum", "logging", "multiprocessing", "queue"}
    | {"threading", "trio", "weakref"}
)


class _Anatomy:
    """Where the instances of one class keep other values: as items, in slots and in `__dict__`."""

    def __init__(self, kind: type, native: _Native, is_collection: bool) -> None:
        self.kind = kind
        self.native = native
        self.always_copied = is_collection or issubclass(kind, nn.Module)
        self.is_container = (
            is_collection
            or dataclasses.is_dataclass(kind)
            or issubclass(kind, Mapping | UserList | types.SimpleNamespace)
        )
        self._has_dict = bool(kind.__dictoffset__)
        self._slots = [
            member
            for base in kind.__mro__
            if "__slots__" in vars(base)
            for member in vars(base).values()
            if isinstance(member, types.MemberDescriptorType)
        ]

    def open(self, value: object) -> tuple[tuple[object, ...], list[object]]:
        children = self.native.read(value)
        if not (self._has_dict or self._slots):
            return (), children
        attributes = object.__getattribute__(value, "__dict__") if self._has_dict else {}
        # Some dicts are their own `__dict__`, so that their keys are attributes.
        found: dict[object, object] = (
            {_OWN_DICT: value} if attributes is value else dict(attributes)
        )
        for slot in self._slots:
            try:
                found[slot] = slot.__get__(value)
            except AttributeError:
                continue
        return tuple(found), [*children, *found.values()]

    def build(self, value: object, names: tuple[object, ...], children: list[object]) -> object:
        count = len(children) - len(names)
        if self.native.empty is None:
            value = self.native.write(self.kind, children[:count])
        else:
            self.native.write(value, children[:count])
        for name, child in zip(names, children[count:], strict=True):
            if name is _OWN_DICT:
                object.__setattr__(value, "__dict__", child)
            elif isinstance(name, types.MemberDescriptorType):
                name.__set__(value, child)
            else:
                object.__getattribute__(value, "__dict__")[name] = child
        return value


_OWN_DICT = object()


@functools.lru_cache(maxsize=1024)
def _anatomy_of(kind: type) -> _Anatomy | None:
    """`None` for a class whose instances are never opened."""
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    if packages & _MACHINERY and not issubclass(kind, nn.Module):
        # Such as a module's table of parameters under `fsdp`. Its copy is a plain dict.
        return _anatomy_of(dict) if issubclass(kind, dict) and "amonarch" in packages else None
    for base in kind.__mro__:
        if base in _NATIVES:
            return _Anatomy(kind, _NATIVES[base], True)
        if base in _OBJECTS:
            return _Anatomy(kind, _OBJECTS[base], False)
        if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType):
            break  # written in C, with state that we cannot see
    is_struct = issubclass(kind, tuple) and hasattr(kind, "n_sequence_fields")
    return _Anatomy(kind, _STRUCT_SEQUENCE, False) if is_struct else None
