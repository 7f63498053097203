"""One rank's tensors in one safetensors file."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import math
import os
from collections.abc import Mapping

import torch

from amonarch.checkpoint.manifest import StoredTensor
from amonarch.errors import CheckpointError
from amonarch.protocol.data import memory_of

DIGEST_BYTES = hashlib.sha256().digest_size
_MAX_HEADER_BYTES = 100_000_000  # as in safetensors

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


def tensor_of(entry: StoredTensor) -> torch.Tensor:
    """A local tensor, whose bytes are in the manifest."""
    tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
    memory_of(tensor, tensor.nbytes)[:] = entry.data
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
    header: dict[str, object] = {"__metadata__": metadata}
    # The widest elements come first, so that every tensor is aligned.
    ordered, end = sorted(tensors.items(), key=lambda pair: -pair[1].itemsize), 0
    for number, tensor in ordered:
        dtype, shape = _stored_as(tensor.dtype, tensor.shape)
        start, end = end, end + tensor.nbytes
        header[str(number)] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path = os.path.join(directory, name)
    try:
        with open(path, "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for _, tensor in ordered:
                file.write(bytes_of(tensor))
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        with contextlib.suppress(OSError):  # gives the space back
            os.unlink(path)
        raise


def check(directory: str, name: str, entries: Mapping[int, StoredTensor]) -> None:
    """All that the header can tell."""
    with _open(directory, name) as file:
        _locate(file, directory, name, entries)


def read(directory: str, name: str, entries: Mapping[int, StoredTensor]) -> list[torch.Tensor]:
    tensors = []
    with _open(directory, name) as file:
        for number, (start, checksum) in _locate(file, directory, name, entries).items():
            entry = entries[number]
            tensors.append(tensor := torch.empty(entry.shape, dtype=entry.dtype, device="cpu"))
            file.seek(start)
            count = file.readinto(memory_of(tensor, tensor.nbytes))
            if count != tensor.nbytes or digest(tensor).hex() != checksum:
                raise _damaged(directory, name, f"is corrupt: tensor {number} fails its checksum")
    return tensors


def _open(directory: str, name: str) -> io.BufferedReader:
    # Not by the library, which maps the whole file and refuses a path that is not UTF-8.
    path = os.path.join(os.path.realpath(directory), name)
    if os.path.realpath(path) != path:
        raise _damaged(directory, name, "is behind a symbolic link, which could lead outside it")
    if os.path.isfile(path):  # opening a FIFO would wait forever
        with contextlib.suppress(FileNotFoundError):
            return open(path, "rb")
    raise _damaged(directory, name, "is missing")


def _locate(
    file: io.BufferedReader, directory: str, name: str, entries: Mapping[int, StoredTensor]
) -> dict[int, tuple[int, str]]:
    """Where each tensor starts in the file, and its checksum."""
    try:
        length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise ValueError("its header does not fit in it")
        header = dict(json.loads(file.read(length)))
        metadata, end = dict(header.pop("__metadata__", {})), 0
        for first, last in sorted(stored["data_offsets"] for stored in header.values()):
            if not (type(first) is type(last) is int and end == first <= last):
                raise ValueError("its tensors overlap or leave gaps")
            end = last
        if size != 8 + length + end:
            raise ValueError(f"it has {size} bytes, and its header says {8 + length + end}")
        if metadata.get("name") != name:
            raise _damaged(directory, name, "belongs to another rank or another save")
        found = {}
        for number, entry in entries.items():
            stored, expected = header[str(number)], _stored_as(entry.dtype, entry.shape)
            if (kind := (stored["dtype"], stored["shape"])) != expected:
                why = f"has {kind!s:.500} as tensor {number}, where the manifest has {expected}"
                raise _damaged(directory, name, why)
            first, last = stored["data_offsets"]
            if last - first != math.prod(entry.shape) * entry.dtype.itemsize:
                raise ValueError(f"tensor {number} has {last - first} bytes")
            found[number] = (8 + length + first, metadata[f"sha256.{number}"])
        return found
    except CheckpointError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        why = f"its header lacks {error}" if isinstance(error, KeyError) else str(error)
        raise _damaged(directory, name, f"is truncated or corrupt ({why:.200})") from None


def _damaged(directory: str, name: str, why: str) -> CheckpointError:
    return CheckpointError(
        f"the file {name} of the checkpoint in {directory} {why}. Restore it, or load another "
        "checkpoint"
    )
