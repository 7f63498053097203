"""The hidden draft of an export, as the workers fill it and rename its files into place."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from amonarch.checkpoint import directory as disk
from amonarch.checkpoint import shards, steps
from amonarch.checkpoint.saving import MeshShare, check_replicas
from amonarch.checkpoint.tensor_files import (
    Box,
    FileTensor,
    slabs,
    whole_box,
)
from amonarch.models import weights
from amonarch.models.recipes import Recipe

_SLAB_BYTES = 64 << 20


class Spot(NamedTuple):
    """Where in the draft a tensor goes."""

    path: str
    tensor: FileTensor

    def write(self, box: Box, values: torch.Tensor) -> None:
        with open(self.path, "r+b", buffering=0) as file:
            self.tensor.write(file.fileno(), box, values)


class Export(NamedTuple):
    """`spots` are by the number of a tensor. What is `converted` is made of some of those."""

    directory: str
    draft: str
    files: list[str]
    spots: dict[int, list[Spot]]
    converted: list[tuple[Recipe, Spot]]


def abandon(export: Export) -> None:
    """For a commit that never ran, because a step before it failed or a worker was lost.

    Whoever unlinks the scratch file owns the draft, so this never cuts a commit short.
    """
    with contextlib.suppress(OSError):
        os.unlink(export.files[0])
        shutil.rmtree(export.draft, ignore_errors=True)


@contextlib.contextmanager
def removed_on_failure(draft: str) -> Iterator[None]:
    """So that a failed export gives its space back."""
    try:
        yield
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise


def write(
    export: Export, share: MeshShare, parts: list[torch.Tensor], position: torch.Tensor
) -> list[torch.Tensor]:
    here = int(position)
    digests = torch.zeros(len(parts), shards.DIGEST_BYTES, dtype=torch.uint8, device="cpu")
    with _writing(export):
        for row, ((number, tiling), part) in enumerate(
            zip(share.tilings.items(), parts, strict=True)
        ):
            values = tiling.unpadded(part, here)
            if number in share.compared:
                digests[row] = shards.digest(shards.checksums(values))
            for spot in export.spots[number] if tiling.owner(here) == here else ():
                spot.write(tiling.box(here), values)
    return [digests]


def convert(
    export: Export, count: int, position: torch.Tensor, *_written: torch.Tensor
) -> list[torch.Tensor]:
    """Each of `count` ranks takes its share of the slabs."""
    work = [
        (recipe, spot, box)
        for recipe, spot in export.converted
        if spot.tensor.nbytes
        for box in slabs(whole_box(recipe.shape), _SLAB_BYTES // recipe.dtype.itemsize)
    ]
    with _writing(export):
        for recipe, spot, box in work[int(position) :: count]:
            spot.write(box, recipe.read(box))
    return [steps.new_token()]


@contextlib.contextmanager
def _writing(export: Export) -> Iterator[None]:
    try:
        with disk.unless_swept(export.directory):
            yield
            for path in export.files:
                disk.sync(path)
    except OSError:
        for path in export.files:  # gives the space back, and fails no other rank
            with contextlib.suppress(OSError):
                os.truncate(path, 0)
        raise


def commit(
    export: Export,
    shares: Sequence[MeshShare],
    digests: Sequence[torch.Tensor],
    *_converted: torch.Tensor,
) -> list[torch.Tensor]:
    directory, draft = export.directory, export.draft
    with removed_on_failure(draft), disk.unless_swept(directory):
        for share, by_rank in zip(shares, digests, strict=True):
            check_replicas(share, by_rank, "A folder holds one model: reduce_() it first")
        os.unlink(export.files[0])
        names = [
            os.path.relpath(os.path.join(folder, name), draft)
            for folder, _, files in os.walk(draft)
            for name in files
        ]
        for name in names:
            disk.sync(os.path.join(draft, name))
            os.makedirs(os.path.dirname(os.path.join(directory, name)), exist_ok=True)
        for name in sorted(names, key=lambda name: not name.endswith(".safetensors")):
            os.replace(os.path.join(draft, name), os.path.join(directory, name))
    for folder in {os.path.dirname(name) for name in names}:
        disk.sync(os.path.join(directory, folder))
    shutil.rmtree(draft, ignore_errors=True)
    if weights.FILE in names:
        _remove_old_shards(directory)
    return [steps.new_token()]


def _remove_old_shards(directory: str) -> None:
    """Readers prefer the single file, so this comes last and may fail."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        with open(index := os.path.join(directory, weights.INDEX), "rb") as file:
            names = set(json.load(file)["weight_map"].values())
        os.unlink(index)
        for name in names.intersection(os.listdir(directory)) - {weights.FILE}:
            if name.endswith(".safetensors"):
                os.unlink(os.path.join(directory, name))
