"""Matching the tensors of `into` with those of a checkpoint, before any is written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from amonarch.checkpoint.leaves import any_meta, check_storable, identity
from amonarch.checkpoint.manifest import Entry, Manifest
from amonarch.checkpoint.values import Path, check_depth, show
from amonarch.errors import CheckpointError, LocalTensor, UsageError
from amonarch.tensors.issue import check_access
from amonarch.tensors.place import Handle


def match(into: Any, manifest: Manifest, may_add: bool) -> dict[Path, torch.Tensor]:
    """The tensors to fill. With `may_add`, an empty dict stands for all that was saved in it."""
    saved = manifest.paths()
    targets: dict[Path, torch.Tensor] = {}
    empty: set[Path] = set()
    _collect(into, (), targets, empty)
    for path in (path for path in saved if path not in targets):
        if not any(path[:length] in empty for length in range(len(path))):
            raise CheckpointError(
                f"the checkpoint has a tensor at {show(path)}, which is missing from `into`; give "
                "`into` the structure that was saved"
            )
        if not may_add:
            raise CheckpointError(
                f"the checkpoint has a tensor at {show(path)}, where `into` has an empty dict, as "
                "a new optimizer does. Pass a mesh too, to have such tensors made there, and give "
                "the result to load_state_dict()"
            )
    first_paths: dict[Any, Path] = {}
    for path, target in targets.items():
        label = show(path, "into")
        if path not in saved:
            raise CheckpointError(
                f"{label} is a tensor that is missing from the checkpoint; give `into` the "
                "structure that was saved"
            )
        _check(target, manifest.tensors[saved[path]], label)
        first = first_paths.setdefault(identity(target), path)
        if saved[first] != saved[path]:
            raise CheckpointError(
                f"{label} is tied to {show(first, 'into')}, but they were saved as two tensors; "
                "load them untied"
            )
    return targets


def tensors_in(into: Any) -> list[torch.Tensor]:
    targets: dict[Path, torch.Tensor] = {}
    _collect(into, (), targets, set())
    return list(targets.values())


def _collect(value: Any, path: Path, targets: dict[Path, torch.Tensor], empty: set[Path]) -> None:
    check_depth(path, "into")
    if isinstance(value, torch.Tensor):
        targets[path] = value
    elif isinstance(value, Mapping):
        if not value:
            empty.add(path)
        for key, item in value.items():
            _collect(item, (*path, key), targets, empty)
    elif isinstance(value, list | tuple):
        for at, item in enumerate(value):
            _collect(item, (*path, at), targets, empty)
    elif hasattr(type(value), "state_dict"):
        raise UsageError(f"{show(path, 'into')} is a {type(value).__name__}; pass its state_dict()")


def _check(target: torch.Tensor, entry: Entry, label: str) -> None:
    check_storable(target, label)
    meta = any_meta(target)
    for what, ours, saved in (
        ("shape", meta.shape, entry.shape),
        ("dtype", meta.dtype, entry.dtype),
    ):
        if ours != saved:
            raise CheckpointError(
                f"{label} has {what} {ours}, but was saved with {what} {saved}; load without "
                "`into`, and convert it"
            )
    if meta.numel and any(n > 1 and not s for n, s in zip(meta.shape, meta.stride, strict=True)):
        raise UsageError(f"{label} is expanded, so it cannot be written; clone() it first")
    if isinstance(target, Handle):
        check_access([target], [label], [0])
    elif entry.mesh is not None:
        raise LocalTensor(f"{label} is local, but was saved from a mesh; distribute() it first")
