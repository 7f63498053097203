"""The handles in a tree, some of which may be narrowed to a slice of their mesh."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic

import torch
from torch import nn
from typing_extensions import TypeVar

from amonarch.handles.handle import AnyHandle, Handle, OpaqueHandle, place_of
from amonarch.handles.place import Place
from amonarch.protocol.geometry import Layout
from amonarch.shipping import trees
from amonarch.torch_compat.autograd import under_transforms

Tree = TypeVar("Tree", covariant=True, default=Any)

Rebuild = Callable[[Sequence[object]], Any]


class Selection(Generic[Tree]):
    """A tree whose handles count on `coords` of their meshes alone."""

    def __init__(self, tree: Tree, coords: Mapping[str, int | slice]) -> None:
        self._tree = tree
        self._coords = coords


LEAVES = (torch.Tensor, OpaqueHandle, Selection)


def flatten(tree: object, wrapped: bool = False) -> tuple[list[Any], list[Layout | None], Rebuild]:
    """The tensors and handles, the ranks that count for each handle, and the way back to a tree.

    With `wrapped`, a tensor of `torch.func` that wraps a handle counts as one.
    """
    if isinstance(tree, AnyHandle):
        return [tree], [place_of(tree).layout], _only
    if isinstance(tree, torch.Tensor):
        inner = under_transforms(tree) if wrapped else tree
        return [tree], [place_of(inner).layout if isinstance(inner, Handle) else None], _only
    if isinstance(tree, Selection):
        leaves, layouts, rebuild = flatten(tree._tree, wrapped)
        sliced = {layout: layout.slice(tree._coords) for layout in set(layouts) if layout}
        return leaves, [sliced[layout] if layout else None for layout in layouts], rebuild
    found: list[Any]
    found, skeleton = trees.extract(tree, LEAVES, apart=True)
    trees.refuse_iterators(tree, skeleton)
    parameters = _parameters_of_modules(tree, found, set(skeleton.apart))
    if not parameters and all(isinstance(leaf, AnyHandle) for leaf in found):
        return found, [place_of(leaf).layout for leaf in found], skeleton.fill
    parts = [flatten(leaf, wrapped) for leaf in found]
    builders = [(len(leaves), rebuild) for leaves, _, rebuild in parts]

    def rebuild_parts(values: Sequence[object]) -> object:
        rest = iter(values)
        built = [build(list(itertools.islice(rest, count))) for count, build in builders]
        for position, requires_grad in parameters:
            built[position] = nn.Parameter(built[position], requires_grad)
        return skeleton.fill(built)

    return (
        [leaf for part in parts for leaf in part[0]],
        [layout for part in parts for layout in part[1]],
        rebuild_parts,
    )


def _parameters_of_modules(
    tree: object, leaves: Sequence[object], apart: set[int]
) -> list[tuple[int, bool]]:
    """These stay parameters in a copy of their module."""
    held = [
        (at, p) for at, p in enumerate(leaves) if at not in apart and isinstance(p, nn.Parameter)
    ]
    modules = trees.find(tree, nn.Module) if held else ()
    owned = {id(p) for module in modules for p in module.parameters()}
    return [(at, p.requires_grad) for at, p in held if id(p) in owned]


def by_place(
    handles: Sequence[AnyHandle], layouts: Sequence[Layout | None]
) -> dict[tuple[Place, Layout], list[int]]:
    """The positions of the handles that one command can take. Those with no layout are local."""
    groups: dict[tuple[Place, Layout], list[int]] = {}
    for position, (handle, layout) in enumerate(zip(handles, layouts, strict=True)):
        if layout is not None:
            groups.setdefault((place_of(handle), layout), []).append(position)
    return groups


def spans(layout: Layout, selected: Layout, dim: str) -> bool:
    """Whether a slice of a mesh has all its coordinates along `dim`, in their order."""
    if dim not in selected.names:
        return layout.size([dim]) == 1
    first = selected.ranks[0]
    return selected.group(first, (dim,)) == layout.group(first, (dim,))


def _only(values: Sequence[object]) -> object:
    return values[0]


def leaf_names(positions: Sequence[int], count: int) -> list[str]:
    return ["the tensor"] if count == 1 else [f"leaf {position}" for position in positions]
