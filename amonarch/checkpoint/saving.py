"""`save`: a snapshot on the tensors' own streams, and the rest in the background.

A tree may span streams, and meshes that are views of the same workers. Each part of a global tensor
is stored once, with no padding and no sum pending. Another program's `manifest.json` makes the save
fail. The leftovers of a failed save are removed first.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch

from amonarch.checkpoint import directory as disk
from amonarch.checkpoint import pending, shards, steps, values
from amonarch.checkpoint.leaves import check_storable, identity, one_controller
from amonarch.checkpoint.leaving import owe
from amonarch.checkpoint.manifest import NAME, Manifest, StoredTensor, shard_name
from amonarch.checkpoint.pieces import Partition, storable
from amonarch.checkpoint.tensor_files import bytes_of
from amonarch.controller.future import Future, combine
from amonarch.errors import RanksDisagree
from amonarch.handles.handle import Handle, meta_of, place_of, ref_of, spread_of, whole_meta_of
from amonarch.handles.issue import check_access
from amonarch.handles.mesh import Mesh, layout_of
from amonarch.handles.spread import Copies, Spread, is_own
from amonarch.protocol.geometry import Layout, coords_text
from amonarch.protocol.metadata import Meta
from amonarch.torch_compat.task_modes import local

_NOT_REPLICATED = "reduce() it first, or leave that dimension out of `replicated`"


def save(
    tree: object, directory: str | os.PathLike[str], *, replicated: str | Iterable[str] = ()
) -> Future[None]:
    """Saves the tree's values as they are at the call, while later work goes on. Returns a future.

    Any checkpoint in `directory` is replaced, even a damaged or newer one, and other files stay.
    Like `load`, it cannot be called inside `coalescing()` or `compile`.

    Args:
        tree: Besides tensors it may hold `None`, `bool`, `int`, `float`, `str`, `bytes`,
            `torch.dtype`, `list`, `tuple`, `dict`, `OrderedDict` and `Counter`, but not their
            subclasses. Plain values and local tensors are limited to 32 MiB in all, so `distribute`
            large tensors.
        directory: The controller and all workers must see it under this path. `~` is the
            controller's home.
        replicated: Mesh dimensions along which the ranks' own values are stored once. They must be
            equal bit for bit, or the save fails with `RanksDisagree`.
    """
    steps.refuse_in_block("save()")
    path = disk.resolve(directory)
    if os.path.isfile(path):
        raise FileExistsError(f"{path} is a file, and a checkpoint is a directory; name another")
    contents = _Contents([replicated] if isinstance(replicated, str) else list(replicated), tree)
    manifest, text = contents.manifest, contents.manifest.to_json()
    controller = one_controller(contents.meshes, "save()")
    with pending.issuing, torch.no_grad():
        earlier = pending.since_last_save(path, controller)
        # A tree of local values needs workers only to keep its turn.
        meshes = [*contents.meshes, *(place_of(other.tokens[0]).mesh for other in earlier)]
        if not meshes:
            disk.prepare(path, manifest.folder)
            disk.commit(path, manifest.folder, (), text)
            return combine([], lambda _: None)
        leader = steps.first_of(meshes[0])
        snapshots = [steps.snapshot([*some.values()]) for some in contents.meshes.values()]
        for token in (t for other in earlier for t in other.tokens):
            if place_of(token).controller is leader.controller:
                # The leader's stream waits for it. Nothing reads it, so its failure is not ours.
                steps.gather(token, leader)
        (prepared,) = steps.run(leader, _prepare, [steps.TOKEN], path, manifest.folder)
        parts, written = contents.parts(), []
        for mesh, part, snapshot in zip(contents.meshes, parts, snapshots, strict=True):
            row = steps.background(mesh)
            digests = Meta.contiguous((len(snapshot), shards.DIGEST_BYTES), torch.uint8, "cpu")
            args = (part, snapshot, steps.position(row), steps.spread(prepared, row))
            written += steps.run(row, _write, [digests], path, manifest.folder, *args)
        proofs = ([steps.gather(token, leader) for token in written], prepared)
        committed = steps.run(
            leader, _commit, [steps.TOKEN], path, manifest.folder, text, parts, *proofs
        )
        finished, outcome = steps.watch(committed, None), steps.watch([*written, *committed], None)
        pending.add(pending.Pending(path, committed, finished, manifest, outcome))
        leader.controller.will_write(os.path.join(path, NAME), text)
        return owe(leader.controller, path, contents.nbytes(), finished, outcome)


class MeshShare(NamedTuple):
    """One mesh's tensors by number: how its ranks hold them, and their paths.

    The copies of those that are `compared` are said to be equal, and may not be.
    """

    number: int
    layout: Layout
    tilings: dict[int, Partition]
    labels: list[str]
    compared: set[int]


class _Contents:
    """A checked tree, as a manifest and each mesh's tensors by number."""

    def __init__(self, replicated: list[str], tree: object) -> None:
        self.meshes: dict[Mesh, dict[int, Handle]] = {}
        self.manifest = Manifest(f"shards-{uuid.uuid4().hex}", replicated, [], [], None)
        self._numbers: dict[Hashable, int] = {}
        self._labels: list[str] = []
        self.manifest.tree = values.encode(tree, self._number)
        known = [*dict.fromkeys(name for mesh in self.meshes for name in mesh.names)]
        for name in replicated:
            if not isinstance(name, str) or (self.meshes and name not in known):
                raise ValueError(f"`replicated` names unknown dimension {name!r}; use {known}")

    def parts(self) -> list[MeshShare]:
        parts = []
        for at, (mesh, handles) in enumerate(self.meshes.items()):
            tilings = {number: self.manifest.tiling(number) for number in handles}
            compared = {n for n, h in handles.items() if self._replicated_axes(h)}
            labels = [self._labels[number] for number in handles]
            parts.append(MeshShare(at, layout_of(mesh), tilings, labels, compared))
        return parts

    def _replicated_axes(self, handle: Handle) -> list[int]:
        relations = enumerate(zip(place_of(handle).mesh.names, spread_of(handle), strict=True))
        return [at for at, (name, r) in relations if name in self.manifest.replicated and is_own(r)]

    def nbytes(self) -> int:
        """On all ranks together."""
        handles = ((mesh, handle) for mesh, some in self.meshes.items() for handle in some.values())
        return sum(mesh.size() * meta_of(handle).nbytes for mesh, handle in handles)

    def _number(self, tensor: torch.Tensor, path: values.Path) -> int:
        label = values.show(path)
        check_storable(tensor, label)
        number = self._numbers.setdefault(identity(tensor), len(self._labels))
        if number == len(self._labels):
            self._labels.append(label)
            self.manifest.tensors.append(self._entry(tensor, number, label))
        return number

    def _entry(self, tensor: torch.Tensor, number: int, label: str) -> StoredTensor:
        if not isinstance(tensor, Handle):
            with local():
                return StoredTensor(tensor.dtype, tuple(tensor.shape), data=bytes(bytes_of(tensor)))
        with torch.no_grad():
            check_access([tensor], [label])
        mesh, meta = place_of(tensor).mesh, whole_meta_of(tensor)
        if mesh not in self.meshes:
            self.manifest.meshes.append(mesh.sizes)
        self.meshes.setdefault(mesh, {})[number] = tensor
        spread = list(storable(spread_of(tensor)))
        for axis in self._replicated_axes(tensor):
            spread[axis] = Copies.EQUAL
        at, host = list(self.meshes).index(mesh), meta.device != mesh.device.type
        constant = storage.constant if (storage := ref_of(tensor).storage) else None
        with local():
            known = b"" if constant is None else bytes(bytes_of(constant))
        return StoredTensor(meta.dtype, meta.shape, at, host, known, tuple(spread))


