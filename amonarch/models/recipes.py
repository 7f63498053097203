"""Recipes for a tensor, from which each worker makes only the box that it holds."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from amonarch.checkpoint import steps
from amonarch.checkpoint.pieces import Partition
from amonarch.checkpoint.tensor_files import (
    Box,
    FileTensor,
    box_shape,
    cut,
    overlap,
    slabs,
    whole_box,
    within,
)
from amonarch.errors import CheckpointError
from amonarch.handles.handle import Handle
from amonarch.handles.place import Place
from amonarch.handles.spread import Spread
from amonarch.protocol.metadata import Meta
from amonarch.shipping import trees
from amonarch.shipping.op_names import find_op

#: Elements that are drawn from one seed.
BLOCK = 1 << 16


@dataclass(frozen=True, eq=False)
class Recipe:
    """Zeros, unless a subclass says otherwise."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self, box: Box) -> torch.Tensor:
        """A new tensor in host memory. `box` is not empty."""
        return torch.zeros(box_shape(box), dtype=self.dtype, device="cpu")

    def roots(self) -> list[Recipe]:
        """The recipes that it is made of in the end."""
        inputs = trees.find(vars(self), Recipe)
        return [root for recipe in inputs for root in recipe.roots()] or [self]


@dataclass(frozen=True, eq=False)
class InFile(Recipe):
    """`modified` is the file's time when its header was read."""

    path: str
    start: int
    modified: int | None = None

    def read(self, box: Box) -> torch.Tensor:
        try:
            with open(self.path, "rb", buffering=0) as file:
                if self.modified in (None, os.fstat(file.fileno()).st_mtime_ns):
                    return FileTensor(self.dtype, self.shape, self.start).read(file.fileno(), box)
        except (FileNotFoundError, EOFError):
            pass
        raise CheckpointError(
            f"{self.path} is missing here, or has changed since the controller checked it. Every "
            "worker must see the same file under that path"
        )


@dataclass(frozen=True, eq=False)
class Converted(Recipe):
    """In another dtype."""

    recipe: Recipe

    def read(self, box: Box) -> torch.Tensor:
        return self.recipe.read(box).to(self.dtype)


@dataclass(frozen=True, eq=False)
class Joined(Recipe):
    """As by `torch.cat`."""

    recipes: tuple[Recipe, ...]
    dim: int

    def read(self, box: Box) -> torch.Tensor:
        out, start = torch.empty(box_shape(box), dtype=self.dtype, device="cpu"), 0
        for recipe in self.recipes:
            held = list(whole_box(recipe.shape))
            held[self.dim] = range(start, start := start + recipe.shape[self.dim])
            if all(common := overlap(box, tuple(held))):
                cut(out, within(common, box)).copy_(recipe.read(within(common, tuple(held))))
        return out


@dataclass(frozen=True, eq=False)
class Strided(Recipe):
    """A view of a row-major recipe."""

    recipe: Recipe
    stride: tuple[int, ...]
    offset: int

    def read(self, box: Box) -> torch.Tensor:
        shape, base = box_shape(box), self.recipe.shape
        if not base:
            return self.recipe.read(()).expand(shape)
        steps = Meta.contiguous(base, self.dtype, "cpu").stride
        first = self.offset + sum(s.start * n for s, n in zip(box, self.stride, strict=True))
        corner = [first // step % length for step, length in zip(steps, base, strict=True)]
        # Most views go along the recipe's own dimensions, and then a box of it is enough.
        ends, moves = [at + 1 for at in corner], []
        for length, stride in zip(shape, self.stride, strict=True):
            dim = next((dim for dim, step in enumerate(steps) if stride % step == 0), 0)
            moves.append((dim, stride // steps[dim]))
            ends[dim] += (length - 1) * moves[-1][1]
        if all(end <= length for end, length in zip(ends, base, strict=True)):
            values = _packed(self.recipe.read(tuple(map(range, corner, ends))))
            inner = Meta.contiguous(values.shape, self.dtype, "cpu").stride
            return values.as_strided(shape, [inner[dim] * step for dim, step in moves])
        last = first + sum((n - 1) * stride for n, stride in zip(shape, self.stride, strict=True))
        rows = range(corner[0], last // steps[0] + 1)
        values = _packed(self.recipe.read((rows, *whole_box(base[1:]))))
        return values.as_strided(shape, self.stride, first - rows.start * steps[0])


@dataclass(frozen=True, eq=False)
class Computed(Recipe):
    """Result `index` of any other op, for which a worker needs the whole of each recipe."""

    op: str
    arguments: tuple[Sequence[object], Mapping[str, object]]
    index: int

    def read(self, box: Box) -> torch.Tensor:
        args, kwargs = trees.replace(self.arguments, Recipe, whole_of)
        return cut(trees.find(find_op(self.op)(*args, **kwargs), torch.Tensor)[self.index], box)


@dataclass(frozen=True, eq=False)
class Drawn(Recipe):
    """Filled by a random op. Each block has its own seed, so it is the same in whichever part."""

    op: str
    arguments: tuple[Sequence[object], Mapping[str, object]]
    seed: int

    def read(self, box: Box) -> torch.Tensor:
        out = torch.empty(box_shape(box), dtype=self.dtype, device="cpu")
        (args, kwargs), generator = self.arguments, torch.Generator()
        for number, block in enumerate(slabs(whole_box(self.shape), BLOCK)):
            if all(common := overlap(box, block)):
                values = torch.empty(box_shape(block), dtype=self.dtype, device="cpu")
                find_op(self.op)(
                    values, *args, **kwargs, generator=generator.manual_seed(self.seed + number)
                )
                cut(out, within(common, box)).copy_(cut(values, within(common, block)))
        return out


def whole_of(recipe: Recipe) -> torch.Tensor:
    if not math.prod(recipe.shape):
        return torch.empty(recipe.shape, dtype=recipe.dtype, device="cpu")
    return recipe.read(whole_box(recipe.shape))


def same_values(a: Recipe, b: Recipe) -> bool:
    """Compared here, a little at a time."""
    if a is b or a.shape != b.shape or not math.prod(a.shape):
        return a.shape == b.shape
    return all(torch.equal(a.read(box), b.read(box)) for box in slabs(whole_box(a.shape), BLOCK))


def make(place: Place, recipes: Sequence[Recipe], spreads: Sequence[Spread]) -> list[Handle]:
    """A global tensor for each recipe, on the mesh's device."""
    if not recipes:
        return []
    sizes, device = place.layout.sizes, place.mesh.device.type
    work = [
        (r, Partition(r.shape, spread, sizes)) for r, spread in zip(recipes, spreads, strict=True)
    ]
    results = [
        steps.signature_of(place, partition, recipe.dtype, device) for recipe, partition in work
    ]
    return steps.run(place, _read_weights, results, work, device, steps.position(place))


def _read_weights(
    work: list[tuple[Recipe, Partition]], device: str, position: torch.Tensor
) -> list[torch.Tensor]:
    """Runs on the workers."""
    parts = []
    for recipe, partition in work:
        box = partition.box(int(position))
        if all(box) and box_shape(box) == partition.part_shape:
            part = _packed(recipe.read(box))
        else:
            part = partition.new_part(recipe.dtype, int(position))
            if all(box):
                partition.unpadded(part, int(position)).copy_(recipe.read(box))
        parts.append(part.to(device))
    return parts


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    """Row-major, in memory that has nothing else."""
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
