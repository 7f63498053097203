"""Pytrees of handles, some of which may be narrowed to a slice of their mesh."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic

import numpy
import torch
from typing_extensions import TypeVar

from amonarch.protocol.geometry import Layout
from amonarch.protocol.objects import fill, lift
from amonarch.protocol.torch_private import pytree
from amonarch.tensors.place import AnyHandle, Handle, OpaqueHandle, place_of

Tree = TypeVar("Tree", covariant=True, default=Any)

Rebuild = Callable[[Sequence[Any]], Any]

_LEAVES = (
    torch.Tensor,
    torch.Size,
    OpaqueHandle,
    int,
    float,
    str,
    bytes,
    type(None),
    numpy.ndarray,
)


class Selection(Generic[Tree]):
    """A tree whose handles count on `coords` of their meshes alone."""

    def __init__(self, tree: Tree, coords: Mapping[str, int | slice]) -> None:
        self._tree = tree
        self._coords = coords


def flatten(tree: Any) -> tuple[list[Any], list[Layout | None], Rebuild]:
    """The leaves, the ranks that count for each handle, and the way back to a tree."""
    if isinstance(tree, AnyHandle):
        return [tree], [place_of(tree).layout], _only
    if isinstance(tree, Selection):
        leaves, layouts, rebuild = flatten(tree._tree)
        sliced = {layout: layout.slice(tree._coords) for layout in set(layouts) if layout}
        return leaves, [sliced[layout] if layout else None for layout in layouts], rebuild
    leaves, spec = pytree.tree_flatten(tree, lambda node: type(node) is torch.Size)
    if spec.is_leaf() and not isinstance(tree, _LEAVES):
        return _flatten_object(tree)
    if all(isinstance(leaf, _LEAVES) for leaf in leaves):
        layouts = [
            place_of(leaf).layout if isinstance(leaf, AnyHandle) else None for leaf in leaves
        ]
        return leaves, layouts, lambda values: pytree.tree_unflatten(values, spec)
    parts = [flatten(leaf) for leaf in leaves]
    shapes = [(len(part[0]), part[2]) for part in parts]

    def rebuild_parts(values: Sequence[Any]) -> Any:
        rest = iter(values)
        subtrees = [build(list(itertools.islice(rest, count))) for count, build in shapes]
        return pytree.tree_unflatten(subtrees, spec)

    return (
        [leaf for part in parts for leaf in part[0]],
        [layout for part in parts for layout in part[1]],
        rebuild_parts,
    )


def _flatten_object(value: Any) -> tuple[list[Any], list[Layout | None], Rebuild]:
    """Any other object may hold handles too. It is rebuilt as a copy."""
    if isinstance(value, Iterator):
        raise TypeError(f"a {type(value).__name__} can be read only once; pass a list")
    with contextlib.suppress(Exception):
        skeleton, handles = lift(value, (Handle, OpaqueHandle))
        if handles:
            layouts: list[Layout | None] = [place_of(handle).layout for handle in handles]
            return handles, layouts, functools.partial(fill, skeleton)
    return [value], [None], _only


def _only(values: Sequence[Any]) -> Any:
    return values[0]


def leaf_names(positions: Sequence[int], count: int) -> list[str]:
    return ["the tensor"] if count == 1 else [f"leaf {position}" for position in positions]
