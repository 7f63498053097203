"""One rank's tensors in one safetensors file, with a checksum for each tile of each tensor.

Tiles are cut along every dimension, so that a reader can check a box of any shape without reading
much beside it.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence

import numpy
import torch
import xxhash

from amonarch.checkpoint import tensor_files
from amonarch.checkpoint.tensor_files import Box, FileTensor, bytes_of, cut, overlap, within
from amonarch.errors import CheckpointError

DIGEST_BYTES = 16

# Part of the format, so it must not grow with safetensors. Other dtypes are stored as bytes.
_NATIVE = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)
_MOST_TILES = 1024
_SMALLEST_TILE = 4096


def checksums(tensor: torch.Tensor) -> torch.Tensor:
    """One for each tile, in the shape of their grid."""
    grid = _grid(tensor.shape, tensor.itemsize)
    return _tile_sums(tensor, grid, _sides(tensor.shape, grid))


def digest(sums: torch.Tensor) -> torch.Tensor:
    return torch.tensor([*xxhash.xxh3_128_digest(bytes_of(sums))], dtype=torch.uint8, device="cpu")


def _grid(shape: Sequence[int], itemsize: int) -> list[int]:
    """Halves the tiles along each dimension in turn."""
    grid, most = [1] * len(shape), min(_MOST_TILES, math.prod(shape) * itemsize // _SMALLEST_TILE)
    for _, dim in itertools.product(range(_MOST_TILES.bit_length()), range(len(shape))):
        if 2 * math.prod(grid) > most:
            break
        if math.prod(shape[dim:]) * itemsize >= 2 * grid[dim] * tensor_files.SHORTEST_RUN:
            grid[dim] = min(2 * grid[dim], shape[dim])
    return grid


def _sides(shape: Sequence[int], grid: Sequence[int]) -> list[int]:
    return [-(-length // count) for length, count in zip(shape, grid, strict=True)]


def _tile_sums(tensor: torch.Tensor, grid: Sequence[int], sides: Sequence[int]) -> torch.Tensor:
    memory = bytes_of(tensor)
    if math.prod(grid) == 1:
        sums = [xxhash.xxh3_64_intdigest(memory)]
    else:
        # Without dimensions of length one, of which torch allows more than numpy.
        axes = [axis for axis in zip(tensor.shape, grid, sides, strict=True) if axis[:2] != (1, 1)]
        array = numpy.frombuffer(memory, f"V{tensor.itemsize}").reshape([n for n, _, _ in axes])
        cuts = [[slice(at * side, (at + 1) * side) for at in range(n)] for _, n, side in axes]
        sums = [xxhash.xxh3_64_intdigest(array[at].copy().data) for at in itertools.product(*cuts)]
    return torch.from_numpy(numpy.array(sums, numpy.uint64).view(numpy.int64)).view(tuple(grid))


def _stored_as(dtype: torch.dtype, shape: Sequence[int]) -> FileTensor:
    if dtype in _NATIVE:
        return FileTensor(dtype, tuple(shape))
    return FileTensor(torch.uint8, (*shape, dtype.itemsize))


def write(
    directory: str, name: str, tensors: Mapping[int, torch.Tensor], sums: Mapping[int, torch.Tensor]
) -> None:
    contents = {str(number): tensor for number, tensor in tensors.items()}
    contents |= {f"{number}.checksums": sums[number] for number in tensors}
    kinds = {key: _stored_as(tensor.dtype, tensor.shape) for key, tensor in contents.items()}
    header, placed = tensor_files.lay_out(kinds, {"name": name})
    path = os.path.join(directory, name)
    try:
        with open(path, "wb") as file:
            file.write(header)
            for key in placed:
                file.write(bytes_of(contents[key]))
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        with contextlib.suppress(OSError):  # gives the space back
            os.unlink(path)
        raise


@contextlib.contextmanager
def opened(directory: str, name: str) -> Iterator[ShardFile]:
    """With its header checked."""
    path, file = os.path.join(os.path.realpath(directory), name), None
    if os.path.realpath(path) != path:
        raise _damaged(directory, name, "is behind a symbolic link, which could lead outside it")
    with contextlib.ExitStack() as stack:
        if os.path.isfile(path):  # opening a FIFO would wait forever
            with contextlib.suppress(FileNotFoundError):
                file = stack.enter_context(open(path, "rb", buffering=0))
        if file is None:
            raise _damaged(directory, name, "is missing")
        yield ShardFile(directory, name, file.fileno())


class ShardFile:
    def __init__(self, directory: str, name: str, descriptor: int) -> None:
        self._where, self._descriptor = (directory, name), descriptor
        try:
            self._tensors, self._metadata = tensor_files.read_header(descriptor)
        except ValueError as error:
            raise self._unsound(str(error)) from None
        if self._metadata.get("name") != name:
            raise _damaged(directory, name, "belongs to another rank or another save")

    def locate(self, number: int, dtype: torch.dtype, shape: tuple[int, ...]) -> FileTensor:
        """All that the header can tell."""
        stored, sums = self._tensors.get(str(number)), self._tensors.get(f"{number}.checksums")
        if stored is None or (sums is None and f"sha256.{number}" not in self._metadata):
            raise self._unsound(f"its header lacks tensor {number}, or its checksums")
        if stored[:2] != (expected := _stored_as(dtype, shape)[:2]):
            why = f"has {stored[:2]!s:.500} as tensor {number}, where the manifest has {expected}"
            raise _damaged(*self._where, why)
        if sums and not (
            sums.dtype is torch.int64 and len(sums.shape) == len(shape) and sums.nbytes
        ):
            raise self._unsound(f"the checksums of tensor {number} do not fit it")
        return FileTensor(dtype, shape, stored.start)

    def read(self, number: int, shape: tuple[int, ...], box: Box, out: torch.Tensor) -> None:
        """Puts in `out` a box of a tensor that has `shape` in this file."""
        stored = self.locate(number, out.dtype, shape)
        if not out.numel():
            return
        try:
            for held, values in self._checked(number, stored, box):
                common = overlap(box, held)
                cut(out, within(common, box)).copy_(cut(values, within(common, held)))
        except EOFError:
            raise self._unsound("it has shrunk") from None

    def _checked(
        self, number: int, stored: FileTensor, box: Box
    ) -> Iterator[tuple[Box, torch.Tensor]]:
        """The tiles that `box` touches, a few at a time."""
        corrupt = _damaged(*self._where, f"is corrupt: tensor {number} fails its checksum")
        whole, sums = tensor_files.whole_box(stored.shape), self._tensors.get(f"{number}.checksums")
        if sums is None:  # version 1 has one for the whole
            values = stored.read(self._descriptor, whole)
            if hashlib.sha256(bytes_of(values)).hexdigest() != self._metadata[f"sha256.{number}"]:
                raise corrupt
            yield whole, values
            return
        sides = _sides(stored.shape, sums.shape)
        touched = [range(s.start // n, -(-s.stop // n)) for s, n in zip(box, sides, strict=True)]
        at_once = max(1, (16 << 20) // (math.prod(sides) * stored.dtype.itemsize))
        for tiles in tensor_files.slabs(tuple(touched), at_once):
            spans = [range(t.start * n, t.stop * n) for t, n in zip(tiles, sides, strict=True)]
            values = stored.read(self._descriptor, held := overlap(tuple(spans), whole))
            found = _tile_sums(values, tensor_files.box_shape(tiles), sides)
            if not torch.equal(found, sums.read(self._descriptor, tiles)):
                raise corrupt
            yield held, values

    def _unsound(self, why: str) -> CheckpointError:
        return _damaged(*self._where, f"is truncated or corrupt ({why:.200})")


def _damaged(directory: str, name: str, why: str) -> CheckpointError:
    return CheckpointError(
        f"the file {name} of the checkpoint in {directory} {why}. Restore it, or load another "
        "checkpoint"
    )
