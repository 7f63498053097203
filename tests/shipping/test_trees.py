"""The tree walker, with no workers."""

import collections
import dataclasses
import enum
import functools
import logging
import sys
import threading
import types
import weakref

import pytest
import torch

from amonarch.shipping import trees


class Leaf:
    def __init__(self, number):
        self.number = number


def doubled(tree):
    return trees.replace(tree, Leaf, lambda leaf: Leaf(2 * leaf.number))


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    unset: int = dataclasses.field(init=False, repr=False)


class Plain:
    def __init__(self, x):
        self.x, self.lock = x, threading.Lock()

    def get(self):
        return self.x


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class ReadOnly(dict):
    __getattr__ = dict.__getitem__
    __setitem__ = None


class Tagged(list):
    def __init__(self, first, tag):
        super().__init__([first])
        self.tag = tag


Point = collections.namedtuple("Point", "x y")

HOLDERS = {
    "tuple": (lambda x: (1, x), lambda t: t[1]),
    "namedtuple": (lambda x: Point(x, 1), lambda t: t.x),
    "struct sequence": (lambda x: torch.return_types.max((x, 1)), lambda t: t.values),
    "list subclass": (lambda x: Tagged(x, x), lambda t: t[0] is t.tag and t.tag),
    "deque": (lambda x: collections.deque([x], 3), lambda t: t.maxlen == 3 and t[0]),
    "set": (lambda x: {x}, lambda t: next(iter(t))),
    "frozenset": (lambda x: frozenset([x]), lambda t: next(iter(t))),
    "key": (lambda x: {x: 1}, lambda t: next(iter(t))),
    "OrderedDict": (lambda x: collections.OrderedDict(b=1, a=x), lambda t: [*t.values()][1]),
    "defaultdict": (lambda x: collections.defaultdict(int, a=x), lambda t: t[0] or t["a"]),
    "UserDict": (lambda x: collections.UserDict(a=x), lambda t: t["a"]),
    "ChainMap": (lambda x: collections.ChainMap({}, {"a": x}), lambda t: t["a"]),
    "proxy": (lambda x: types.MappingProxyType({"a": x}), lambda t: t["a"]),
    "own __dict__": (lambda x: Attributes(a=x), lambda t: vars(t) is t and t.a),
    "read-only dict": (lambda x: ReadOnly(a=x), lambda t: t.a),
    "dataclass": (Frozen, lambda t: not hasattr(t, "unset") and t.x),
    "namespace": (lambda x: types.SimpleNamespace(a=x), lambda t: t.a),
    "object": (Plain, lambda t: t.x),
    "method": (lambda x: Plain(x).get, lambda t: t()),
    "partial": (lambda x: functools.partial(Point, 1, y=x), lambda t: t().y),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_copy_has_the_new_leaves_and_the_original_keeps_its_own(name):
    make, read = HOLDERS[name]
    tree = make(leaf := Leaf(3))
    (copy,) = doubled([tree])
    assert trees.find(tree, Leaf) == [leaf]
    assert type(copy) is type(tree) and read(copy).number == 6 and read(tree) is leaf


def test_leaves_come_once_each_from_left_to_right():
    a, b, c = map(Leaf, range(3))
    assert trees.find([{"z": a, "a": [b, a]}, {1: c}.values()], Leaf) == [a, b, c]
    assert trees.find([Plain(a), Frozen(b), Point(c, 1)], Leaf, objects=False) == [b, c]
    assert trees.find([Plain(a), Frozen(b)], Leaf, closed=Frozen) == [a]


def test_what_holds_no_leaf_is_shared_unless_it_is_a_container():
    choice = enum.Enum("Choice", {"A": Leaf(1)}).A
    kept = [Plain([1]), Frozen(2), logging.getLogger(), choice, torch.Size([1]), len, Leaf]
    history = [1.0]
    _, skeleton = trees.extract([Leaf(1), history, *kept], Leaf)
    history.append(2.0)
    copy = skeleton.fill([None])
    assert copy[1] == [1.0] and all(a is b for a, b in zip(copy[2:], kept, strict=True))


def test_a_skeleton_does_not_keep_its_leaves_alive():
    leaves, skeleton = trees.extract([Plain(Leaf(1)), Plain(2)], Leaf)
    gone = weakref.ref(leaves.pop())
    assert gone() is None and skeleton.fill([5])[0].x == 5


def test_cycles_are_copied_as_cycles():
    inner = [Leaf(1)]
    outer = (inner, Plain(None))
    inner += [((outer,),), inner]
    outer[1].x = outer
    copy = doubled(outer)
    assert copy[0][0].number == 2 and copy[0][2] is copy[0] is not inner
    assert copy[0][1][0][0] is copy is copy[1].x


def test_depth_and_sharing_cost_no_more_than_the_size():
    tree = Leaf(1)
    for level in range(20_000):
        tree = (tree, tree) if level % 2 else [tree, tree]
    copy = doubled(tree)
    assert trees.extract(tree, Leaf)[1].align(trees.extract(copy, Leaf)[1]) == [(0, 0)]
    for _ in range(20_000):
        shared = copy[0] is copy[1]
        assert shared
        copy = copy[0]
    assert copy.number == 2


def test_trees_are_compared_by_their_structure():
    def skeleton(tree):
        return trees.extract(tree, Leaf)[1]

    a, b = Leaf(1), Leaf(2)
    assert skeleton([a, a, 1]).align(skeleton([a, b, 2])) == [(0, 0), (0, 1)]
    for other in ({"y": a, "x": b}, {"x": a, "y": [b]}, {"x": a, "y": 1}, {"x": a}, [a, b]):
        assert skeleton({"x": a, "y": b}).align(skeleton(other)) is None
    assert len({skeleton(t).structure() for t in ([a, b], [b, a], [a, a], (a, b), [a, 1])}) == 4


def test_apart_each_place_in_plain_containers_has_a_leaf_of_its_own():
    a = Leaf(1)
    row, cycle = [a], [a]
    cycle.append(cycle)
    tree = [a, Point(a, {"k": a}), row, row, Plain([a, a]), Tagged(a, a), cycle]
    leaves, skeleton = trees.extract(tree, Leaf, apart=True)
    copy = skeleton.fill(range(len(leaves)))
    assert copy[:4] == [0, (1, {"k": 2}), [3], [4]]
    assert copy[4].x == [5, 5] == [copy[5][0], copy[5].tag] and copy[6][1] is copy[6]


def test_places_come_with_their_keys_parents_first():
    tree = {"a": [1, (2,)], 3: collections.UserDict(b="text")}
    paths = [(), ("a",), ("a", 0), ("a", 1), ("a", 1, 0), (3,), (3, "b")]
    expected = [(path, functools.reduce(lambda at, key: at[key], path, tree)) for path in paths]
    assert list(trees.places(tree)) == expected


@pytest.mark.parametrize(
    "value", [torch.float32, torch.strided, torch.channels_last, iter([]), {}.keys(), sys.flags]
)
def test_a_new_object_that_python_cannot_make_is_shared(value):
    _, skeleton = trees.extract_new([Leaf(1), value], Leaf, old=())
    assert skeleton.fill([None])[1] is value
