"""`load`: the controller checks the checkpoint, and each worker reads its own values."""

from __future__ import annotations

import itertools
import os
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast, overload

import torch

from amonarch.api.mesh import DeviceMesh
from amonarch.api.stream import Stream
from amonarch.checkpoint import manifest as manifests
from amonarch.checkpoint import pending, shards, steps, values
from amonarch.checkpoint.directory import resolve
from amonarch.checkpoint.leaves import identity, one_controller
from amonarch.checkpoint.manifest import Manifest, StoredTensor, shard_name
from amonarch.checkpoint.pieces import Partition, own_coordinates, storable
from amonarch.checkpoint.targets import Matched, match
from amonarch.checkpoint.tensor_files import Box, box_shape, cut, overlap, within
from amonarch.controller.backend import Backend
from amonarch.controller.future import Future, combine, outlast
from amonarch.errors import CheckpointError, UsageError
from amonarch.handles import scope
from amonarch.handles.aliases import aliases_of
from amonarch.handles.handle import Handle, place_of, ref_of, spread_of
from amonarch.handles.mesh import Mesh, controller_of, place_on
from amonarch.handles.place import Place
from amonarch.handles.spread import Copies, Relation, Split, Spread, is_global, is_own
from amonarch.movement.upload import upload
from amonarch.protocol.data import memory_of
from amonarch.protocol.geometry import Layout
from amonarch.sharding.gradients import follow_backward
from amonarch.shipping import trees
from amonarch.torch_compat.task_modes import local


class _Wanted(NamedTuple):
    """A stored tensor, and how a place is to hold it."""

    number: int
    place: Place
    spread: Spread


