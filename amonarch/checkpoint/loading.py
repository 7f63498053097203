"""`load`: the controller checks the checkpoint, and each worker reads its own values."""

from __future__ import annotations

import os
from collections.abc import Hashable
from typing import Any, TypeVar, overload

import torch

from amonarch.api.mesh import DeviceMesh
from amonarch.api.stream import Stream
from amonarch.checkpoint import manifest as manifests
from amonarch.checkpoint import pending, shards, steps, values
from amonarch.checkpoint.directory import resolve
from amonarch.checkpoint.leaves import identity, one_controller
from amonarch.checkpoint.manifest import Manifest, StoredTensor
from amonarch.checkpoint.targets import Matched, match
from amonarch.controller.backend import Backend
from amonarch.controller.future import Future, combine, outlast
from amonarch.errors import CheckpointError, UsageError
from amonarch.handles import scope
from amonarch.handles.handle import Handle, place_of
from amonarch.handles.mesh import Mesh, controller_of, place_on
from amonarch.handles.place import Place
from amonarch.movement.upload import upload
from amonarch.protocol.metadata import Meta
from amonarch.shipping import trees
from amonarch.torch_compat.task_modes import local

#: The tensors that a place reads from the files of one saved mesh.
_Reads = dict[tuple[Place, int], dict[int, StoredTensor]]

Into = TypeVar("Into")


@overload
def load(
    directory: str | os.PathLike[str], mesh: DeviceMesh | None = None, *, into: None = None
) -> Future[Any]: ...
@overload
def load(
    directory: str | os.PathLike[str], mesh: DeviceMesh | None = None, *, into: Into
) -> Future[Into]: ...
def load(
    directory: str | os.PathLike[str], mesh: DeviceMesh | None = None, *, into: object = None
) -> Future[Any]:
    """A future of the saved tree, with its remote tensors on `mesh`, or else the active mesh.

    With `into`, a tree like the saved one, its tensors are overwritten at this point of the
    program, each on its own mesh and stream. The result has those tensors, and the plain values
    as they were saved.
    """
    steps.refuse_in_block("load()")
    if mesh is not None and not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"load() takes a mesh as its second argument, not a {type(mesh).__name__}; "
            "to fill a tree, write into=tree"
        )
    path = resolve(directory)
    with pending.issuing, torch.no_grad():
        backend = _likely_controller(mesh, into)
        unwritten = backend.unwritten(os.path.join(path, manifests.NAME)) if backend else None
        manifest, commit = (manifests.parse(unwritten, path), None) if unwritten else _latest(path)
        matched = Matched({}) if into is None else match(into, manifest, mesh is not None)
        places = _places(manifest, matched.targets, mesh or scope.active_mesh())
        reads = _plan(manifest, places)
        meshes = [place.mesh for place in places.values()]
        one_controller(meshes + ([] if commit is None else [place_of(commit).mesh]), "load()")
        if commit is None and unwritten is None:
            for (place, saved), entries in reads.items():
                for name in dict.fromkeys(manifest.files(saved, place.layout)):
                    shards.check(path, f"{manifest.folder}/{name}", entries)
        staged = _issue_reads(path, manifest, reads, commit)
        filler = _TensorRestorer(manifest, matched.targets, places, staged)
        tree = values.decode(manifest.tree, filler.tensor)
        matched.roll_back_optimizers(tree)
        awaited = [t for t in (*filler.done.values(), commit) if isinstance(t, Handle)]
        return steps.watch(awaited, tree) if awaited else combine([], lambda _: tree)


def _likely_controller(mesh: Mesh | None, into: object) -> Backend | None:
    for target in trees.find(into, Handle, objects=False):
        return place_of(target).controller
    mesh = mesh or scope.active_mesh()
    return None if mesh is None else controller_of(mesh)


def _latest(directory: str) -> tuple[Manifest, Handle | None]:
    """The manifest, and the token of its commit if that is still to come."""
    for other in pending.since_last_save(directory, None):
        if other.manifest is not None and other.outcome is not None:
            if not other.outcome.done():
                return other.manifest, other.tokens[0]
            # A loss has failed it, but the rank that commits may have had all it needed by then.
            outlast(other.finished)
    return manifests.read(directory), None


