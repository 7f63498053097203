"""Finding the weights in safetensors files, and matching them with a model's tensors."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping

import torch

from amonarch.checkpoint.tensor_files import read_header
from amonarch.errors import CheckpointError
from amonarch.models.recipes import Converted, InFile, Recipe, same_values

FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def read_weights(path: str | os.PathLike[str]) -> dict[str, Recipe]:
    """Those of a file, an index or a folder. Only headers are read."""
    path = os.path.abspath(os.path.expanduser(os.fsdecode(path)))
    if os.path.isdir(path):
        names = sorted(os.listdir(path))
        for ending in (FILE, INDEX, ".safetensors.index.json", ".safetensors"):
            found = [ending] if ending in names else [n for n in names if n.endswith(ending)]
            if len(found) == 1:
                return read_weights(os.path.join(path, found[0]))
        raise FileNotFoundError(
            f"{path} has no {FILE} and no {INDEX}; give the path of a safetensors file or an "
            "index. Read a checkpoint of amonarch.save() with amonarch.load()"
        )
    if not os.path.exists(path):
        raise FileNotFoundError(f"there are no weights at {path}; check the path")
    if not path.endswith(".json"):
        return _read_file(path)
    return read_index(path, lambda name: os.path.join(os.path.dirname(path), name))


def read_index(path: str, locate: Callable[[str], str]) -> dict[str, Recipe]:
    """`locate` gives the path of a file that the index names."""
    try:
        with open(path, "rb") as file:
            names = {key: os.fspath(name) for key, name in json.load(file)["weight_map"].items()}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise CheckpointError(
            f"the index {path} is truncated or corrupt ({error!r:.200}); fetch it again"
        ) from None
    files = {name: _read_file(locate(name)) for name in dict.fromkeys(names.values())}
    if lacking := [f"{key} (in {name})" for key, name in names.items() if key not in files[name]]:
        raise CheckpointError(f"the index {path} names weights that are missing: {listed(lacking)}")
    unlisted = {key: recipe for recipes in files.values() for key, recipe in recipes.items()}
    return unlisted | {key: files[name][key] for key, name in names.items()}


def _read_file(path: str) -> dict[str, Recipe]:
    if not os.path.isfile(path):  # opening a FIFO would wait forever
        raise CheckpointError(f"the file of weights {path} is missing; fetch it again")
    with open(path, "rb", buffering=0) as file:
        modified = os.fstat(file.fileno()).st_mtime_ns
        try:
            tensors, _ = read_header(file.fileno())
        except ValueError as error:
            raise CheckpointError(
                f"{path} is truncated, corrupt or not a safetensors file ({error!s:.200}); fetch "
                "it again, or convert it"
            ) from None
    return {key: InFile(t.shape, t.dtype, path, t.start, modified) for key, t in tensors.items()}


def match_weights(
    state: Mapping[str, torch.Tensor], weights: Mapping[str, Recipe], where: object
) -> dict[int, Recipe]:
    """By the id of each tensor of a state dict. One name is enough for a tied tensor."""
    present = {id(tensor) for key, tensor in state.items() if key in weights}
    shared = [(key, tuple(state[key].shape), weights[key].shape) for key in state if key in weights]
    refuse_misfit(
        f"the weights in {where}",
        missing=[key for key, tensor in state.items() if id(tensor) not in present],
        extra=[key for key in weights if key not in state],
        misshapen=[(key, theirs, ours) for key, ours, theirs in shared if ours != theirs],
    )
    first_keys: dict[int, str] = {}
    for key, _, _ in shared:
        first = first_keys.setdefault(id(state[key]), key)
        if first != key and not same_values(weights[first], weights[key]):
            raise CheckpointError(
                f"the model ties {key} to {first}, but they differ in {where}; load them untied"
            )
    return {at: _as(weights[key], state[key].dtype) for at, key in first_keys.items()}


def _as(recipe: Recipe, dtype: torch.dtype) -> Recipe:
    return recipe if recipe.dtype == dtype else Converted(recipe.shape, dtype, recipe)


def refuse_misfit(
    what: str,
    missing: Iterable[str],
    extra: Iterable[str],
    misshapen: Iterable[tuple[str, Iterable[int], Iterable[int]]],
    remedy: str = "Check that they belong to this model and its configuration",
) -> None:
    """`misshapen` has each name with the shape that was given, and the one that the model has."""
    shapes = [
        f"{k} is {tuple(given)} where the model has {tuple(own)}" for k, given, own in misshapen
    ]
    faults = {"missing": list(missing), "extra": list(extra), "misshapen": shapes}
    if found := [f"{kind}: {listed(names)}" for kind, names in faults.items() if names]:
        raise CheckpointError(f"{what} do not fit the model ({'; '.join(found)}). {remedy}")


def listed(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
