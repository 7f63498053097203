"""One rank's tensors in one safetensors file."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import safetensors
import torch

from amonarch.checkpoint.manifest import Entry
from amonarch.errors import CheckpointError
from amonarch.protocol.data import memory_of

DIGEST_BYTES = hashlib.sha256().digest_size

# Part of the format, so it must not grow with safetensors. Other dtypes are stored as bytes.
_NATIVE = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The elements in row-major order. Not a copy, if the tensor has them so already."""
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return memory_of(plain, plain.nbytes)


def tensor_of(entry: Entry, data: bytes | memoryview) -> torch.Tensor:
    tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
    # By numpy, which lets the worker's other threads run meanwhile.
    target = numpy.frombuffer(memory_of(tensor, tensor.nbytes), numpy.uint8)
    numpy.copyto(target, numpy.frombuffer(data, numpy.uint8))
    return tensor


def digest(tensor: torch.Tensor) -> bytes:
    return hashlib.sha256(bytes_of(tensor)).digest()


def _stored_as(dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[str, list[int]]:
    return (_NATIVE[dtype], [*shape]) if dtype in _NATIVE else ("U8", [*shape, dtype.itemsize])


def write(
    directory: str, name: str, tensors: Mapping[int, torch.Tensor], digests: Mapping[int, bytes]
) -> None:
    # Not by the library, which wants every tensor contiguous at once, does not sync, and
    # reports a full disk without its errno.
    metadata = {"name": name} | {f"sha256.{number}": digests[number].hex() for number in tensors}
    header: dict[str, Any] = {"__metadata__": metadata}
    # The widest elements come first, so that every tensor is aligned.
    ordered, end = sorted(tensors.items(), key=lambda pair: -pair[1].itemsize), 0
    for number, tensor in ordered:
        dtype, shape = _stored_as(tensor.dtype, tensor.shape)
        start, end = end, end + tensor.nbytes
        header[str(number)] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with new_file(os.path.join(directory, name)) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            file.write(bytes_of(tensor))


@contextlib.contextmanager
def new_file(path: str) -> Iterator[Any]:
    """On the disk when the block ends. If it fails, its space is given back."""
    try:
        with open(path, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise


def check(directory: str, name: str, entries: Mapping[int, Entry]) -> None:
    """All that can be told without reading the values."""
    with _opened(directory, name, entries):
        pass


def read(directory: str, name: str, entries: Mapping[int, Entry]) -> list[torch.Tensor]:
    tensors = []
    with _opened(directory, name, entries) as file:
        metadata = file.metadata()
        for number, entry in entries.items():
            # A copy, since the library's tensor is a mapping of the file.
            tensors.append(tensor_of(entry, bytes_of(file.get_tensor(str(number)))))
            if digest(tensors[-1]).hex() != metadata.get(f"sha256.{number}"):
                raise _damaged(directory, name, f"is corrupt: tensor {number} fails its checksum")
    return tensors


@contextlib.contextmanager
def _opened(directory: str, name: str, entries: Mapping[int, Entry]) -> Iterator[Any]:
    path = os.path.join(os.path.realpath(directory), name)
    if os.path.realpath(path) != path:
        raise _damaged(directory, name, "is behind a symbolic link, which could lead outside it")
    if not os.path.isfile(path):
        raise _damaged(directory, name, "is missing")
    try:
        with safetensors.safe_open(path, "pt") as file:
            if (file.metadata() or {}).get("name") != name:
                raise _damaged(directory, name, "belongs to another rank or another save")
            for number, entry in entries.items():
                stored = file.get_slice(str(number))
                found = (stored.get_dtype(), stored.get_shape())
                if found != (expected := _stored_as(entry.dtype, entry.shape)):
                    why = f"has {found} as tensor {number}, where the manifest has {expected}"
                    raise _damaged(directory, name, why)
            yield file
    except safetensors.SafetensorError as error:
        raise _damaged(directory, name, f"is truncated or corrupt ({error!s:.200})") from None


def _damaged(directory: str, name: str, why: str) -> CheckpointError:
    return CheckpointError(
        f"the file {name} of the checkpoint in {directory} {why}. Restore it, or load another "
        "checkpoint"
    )
