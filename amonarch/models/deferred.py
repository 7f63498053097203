"""Tensors with a recipe in place of values, on which a library can run its own conversions."""

from __future__ import annotations

from typing import Self, cast

import torch

from amonarch.errors import UsageError
from amonarch.models.recipes import Computed, Converted, Joined, Recipe, Strided, same_values
from amonarch.shipping import trees
from amonarch.torch_compat.dispatcher import Args, Kwargs, NoFunctionHooks
from amonarch.torch_compat.operators import OpOverload, schema_of
from amonarch.torch_compat.tensors import make_wrapper, storage_key

aten = torch.ops.aten


class Deferred(torch.Tensor):
    """It looks like a contiguous CPU tensor, and every op on it gives another."""

    recipe: Recipe

    def __new__(cls, recipe: Recipe) -> Self:
        tensor: Self = make_wrapper(cls, recipe.shape, dtype=recipe.dtype, device="cpu")
        tensor.recipe = recipe
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({self.recipe})"

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, function: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        with NoFunctionHooks():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        arguments = trees.replace((args, kwargs or {}), Deferred, lambda tensor: tensor.recipe)
        if op is aten.equal.default and all(isinstance(arg, Deferred) for arg in args):
            return same_values(*cast(list[Recipe], arguments[0]))
        if schema_of(op).is_mutable:
            # Such as a parametrized weight, which the library initialises to no effect.
            if isinstance(first := args[0], Deferred) and isinstance(first.recipe, Computed):
                first.recipe = Computed(first.recipe.shape, first.dtype, str(op), arguments, 0)
                return first
            raise UsageError(
                f"this model's code writes to a weight with {op} while it is being loaded. Load it "
                "with the library's own from_pretrained(), and give it to parallelize()"
            )
        blank_args, blank_kwargs = trees.replace((args, kwargs or {}), torch.Tensor, _blank)
        if "device" in blank_kwargs:
            blank_kwargs = {**blank_kwargs, "device": "meta"}
        results, skeleton = trees.extract(op(*blank_args, **blank_kwargs), torch.Tensor)
        recipes = (_recipe_of(op, arguments, blank_args[0], r, at) for at, r in enumerate(results))
        return skeleton.fill([Deferred(recipe) for recipe in recipes])


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _recipe_of(
    op: OpOverload, arguments: tuple[Args, Kwargs], blank: object, result: torch.Tensor, index: int
) -> Recipe:
    """`result` is what the op made of blank tensors, the first of which is `blank`."""
    shape, dtype, (first, *rest) = tuple(result.shape), result.dtype, arguments[0]
    if isinstance(first, Recipe) and isinstance(blank, torch.Tensor):
        if op in (aten.clone.default, aten._to_copy.default):
            return first if dtype == first.dtype else Converted(shape, dtype, first)
        if storage_key(result) == storage_key(blank) and dtype == first.dtype:
            if shape == first.shape and result.is_contiguous():
                return first
            return Strided(shape, dtype, first, result.stride(), int(result.storage_offset()))
    if op in (aten.cat.default, aten.stack.default) and isinstance(first, list):
        dim, parts = int(rest[0] if rest else 0) % len(shape), first  # type: ignore[call-overload]
        if all(isinstance(part, Recipe) for part in parts):
            if op is aten.stack.default:
                parts = [Deferred(part).unsqueeze(dim).recipe for part in parts]  # type: ignore[attr-defined]
            return Joined(shape, dtype, tuple(p for p in parts if len(p.shape) == len(shape)), dim)
    return Computed(shape, dtype, str(op), arguments, index)