Into = TypeVar("Into")
_EQUAL = Copies.EQUAL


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
    """A future of the saved tree. With `into`, it overwrites the tensors of a tree that you have.

    New tensors are contiguous and do not require grad. A tensor that was saved in several places
    comes back as one, but other views of shared memory come back separate.

    Args:
        mesh: Where new remote tensors are made. By default, the active mesh.
        into: A tree with tensors at the saved paths, of the saved shapes and dtypes. Each keeps its
            mesh, stream and sharding. In an optimizer's state dict, state that it has yet to make
            is created, and state that it has made since the save is removed.

    Raises:
        FileNotFoundError: There is no manifest.
        CheckpointError: At the call, if the checkpoint is incomplete, too new or does not fit. From
            the future, if values fail their checksum. The tensors of `into` then fail too.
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
        wanted = _plan(manifest, matched, mesh or scope.active_mesh())
        meshes = [want.place.mesh for want in wanted.values()]
        one_controller(meshes + ([] if commit is None else [place_of(commit).mesh]), "load()")
        if commit is None and unwritten is None:
            _check_files(path, manifest)
        staged = _issue_reads(path, manifest, wanted.values(), commit)
        filler = _TensorRestorer(manifest, matched.targets, wanted, staged)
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


def _plan(manifest: Manifest, matched: Matched, mesh: Mesh | None) -> dict[values.Path, _Wanted]:
    """Where each tensor goes, unless it is local."""
    wanted = {}
    for path, number in manifest.paths().items():
        entry, like = manifest.tensors[number], matched.targets.get(path)
        if isinstance(like, Handle):
            place = place_of(like)
        elif entry.mesh is None:
            continue
        elif mesh is None:
            raise UsageError(
                "load() has nowhere to put the tensors; pass a mesh or `into`, or call it "
                "inside mesh.activate()"
            )
        else:
            place, like = place_on(mesh, scope.current().stream), matched.models.get(path)
        spread = spread_of(like) if like is not None and place_of(like).mesh is place.mesh else None
        wanted[path] = _Wanted(number, place, _spread(manifest, entry, place.mesh, spread, path))
    return wanted


def _spread(
    manifest: Manifest, entry: StoredTensor, mesh: Mesh, like: Spread | None, path: values.Path
) -> Spread:
    """The splits are those of `like`, or else the saved ones along dimensions of the same names."""
    own, saved = manifest.own_sizes(entry), manifest.relations(entry)
    if not manifest.fits(entry, mesh.sizes):
        dims = [f"{name}={size}" for name, size in own.items()]
        free = dict.fromkeys([*manifest.replicated, *(n for n in saved if not is_own(saved[n]))])
        dims += [f"{name} of any size" for name in free]
        raise CheckpointError(
            f"{mesh} does not fit {values.show(path)}, which was saved for a mesh of "
            f"{', '.join(dims):.500}, where each rank had its own value. Load it on such a mesh, "
            "with `into` if the tree spans several. Only global tensors, and dimensions that were "
            "saved as `replicated`, may change size"
        )
    spread: list[Relation] = []
    splits = [saved.get(name) for name in mesh.names] if like is None else storable(like)
    for name, split in zip(mesh.names, splits, strict=True):
        if name in own and isinstance(split, Split):
            raise CheckpointError(
                f"{values.show(path, 'into')} is split along {name!r}, but each rank saved a value "
                "of its own there; load it without `into`, and assemble() it"
            )
        spread.append(saved[name] if name in own else split if type(split) is Split else _EQUAL)
    return tuple(spread)


def _check_files(directory: str, manifest: Manifest) -> None:
    """All that their headers can tell."""
    groups: dict[tuple[int, Spread], list[int]] = {}
    for number, entry in enumerate(manifest.tensors):
        if entry.mesh is not None:
            groups.setdefault((entry.mesh, entry.spread), []).append(number)
    files: dict[tuple[int, int], list[list[int]]] = {}
    for (mesh, _), numbers in groups.items():
        for owner in manifest.tiling(numbers[0]).owners({}):
            files.setdefault((mesh, owner), []).append(numbers)
    for (mesh, owner), held in files.items():
        with shards.opened(directory, f"{manifest.folder}/{shard_name(mesh, owner)}") as file:
            for number in itertools.chain(*held):
                shape = box_shape(manifest.tiling(number).box(owner))
                file.locate(number, manifest.tensors[number].dtype, shape)


def _issue_reads(
    directory: str, manifest: Manifest, wanted: Iterable[_Wanted], commit: Handle | None
) -> dict[_Wanted, Handle]:
    """The values in host memory."""
    by_place: dict[Place, list[_Wanted]] = {}
    for want in dict.fromkeys(wanted):
        if manifest.tensors[want.number].mesh is not None:
            by_place.setdefault(want.place, []).append(want)
    # Workers need neither the tree nor the local tensors.
    slim = replace(manifest, tree=None, tensors=[t._replace(data=b"") for t in manifest.tensors])
    staged: dict[_Wanted, Handle] = {}
    tokens = []
    for place, wants in by_place.items():
        reads, results = [], []
        for number, _, spread in wants:
            entry = manifest.tensors[number]
            reads.append((number, tiling := Partition(entry.shape, spread, place.layout.sizes)))
            results.append(steps.signature_of(place, tiling, entry.dtype, "cpu"))
        after = None if commit is None else steps.spread(commit, place)
        args = (directory, slim, reads, place.layout, steps.position(place), after)
        token, *tensors = steps.run(place, _read, [steps.TOKEN, *results], *args)
        tokens.append(token)
        staged.update(zip(wants, tensors, strict=True))
    if any(is_global(want.spread) for want in staged):
        follow_backward()
    if tokens:
        pending.add(pending.Pending(directory, tokens, steps.watch(tokens, None)))
    return staged


def _read(
    directory: str,
    manifest: Manifest,
    reads: list[tuple[int, Partition]],
    layout: Layout,
    position: torch.Tensor,
    _committed: torch.Tensor | None,
) -> list[torch.Tensor]:
    """Runs on the workers. Each opens only the files that have some of its parts."""
    here, parts = int(position), []
    by_file: dict[str, list[tuple[int, tuple[int, ...], Box, torch.Tensor]]] = {}
    for number, tiling in reads:
        entry, saved, box = manifest.tensors[number], manifest.tiling(number), tiling.box(here)
        assert entry.mesh is not None
        parts.append(part := tiling.new_part(entry.dtype, here))
        fixed = own_coordinates([*manifest.meshes[entry.mesh]], entry.spread, layout, here)
        for owner in saved.owners({a: at for a, at in fixed.items() if saved.sizes[a] > 1}):
            if all(common := overlap(box, held := saved.box(owner))):
                piece = box_shape(held), within(common, held), cut(part, within(common, box))
                by_file.setdefault(shard_name(entry.mesh, owner), []).append((number, *piece))
    for name, pieces in by_file.items():
        with shards.opened(directory, f"{manifest.folder}/{name}") as file:
            for arguments in pieces:
                file.read(*arguments)
    return [steps.new_token(), *parts]


class _TensorRestorer:
    """Makes or overwrites each tensor once, so that tied ones stay tied."""

    def __init__(
        self,
        manifest: Manifest,
        targets: dict[values.Path, torch.Tensor],
        wanted: dict[values.Path, _Wanted],
        staged: dict[_Wanted, Handle],
    ) -> None:
        self._entries = manifest.tensors
        self._targets = targets
        self._wanted = wanted
        self._staged = staged
        self.done: dict[Hashable, torch.Tensor] = {}

    def tensor(self, number: int, path: values.Path) -> torch.Tensor:
        target = self._targets.get(path)
        key = number if target is None else identity(target)
        if key not in self.done:
            self.done[key] = self._fill(number, self._wanted.get(path), target)
        return self.done[key] if target is None else target

    def _fill(self, number: int, want: _Wanted | None, target: torch.Tensor | None) -> torch.Tensor:
        entry = self._entries[number]
        if want is None:
            return _value_in(entry) if target is None else _overwrite(target, _value_in(entry))
        place = want.place
        value = upload(place, _value_in(entry), "cpu") if entry.mesh is None else self._staged[want]
        with Stream(place.stream_name).activate():
            if target is not None:
                result = _overwrite(target, value)
            else:
                result = value if entry.host else value.to(place.mesh.device)
        if entry.data and not entry.shape and result.is_cpu:
            # Or a resumed optimizer would wait for the workers whenever it read a counter.
            ref = ref_of(cast(Handle, result))
            if len(aliases_of(ref)) == 1 and not ref.shared_storage().guarded:
                ref.shared_storage().update(constant=_value_in(entry))
        return result


def _value_in(entry: StoredTensor) -> torch.Tensor:
    with local():
        value = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        memory_of(value, value.nbytes)[:] = entry.data
    return value


def _overwrite(target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        return target.copy_(value)