# The rest runs on the workers.


def _prepare(directory: str, folder: str) -> list[torch.Tensor]:
    disk.prepare(directory, folder)
    return [steps.new_token()]


def _write(
    directory: str,
    folder: str,
    share: MeshShare,
    parts: list[torch.Tensor],
    position: torch.Tensor,
    _prepared: torch.Tensor,
) -> list[torch.Tensor]:
    """The first of the ranks that have a part writes it. All give digests of the compared ones."""
    here, owned, sums = int(position), {}, {}
    digests = torch.zeros(len(parts), shards.DIGEST_BYTES, dtype=torch.uint8, device="cpu")
    for row, ((number, tiling), part) in enumerate(zip(share.tilings.items(), parts, strict=True)):
        values = tiling.unpadded(part, here)
        if tiling.owner(here) == here:
            owned[number] = values
        if number in owned or number in share.compared:
            sums[number] = shards.checksums(values)
        if number in share.compared:
            digests[row] = shards.digest(sums[number])
    if owned:
        with disk.unless_swept(directory):
            shards.write(directory, f"{folder}/{shard_name(share.number, here)}", owned, sums)
    return [digests]


def _commit(
    directory: str,
    folder: str,
    text: bytes,
    parts: Sequence[MeshShare],
    digests: Sequence[torch.Tensor],
    _prepared: torch.Tensor,
) -> list[torch.Tensor]:
    files = set()
    for part, by_rank in zip(parts, digests, strict=True):
        check_replicas(part, by_rank, _NOT_REPLICATED)
        for tiling in {tiling.spread: tiling for tiling in part.tilings.values()}.values():
            files |= {shard_name(part.number, owner) for owner in tiling.owners({})}
    disk.commit(directory, folder, files, text)
    return [steps.new_token()]


def check_replicas(share: MeshShare, digests: torch.Tensor, remedy: str) -> None:
    """`digests` has each rank's, of each tensor."""

    def describe(position: int) -> str:
        rank = share.layout.ranks[position]
        return f"rank {rank} ({coords_text(share.layout.coords(rank))})"

    owners: dict[Spread, list[int]] = {}
    for row, (number, tiling) in enumerate(share.tilings.items()):
        if number not in share.compared:
            continue
        if tiling.spread not in owners:
            owners[tiling.spread] = [tiling.owner(at) for at in range(len(digests))]
        writers = owners[tiling.spread]
        for (position,) in (digests[:, row] != digests[writers, row]).any(1).nonzero().tolist():
            raise RanksDisagree(
                f"{share.labels[row]} was to be stored once, but it differs between "
                f"{describe(writers[position])} and {describe(position)}, so nothing was saved. "
                f"{remedy}"
            )
