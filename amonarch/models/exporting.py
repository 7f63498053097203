"""`save_pretrained`: the workers write their parts into the files that other programs open.

Everything is written to a hidden draft inside the folder, and renamed out of it once it is whole.

The weights are renamed first, and the next export removes what a failed one left. Exports to one
directory end in the order of their calls, and loading from it blocks until they have. Weights that
transformers converts, such as fused experts, are written twice, so they need twice their room for a
while. The shards of an older export are removed.

The workers write into one file, which has not been tested on a network file system.
"""

from __future__ import annotations

import functools
import glob
import os
import shutil
import uuid
from collections.abc import Mapping

import torch
from torch import nn

from amonarch.checkpoint import directory as disk
from amonarch.checkpoint import pending, shards, steps
from amonarch.checkpoint.leaves import check_storable, identity, one_controller
from amonarch.checkpoint.leaving import owe
from amonarch.checkpoint.pieces import Partition, storable
from amonarch.checkpoint.saving import MeshShare
from amonarch.checkpoint.tensor_files import (
    DTYPE_NAMES,
    FileTensor,
    lay_out,
    whole_box,
)
from amonarch.controller.future import Future, combine, on_settled, outlast
from amonarch.dispatch.activation import no_mesh
from amonarch.errors import UsageError
from amonarch.handles.handle import Handle, meta_of, place_of, spread_of
from amonarch.handles.issue import check_access
from amonarch.handles.mesh import Mesh, layout_of
from amonarch.handles.spread import Copies, is_own
from amonarch.models import drafts, pretrained, weights
from amonarch.models.drafts import Export, Spot
from amonarch.models.recipes import InFile, Recipe, whole_of
from amonarch.models.slots import tensors_in_state
from amonarch.protocol.metadata import Meta

_DRAFT = ".amonarch-draft-"


def save_pretrained(model: nn.Module, directory: str | os.PathLike[str]) -> Future[None]:
    """Writes the files that the model's own `save_pretrained` would, and returns a future. A module
    that has no such method gets a `model.safetensors` of its state dict.

    It exports the values as they are at the call, even if you do not await it. A failure leaves the
    old model whole. Other files in `directory`, such as a tokenizer's, stay.
    """
    steps.refuse_in_block("save_pretrained()")
    if not isinstance(model, nn.Module):
        raise TypeError(f"save_pretrained() takes an nn.Module, not a {type(model).__name__}")
    path = disk.resolve(directory)
    if os.path.isfile(path):
        raise FileExistsError(f"{path} is a file, and a model needs a directory; name another")
    with pending.issuing, torch.no_grad(), no_mesh.activate():
        numbers, tensors = _numbered(tensors_in_state(model))
        meshes = [place_of(tensor).mesh for tensor in tensors if isinstance(tensor, Handle)]
        controller = one_controller(meshes, "save_pretrained()")
        turn = os.path.join(path, _DRAFT)
        if not (earlier := pending.since_last_save(turn, controller)):
            for leftover in glob.glob(f"{glob.escape(turn)}*"):
                shutil.rmtree(leftover, ignore_errors=True)
        os.makedirs(draft := turn + uuid.uuid4().hex)
        with drafts.removed_on_failure(draft):
            export = _lay_out(model, numbers, tensors, path, draft)
            handles: dict[Mesh, dict[int, Handle]] = {}
            for number, spots in export.spots.items():
                if isinstance(tensor := tensors[number], Handle):
                    handles.setdefault(place_of(tensor).mesh, {})[number] = tensor
                    continue
                for spot in spots:
                    spot.write(whole_box(tensor.shape), tensor)
            if not handles:
                drafts.convert(export, 1, torch.tensor(0))
                drafts.commit(export, [], [])
                return combine([], lambda _: None)
            labels = {number: key for key, number in reversed(numbers.items())}
            return _issue(export, handles, labels, earlier, turn)


def wait_for_exports(path: str | os.PathLike[str]) -> None:
    """Blocks, so that weights which are read after an export are the exported ones."""
    for directory in (whole := disk.resolve(path), os.path.dirname(whole)):
        for export in pending.since_last_save(os.path.join(directory, _DRAFT), None):
            outlast(export.finished)


def _numbered(state: Mapping[str, torch.Tensor]) -> tuple[dict[str, int], list[torch.Tensor]]:
    """The number of each key's tensor, and the tensors. Tied ones are one."""
    numbers, seen, tensors = {}, dict[object, int](), list[torch.Tensor]()
    for key, tensor in state.items():
        check_storable(tensor, key)
        if tensor.dtype not in DTYPE_NAMES:
            raise UsageError(f"{key} is of {tensor.dtype}, which safetensors lacks; convert it")
        if isinstance(tensor, Handle):
            check_access([tensor], [key])
        numbers[key] = seen.setdefault(identity(tensor), len(tensors))
        if numbers[key] == len(tensors):
            tensors.append(tensor)
    return numbers, tensors


