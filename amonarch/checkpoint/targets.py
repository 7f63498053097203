"""Matching the tensors of `into` with those of a checkpoint, before any is written."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from amonarch.checkpoint.leaves import any_meta, check_storable, identity
from amonarch.checkpoint.manifest import Manifest, StoredTensor
from amonarch.checkpoint.values import Path, check_depth, decode, show
from amonarch.errors import CheckpointError, LocalTensor, UsageError
from amonarch.handles.handle import Handle
from amonarch.handles.issue import check_access
from amonarch.shipping import trees


class Matched(NamedTuple):
    """The tensors to fill, and what optimizers have gained since the save."""

    targets: dict[Path, torch.Tensor]
    surplus_state: Sequence[tuple[dict[object, object], object]] = ()
    added_groups: Sequence[tuple[Path, object]] = ()
    models: Mapping[Path, Handle] = {}

    def roll_back_optimizers(self, loaded: object) -> None:
        for state, key in self.surplus_state:
            state.pop(key, None)
        for path, group in self.added_groups:  # `load_state_dict` wants them all
            _at(loaded, path).append(group)


def match(into: object, manifest: Manifest, may_add: bool) -> Matched:
    """With `may_add`, an empty dict or an optimizer's state stands for all that was saved in it."""
    saved = manifest.paths()
    targets: dict[Path, torch.Tensor] = {}
    growing: set[Path] = set()
    optimizers: dict[Path, Mapping[str, Any]] = {}
    for path, value in trees.places(into):
        check_depth(path, "into")
        if isinstance(value, torch.Tensor):
            targets[path] = value
        elif isinstance(value, Mapping) and not value:
            growing.add(path)
        elif _parameters_of(value) is not None:
            optimizers[path] = value
        elif hasattr(type(value), "state_dict") and not isinstance(value, Mapping | list | tuple):
            kind = type(value).__name__
            raise UsageError(f"{show(path, 'into')} is a {kind}; pass its state_dict()")
    surplus, added = [], []
    tree = decode(manifest.tree, lambda *_: None) if optimizers else None
    lazy: set[Path] = set()
    newer: set[Path] = set()
    for path, ours in optimizers.items():
        then, now = _parameters_of(theirs := _at(tree, path)), _parameters_of(ours) or []
        if then is not None and then == now[: len(then)]:
            for at in range(len(then), len(now)):
                newer.add((*path, "param_groups", at))
                added.append(((*path, "param_groups"), ours["param_groups"][at]))
            # It makes a parameter's state at its first gradient, so it may have more or less.
            lazy.add((*path, "state"))
            for number, state in ours["state"].items():
                kept = theirs["state"].get(number, ())
                surplus += [(state, key) for key in state if key not in kept]
    newer |= lazy
    targets = {p: t for p, t in targets.items() if p in saved or not _is_under(p, newer)}
    growing |= lazy
    for path in (path for path in saved if path not in targets):
        if not _is_under(path, growing):
            raise CheckpointError(
                f"the checkpoint has a tensor at {show(path)}, which is missing from `into`; give "
                "`into` the structure that was saved"
            )
        if not may_add:
            raise CheckpointError(
                f"the checkpoint has a tensor at {show(path)}, where `into` has an empty dict or "
                "an optimizer that has yet to make it. Pass a mesh too, to have such tensors made "
                "there, and give the result to load_state_dict()"
            )
    first_paths: dict[Hashable, Path] = {}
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
    return Matched(targets, surplus, added, _models(manifest, saved, targets, lazy))


def _models(
    manifest: Manifest, saved: dict[Path, int], targets: dict[Path, torch.Tensor], states: set[Path]
) -> dict[Path, Handle]:
    """For the state that optimizers have yet to make, the parameter that it is laid out like.

    A state dict does not lead to the parameters. But state was saved with its parameter's shape
    and spread, and those that are alike in both come in the order of the model.
    """
    alike: dict[StoredTensor, dict[int, Handle]] = {}
    for path, target in targets.items():
        if isinstance(target, Handle) and not _is_under(path, states):
            alike.setdefault(_kind(manifest.tensors[saved[path]]), {})[saved[path]] = target
    turns = {kind: itertools.cycle(some.values()) for kind, some in alike.items()}
    chosen: dict[tuple[Path, StoredTensor], Handle] = {}
    models = {}
    in_states = [path for path in saved if path[:-2] in states and type(path[-2]) is int]
    for path in sorted(in_states, key=lambda path: path[-2]):  # type: ignore[arg-type, return-value]
        if (kind := _kind(manifest.tensors[saved[path]])) in turns:
            if (path[:-1], kind) not in chosen:
                chosen[path[:-1], kind] = next(turns[kind])
            models[path] = chosen[path[:-1], kind]
    return models


def _kind(entry: StoredTensor) -> StoredTensor:
    return entry._replace(dtype=torch.uint8, data=b"")


def _at(tree: Any, path: Path) -> Any:
    try:
        return functools.reduce(operator.getitem, path, tree)
    except (LookupError, TypeError):
        return None


def _is_under(path: Path, roots: set[Path]) -> bool:
    return any(path[:length] in roots for length in range(len(path)))


def _parameters_of(value: object) -> list[object] | None:
    """Each group's parameters, if `value` is an optimizer's state dict."""
    match value:
        case {"state": dict(states), "param_groups": list(groups)}:
            if all(isinstance(part, dict) for part in (*states.values(), *groups)):
                return [group.get("params") for group in groups]
    return None


def _check(target: torch.Tensor, entry: StoredTensor, label: str) -> None:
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
