"""The manifest: all of a checkpoint but the values of its remote tensors."""

from __future__ import annotations

import base64
import hashlib
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch

from amonarch.checkpoint import values
from amonarch.checkpoint.pieces import Partition
from amonarch.errors import CheckpointError, UsageError
from amonarch.handles.spread import Copies, Relation, Split, Spread, is_own

FORMAT = "amonarch-checkpoint"
VERSION = 2
NAME = "manifest.json"
MAX_BYTES = 32 << 20
MAX_DIMS = 64
_MAX_PARTS = 1 << 20

FOLDER = re.compile(r"shards-[0-9a-f]{32}")
SHARD = re.compile(r"[0-9]+-[0-9]+\.safetensors")


class StoredTensor(NamedTuple):
    """A remote tensor has the number of its `mesh` and its `spread`. A local one has its `data`.

    `host` marks one that was kept in host memory on a mesh of GPUs. A remote one has `data` too if
    the controller knew its value, as it knows an optimizer's count of steps.
    """

    dtype: torch.dtype
    shape: tuple[int, ...]
    mesh: int | None = None
    host: bool = False
    data: bytes = b""
    spread: Spread = ()


@dataclass
class Manifest:
    """`meshes` has the dimensions of each mesh. Version 1 leaves out the `replicated` ones."""

    folder: str
    replicated: list[str]
    meshes: list[dict[str, int]]
    tensors: list[StoredTensor]
    tree: object

    def paths(self) -> dict[values.Path, int]:
        return values.tensor_paths(self.tree)

    def tiling(self, number: int) -> Partition:
        entry = self.tensors[number]
        assert entry.mesh is not None
        return Partition(entry.shape, entry.spread, tuple(self.meshes[entry.mesh].values()))

    def relations(self, entry: StoredTensor) -> dict[str, Relation]:
        """By the name of the saved mesh's dimension."""
        names = () if entry.mesh is None else self.meshes[entry.mesh]
        return dict(zip(names, entry.spread, strict=True))

    def own_sizes(self, entry: StoredTensor) -> dict[str, int]:
        """The dimensions along which each rank saved a value of its own."""
        sizes = {} if entry.mesh is None else self.meshes[entry.mesh]
        return {n: sizes[n] for n, r in self.relations(entry).items() if is_own(r) and sizes[n] > 1}

    def fits(self, entry: StoredTensor, sizes: Mapping[str, int]) -> bool:
        """A global tensor fits any mesh."""
        if not (own := self.own_sizes(entry)):
            return True
        free = {*self.replicated, *(n for n, r in self.relations(entry).items() if not is_own(r))}
        return all(own.get(name, 1) == sizes.get(name, 1) for name in {*own, *sizes} - free)

    def to_json(self) -> bytes:
        try:
            self.paths()
        except ValueError as error:  # a save must not write what a load would refuse
            raise UsageError(f"{error}; flatten it, and use names as keys") from None
        document = {
            "format": FORMAT,
            "version": VERSION,
            "folder": self.folder,
            "replicated": self.replicated,
            "meshes": [list(dims.items()) for dims in self.meshes],
            "tensors": [_entry_to_json(entry) for entry in self.tensors],
            "tree": self.tree,
        }
        text = json.dumps(document | {"sha256": _checksum(document)}, allow_nan=False).encode()
        if len(text) > MAX_BYTES:
            raise UsageError(
                f"the tree's plain values and local tensors need a manifest of {len(text)} bytes, "
                f"and the limit is {MAX_BYTES}; upload the large ones with distribute()"
            )
        return text


def _checksum(document: dict[str, object]) -> str:
    """Of the values rather than the text, so that reformatting a manifest does not damage it."""
    fields = [document[name] for name in ("folder", "replicated", "meshes", "tensors", "tree")]
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _entry_to_json(entry: StoredTensor) -> dict[str, object]:
    node: dict[str, object] = {"dtype": values.dtype_name(entry.dtype), "shape": entry.shape}
    data = base64.b64encode(entry.data).decode()
    if entry.mesh is None:
        return node | {"data": data}
    spread = [r.value if isinstance(r, Copies) else cast(Split, r).dim for r in entry.spread]
    rare = {key: value for key, value in (("host", entry.host), ("known", data)) if value}
    return node | {"mesh": entry.mesh, "spread": spread} | rare