def _lay_out(
    model: nn.Module, numbers: dict[str, int], tensors: list[torch.Tensor], path: str, draft: str
) -> Export:
    """Makes all the files, but leaves holes for the tensors."""
    scratch, end = os.path.join(draft, _DRAFT), 0
    held: list[Recipe] = []
    for tensor in tensors:
        held.append(InFile(tuple(tensor.shape), tensor.dtype, scratch, end))
        end += max(tensor.numel() * tensor.itemsize, 1)  # so that no two are equal
    known = {id(recipe): number for number, recipe in enumerate(held)}
    export = Export(path, draft, [scratch], {}, [])
    open(scratch, "xb").close()
    for name, keys in _files_of(model, numbers, draft).items():
        contents = {key: held[number] for key, number in keys.items()}
        if name == weights.FILE and pretrained.is_pretrained(model):
            contents = pretrained.original_weights(model, contents)
        kinds = {key: FileTensor(recipe.dtype, recipe.shape) for key, recipe in contents.items()}
        header, placed = lay_out(kinds, {"format": "pt"})
        export.files.append(file_path := os.path.join(draft, name))
        with open(file_path, "wb") as file:
            file.write(header)
            file.truncate(len(header) + sum(kind.nbytes for kind in kinds.values()))
        for key, recipe in contents.items():
            if id(recipe) in known:
                export.spots.setdefault(known[id(recipe)], []).append(Spot(file_path, placed[key]))
            else:
                export.converted.append((recipe, Spot(file_path, placed[key])))
    for root in {root for recipe, _ in export.converted for root in recipe.roots()}:
        if isinstance(root, InFile):
            spot = Spot(scratch, FileTensor(root.dtype, root.shape, root.start))
            export.spots.setdefault(known[id(root)], []).append(spot)
    return export


def _files_of(model: nn.Module, numbers: dict[str, int], draft: str) -> dict[str, dict[str, int]]:
    """The tensor under each key of each file.

    The model's own method decides that, and writes its other files. It is given numbers to save.
    """
    if not callable(getattr(type(model), "save_pretrained", None)):
        first_keys = {number: key for key, number in reversed(numbers.items())}
        return {weights.FILE: {key: number for number, key in sorted(first_keys.items())}}
    tags = {number: torch.tensor([number]) for number in numbers.values()}
    pretrained.save_with(model, draft, {key: tags[number] for key, number in numbers.items()})
    files = {}
    for name in glob.glob("**/*.safetensors", root_dir=draft, recursive=True):
        found = weights.read_weights(os.path.join(draft, name))
        for key, recipe in found.items():
            if (recipe.shape, recipe.dtype) != ((1,), torch.int64):
                raise _computes(model, key)
        files[name] = {key: int(whole_of(recipe)) for key, recipe in found.items()}
        os.unlink(os.path.join(draft, name))  # a temporary file's mode would keep others out
    if not files:
        raise _computes(model, "its weights")
    return files


def _computes(model: nn.Module, what: str) -> UsageError:
    return UsageError(
        f"{type(model).__name__}.save_pretrained() does not write {what} as its state dict has "
        "them; call it on a local copy, from `await amonarch.fetch(model)`"
    )


def _issue(
    export: Export,
    handles: dict[Mesh, dict[int, Handle]],
    labels: dict[int, str],
    earlier: list[pending.Pending],
    turn: str,
) -> Future[None]:
    leader, shares, written = steps.first_of(first := next(iter(handles))), [], []
    for mesh, some in handles.items():
        snapshot, row, layout = (
            steps.snapshot([*some.values()]),
            steps.background(mesh),
            layout_of(mesh),
        )
        tilings = {}
        for number, handle in some.items():
            spread = tuple(Copies.EQUAL if is_own(r) else r for r in storable(spread_of(handle)))
            tilings[number] = Partition(tuple(handle.shape), spread, layout.sizes)
        compared = {n for n, handle in some.items() if any(map(is_own, spread_of(handle)))}
        shares.append(MeshShare(0, layout, tilings, [labels[n] for n in some], compared))
        digests = Meta.contiguous((len(some), shards.DIGEST_BYTES), torch.uint8, "cpu")
        args = (export._replace(converted=[]), shares[-1], snapshot, steps.position(row))
        written += steps.run(row, drafts.write, [digests], *args)
    proofs, tokens = [steps.gather(token, leader) for token in written], []
    if export.converted:
        row = steps.background(first)
        after = [steps.spread(proof, row) for proof in proofs]
        args = (export, row.mesh.size(), steps.position(row), *after)  # type: ignore[assignment]
        written += steps.run(row, drafts.convert, [steps.TOKEN], *args)
        tokens.append(steps.gather(written[-1], leader))
    for token in (token for other in earlier for token in other.tokens):
        steps.gather(token, leader)  # its stream waits, and an earlier failure is not ours
    export = export._replace(spots={}, converted=[])
    committed = steps.run(leader, drafts.commit, [steps.TOKEN], export, shares, proofs, *tokens)
    finished, outcome = steps.watch(committed, None), steps.watch([*written, *committed], None)
    on_settled(finished, functools.partial(drafts.abandon, export))
    pending.add(pending.Pending(turn, committed, finished))
    nbytes = sum(m.size() * meta_of(h).nbytes for m, some in handles.items() for h in some.values())
    return owe(leader.controller, export.directory, nbytes, finished, outcome)
