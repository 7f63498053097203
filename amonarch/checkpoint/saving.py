"""`save`: a snapshot on the tensors' own streams, and the rest in the background."""

from __future__ import annotations

import os
import uuid
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from amonarch.checkpoint import directory as disk
from amonarch.checkpoint import pending, shards, steps, values
from amonarch.checkpoint.leaves import check_storable, identity, one_controller
from amonarch.checkpoint.leaving import owe
from amonarch.checkpoint.manifest import NAME, Manifest, StoredTensor
from amonarch.controller.future import Future, combine
from amonarch.errors import RanksDisagree
from amonarch.handles import scope
from amonarch.handles.handle import Handle, meta_of, place_of
from amonarch.handles.issue import check_access
from amonarch.handles.mesh import Mesh, place_on
from amonarch.handles.place import Place
from amonarch.protocol.geometry import Layout, coords_text
from amonarch.protocol.metadata import Meta
from amonarch.torch_compat.task_modes import local


def save(
    tree: object, directory: str | os.PathLike[str], *, replicated: str | Iterable[str] = ()
) -> Future[None]:
    """Saves the tree's values as they are at this point of the program, while later work goes on.

    The checkpoint in `directory` is replaced in one step once every worker has written its part,
    even if the future is not awaited or an exception leaves the mesh's block. Along the mesh
    dimensions named in `replicated`, values are checked equal and stored once.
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
        snapshots = [_snapshot(mesh, handles) for mesh, handles in contents.meshes.items()]
        for token in (t for other in earlier for t in other.tokens):
            if place_of(token).controller is leader.controller:
                # The leader's stream waits for it. Nothing reads it, so its failure is not ours.
                steps.gather(token, leader)
        (prepared,) = steps.run(leader, _prepare, [steps.TOKEN], path, manifest.folder)
        parts, written = contents.parts(), []
        for mesh, part, snapshot in zip(contents.meshes, parts, snapshots, strict=True):
            row = steps.background(mesh)
            digests = Meta.contiguous((len(snapshot), shards.DIGEST_BYTES), torch.uint8, "cpu")
            args = (part.files, snapshot, steps.position(row), steps.spread(prepared, row))
            written += steps.run(row, _write, [digests], path, manifest.folder, *args)
        proofs = ([steps.gather(token, leader) for token in written], prepared)
        committed = steps.run(
            leader, _commit, [steps.TOKEN], path, manifest.folder, text, parts, *proofs
        )
        finished, outcome = steps.watch(committed, None), steps.watch([*written, *committed], None)
        pending.add(pending.Pending(path, committed, finished, manifest, outcome))
        leader.controller.will_write(os.path.join(path, NAME), text)
        return owe(leader.controller, path, contents.nbytes(), finished, outcome)


class _MeshShare(NamedTuple):
    """One mesh's share: the file for each rank, and the path of each tensor."""

    layout: Layout
    files: list[str]
    labels: list[str]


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

    def parts(self) -> list[_MeshShare]:
        parts = []
        for at, (mesh, numbers) in enumerate(self.meshes.items()):
            layout, labels = place_on(mesh, steps.STREAM).layout, [self._labels[n] for n in numbers]
            parts.append(_MeshShare(layout, self.manifest.files(at, layout), labels))
        return parts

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
                return StoredTensor(
                    tensor.dtype, tuple(tensor.shape), data=bytes(shards.bytes_of(tensor))
                )
        with torch.no_grad():
            check_access([tensor], [label])
        mesh, meta = place_of(tensor).mesh, meta_of(tensor)
        if mesh not in self.meshes:
            sizes, replicated = mesh.sizes.items(), self.manifest.replicated
            self.manifest.meshes.append({name: n for name, n in sizes if name not in replicated})
        self.meshes.setdefault(mesh, {})[number] = tensor
        host = meta.device != mesh.device.type
        return StoredTensor(meta.dtype, meta.shape, list(self.meshes).index(mesh), host)


def _snapshot(mesh: Mesh, handles: dict[int, Handle]) -> dict[int, Handle]:
    """Copies in host memory, since a device may have no room to hold its state twice."""
    by_place: dict[Place, list[int]] = {}
    for number, handle in handles.items():
        by_place.setdefault(place_of(handle), []).append(number)
    copies: dict[int, Handle] = {}
    for place, numbers in by_place.items():
        with scope.changed(stream=place.stream_name):
            on_host: list[Any] = [handles[number].cpu() for number in numbers]
        copies.update(zip(numbers, steps.hand_over(on_host, steps.background(mesh)), strict=True))
    return {number: copies[number] for number in handles}


# The rest runs on the workers.


def _prepare(directory: str, folder: str) -> list[torch.Tensor]:
    disk.prepare(directory, folder)
    return [steps.new_token()]


def _write(
    directory: str,
    folder: str,
    files: list[str],
    tensors: dict[int, torch.Tensor],
    position: torch.Tensor,
    _prepared: torch.Tensor,
) -> list[torch.Tensor]:
    """The first rank of those that share a file writes it. All give their digests."""
    digests = {number: shards.digest(tensor) for number, tensor in tensors.items()}
    name = files[int(position)]
    if files.index(name) == int(position):
        with disk.unless_swept(directory):
            shards.write(directory, f"{folder}/{name}", tensors, digests)
    return [torch.tensor([list(digest) for digest in digests.values()], dtype=torch.uint8)]


def _commit(
    directory: str,
    folder: str,
    text: bytes,
    parts: Sequence[_MeshShare],
    digests: Sequence[torch.Tensor],
    _prepared: torch.Tensor,
) -> list[torch.Tensor]:
    for part, by_rank in zip(parts, digests, strict=True):
        _check_replicas(part, by_rank)
    disk.commit(directory, folder, [name for part in parts for name in part.files], text)
    return [steps.new_token()]


def _check_replicas(part: _MeshShare, digests: torch.Tensor) -> None:
    def describe(position: int) -> str:
        rank = part.layout.ranks[position]
        return f"rank {rank} ({coords_text(part.layout.coords(rank))})"

    writers: dict[str, int] = {}
    for position, name in enumerate(part.files):
        writer = writers.setdefault(name, position)
        differing = (digests[position] != digests[writer]).any(dim=1).nonzero()
        if len(differing):
            raise RanksDisagree(
                f"{part.labels[int(differing[0])]} was declared replicated, but it differs between "
                f"{describe(writer)} and {describe(position)}, so nothing was saved. reduce() it "
                "first, or leave that dimension out of `replicated`"
            )