def read(directory: str) -> Manifest:
    path = os.path.join(directory, NAME)
    if os.path.isfile(directory):
        raise FileNotFoundError(
            f"{directory} is a file, and a checkpoint is a directory. Read what torch.save wrote "
            "with torch.load, and upload it with distribute()"
        )
    if not os.path.lexists(path):
        raise FileNotFoundError(
            f"there is no checkpoint in {directory}: {NAME} is missing. Check the path, and that "
            "a save to it has finished"
        )
    try:
        if not os.path.isfile(path):  # opening a FIFO would wait forever
            raise ValueError("it is not a regular file")
        with open(path, "rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES} bytes")
        return parse(text, directory)
    except CheckpointError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(
            f"the manifest {path} is corrupt or truncated: {why!s:.300}. Load another checkpoint"
        ) from None


def parse(text: bytes, directory: str) -> Manifest:
    document = json.loads(text)
    _require(type(document) is dict and document["format"] == FORMAT, "format")
    version = document["version"]
    _require(_is_count(version) and version >= 1, "version")
    if version > VERSION:
        raise CheckpointError(
            f"the checkpoint in {directory} has format version {version}, which is newer than "
            f"version {VERSION} that this amonarch reads; upgrade amonarch"
        )
    folder, replicated = document["folder"], document["replicated"]
    _require(type(folder) is str and FOLDER.fullmatch(folder), "folder")
    _require(type(replicated) is list and all(type(n) is str for n in replicated), "replicated")
    meshes = [dict(dims) for dims in document["meshes"]]
    for name, size in (pair for dims in meshes for pair in dims.items()):
        _require(type(name) is str and _is_count(size) and size, "meshes")
    tensors = [_parse_entry(node, meshes) for node in document["tensors"]]
    manifest = Manifest(folder, replicated, meshes, tensors, document["tree"])
    _require(set(manifest.paths().values()) == set(range(len(tensors))), "tree")
    if "sha256" in document and document["sha256"] != _checksum(document):  # the oldest have none
        raise ValueError("it fails its checksum")
    return manifest


def _parse_entry(node: Any, meshes: list[dict[str, int]]) -> StoredTensor:
    name, shape = node["dtype"], node["shape"]
    if name not in values.DTYPES or name.startswith("q"):
        raise ValueError(f"this torch has no plain tensors of dtype {name!r}")
    dtype = values.DTYPES[name]
    _require(type(shape) is list and len(shape) <= MAX_DIMS and all(map(_is_count, shape)), "shape")
    _require(_is_count(math.prod(filter(None, shape)) * dtype.itemsize), "shape")
    if "data" in node:
        data = base64.b64decode(node["data"], validate=True)
        _require(len(data) == math.prod(shape) * dtype.itemsize, "data")
        return StoredTensor(dtype, tuple(shape), data=data)
    _require(_is_count(node["mesh"]) and node["mesh"] < len(meshes), "mesh")
    spread = _parse_spread(node.get("spread"), len(shape), [*meshes[node["mesh"]].values()])
    known = base64.b64decode(node.get("known", ""), validate=True)
    _require(not known or (not shape and len(known) == dtype.itemsize), "known")
    return StoredTensor(dtype, tuple(shape), node["mesh"], node.get("host") is True, known, spread)


def _parse_spread(node: Any, dims: int, sizes: list[int]) -> Spread:
    _require(len(sizes) <= MAX_DIMS, "meshes")
    if node is None:  # version 1
        return (Copies.UNKNOWN,) * len(sizes)
    _require(type(node) is list and len(node) == len(sizes), "spread")
    _require(math.prod(sizes) <= _MAX_PARTS, "meshes")
    _require(all(type(item) is str or (_is_count(item) and item < dims) for item in node), "spread")
    return tuple(Copies(item) if type(item) is str else Split(item) for item in node)


def shard_name(mesh: int, position: int) -> str:
    return f"{mesh}-{position}.safetensors"


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def _require(condition: object, field: str) -> None:
    if not condition:
        raise ValueError(f"its {field!r} is not valid")