def _places(
    manifest: Manifest, targets: dict[values.Path, torch.Tensor], mesh: Mesh | None
) -> dict[values.Path, Place]:
    """Where each tensor goes, unless it is local."""
    places = {}
    for path, number in manifest.paths().items():
        if isinstance(target := targets.get(path), Handle):
            places[path] = place_of(target)
        elif manifest.tensors[number].mesh is not None:
            if mesh is None:
                raise UsageError(
                    "load() has nowhere to put the tensors; pass a mesh or `into`, or call it "
                    "inside mesh.activate()"
                )
            places[path] = place_on(mesh, scope.current().stream)
    return places


def _plan(manifest: Manifest, places: dict[values.Path, Place]) -> _Reads:
    reads: _Reads = {}
    for path, number in manifest.paths().items():
        entry = manifest.tensors[number]
        if entry.mesh is None:
            continue
        place = places[path]
        if (place, entry.mesh) not in reads and not manifest.fits(entry.mesh, place.mesh.sizes):
            dims = [f"{name}={size}" for name, size in manifest.meshes[entry.mesh].items()]
            dims += [f"{name} of any size" for name in manifest.replicated]
            raise CheckpointError(
                f"{place.mesh} does not fit {values.show(path)}, which was saved for a mesh of "
                f"{', '.join(dims) or 'one rank':.500}. Load it on such a mesh, with `into` if the "
                "tree spans several. Only dimensions that were saved as `replicated` may change "
                "size"
            )
        reads.setdefault((place, entry.mesh), {})[number] = entry
    return reads


def _issue_reads(
    directory: str, manifest: Manifest, reads: _Reads, commit: Handle | None
) -> dict[tuple[Place, int], Handle]:
    """The values in host memory, by place and number."""
    staged: dict[tuple[Place, int], Handle] = {}
    tokens = []
    for (place, saved), entries in reads.items():
        names = [f"{manifest.folder}/{name}" for name in manifest.files(saved, place.layout)]
        metas = [Meta.contiguous(entry.shape, entry.dtype, "cpu") for entry in entries.values()]
        after = None if commit is None else steps.spread(commit, place)
        args = (directory, names, entries, steps.position(place), after)
        token, *tensors = steps.run(place, _read, [steps.TOKEN, *metas], *args)
        tokens.append(token)
        staged |= {(place, n): tensor for n, tensor in zip(entries, tensors, strict=True)}
    if tokens:
        pending.add(pending.Pending(directory, tokens, steps.watch(tokens, None)))
    return staged


def _read(
    directory: str,
    names: list[str],
    entries: dict[int, StoredTensor],
    position: torch.Tensor,
    _committed: torch.Tensor | None,
) -> list[torch.Tensor]:
    """Runs on the workers."""
    return [steps.new_token(), *shards.read(directory, names[int(position)], entries)]


class _TensorRestorer:
    """Makes or overwrites each tensor once, so that tied ones stay tied."""

    def __init__(
        self,
        manifest: Manifest,
        targets: dict[values.Path, torch.Tensor],
        places: dict[values.Path, Place],
        staged: dict[tuple[Place, int], Handle],
    ) -> None:
        self._entries = manifest.tensors
        self._targets = targets
        self._places = places
        self._staged = staged
        self.done: dict[Hashable, torch.Tensor] = {}

    def tensor(self, number: int, path: values.Path) -> torch.Tensor:
        target = self._targets.get(path)
        key = number if target is None else identity(target)
        if key not in self.done:
            self.done[key] = self._fill(number, self._places.get(path), target)
        return self.done[key] if target is None else target

    def _fill(self, number: int, place: Place | None, target: torch.Tensor | None) -> torch.Tensor:
        entry = self._entries[number]
        if entry.mesh is None:
            with local():
                value = shards.tensor_of(entry)
        if place is None:
            return value if target is None else _overwrite(target, value)
        value = upload(place, value, "cpu") if entry.mesh is None else self._staged[place, number]
        with Stream(place.stream_name).activate():
            if target is not None:
                return _overwrite(target, value)
            return value if entry.host else value.to(place.mesh.device)


def _overwrite(target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        return target.copy_(value)
