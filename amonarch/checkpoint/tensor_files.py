"""Safetensors files, read and written one box of a tensor at a time.

Not by the library, which maps a whole file, wants every tensor at once, does not sync, refuses a
path that is not UTF-8, and reports a full disk without its errno.
"""

from __future__ import annotations

import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from amonarch.protocol.data import memory_of

#: A range of indices for each dimension of a tensor.
Box = tuple[range, ...]

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
#: A shorter stretch of a file is not worth a system call of its own.
SHORTEST_RUN = 64
_MAX_HEADER_BYTES = 100_000_000  # as in safetensors


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def overlap(a: Box, b: Box) -> Box:
    return tuple(
        range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)
    )


def within(inner: Box, outer: Box) -> Box:
    """`inner`, counted from the corner of `outer`."""
    pairs = zip(inner, outer, strict=True)
    return tuple(range(x.start - y.start, x.stop - y.start) for x, y in pairs)


def cut(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    return tensor[tuple(slice(side.start, side.stop) for side in box)]


def slabs(box: Box, most: int) -> Iterator[Box]:
    """`box` in row-major order, in boxes of at most `most` elements."""
    if (count := math.prod(box_shape(box))) <= most:
        yield box
    elif (rows := most // (count // len(box[0]))) > 0:
        yield from ((box[0][at : at + rows], *box[1:]) for at in range(0, len(box[0]), rows))
    else:
        yield from ((range(at, at + 1), *rest) for at in box[0] for rest in slabs(box[1:], most))


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The elements in row-major order. Not a copy, if the tensor has them so already."""
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return memory_of(plain, plain.nbytes)


class FileTensor(NamedTuple):
    """A row-major tensor that begins at byte `start` of a file."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, descriptor: int, box: Box) -> torch.Tensor:
        """Raises `EOFError` if the file ends before the box does."""
        wide, last = box, self._last_cut(box)
        is_short = 0 < math.prod(box_shape(box[last:])) * self.dtype.itemsize < SHORTEST_RUN
        if is_short and last and self._nbytes_from(last) <= 4096:
            wide = (*box[:last], *whole_box(self.shape[last:]))
        tensor = torch.empty(box_shape(wide), dtype=self.dtype, device="cpu")
        for start, memory in self._runs(wide, memory_of(tensor, tensor.nbytes)):
            while memory:
                if not (count := os.preadv(descriptor, [memory], start)):
                    raise EOFError
                start, memory = start + count, memory[count:]
        return tensor if wide == box else cut(tensor, within(box, wide)).contiguous()

    def write(self, descriptor: int, box: Box, tensor: torch.Tensor) -> None:
        for start, memory in self._runs(box, bytes_of(tensor)):
            write_at(descriptor, start, memory)

    def _nbytes_from(self, dim: int) -> int:
        return math.prod(self.shape[dim:]) * self.dtype.itemsize

    def _last_cut(self, box: Box) -> int:
        return max((dim for dim, n in enumerate(self.shape) if len(box[dim]) < n), default=0)

    def _runs(self, box: Box, memory: memoryview) -> Iterator[tuple[int, memoryview]]:
        """The stretches of the file that make up `box`, each with its share of `memory`."""
        if not memory:
            return
        last = self._last_cut(box)
        steps = [self._nbytes_from(dim + 1) for dim in range(len(box))]
        first = self.start + (box[last].start * steps[last] if box else 0)
        length = math.prod(box_shape(box[last:])) * self.dtype.itemsize
        outer = [range(s.start * n, s.stop * n, n) for s, n in zip(box[:last], steps, strict=False)]
        for at, offsets in enumerate(itertools.product(*outer)):
            yield first + sum(offsets), memory[at * length : (at + 1) * length]


def write_at(descriptor: int, start: int, memory: bytes | memoryview) -> None:
    while memory:
        count = os.pwrite(descriptor, memory, start)
        start, memory = start + count, memory[count:]


def lay_out(
    tensors: Mapping[str, FileTensor], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, FileTensor]]:
    """The header of a file of these tensors, and where it puts each of them."""
    header: dict[str, object] = {"__metadata__": metadata}
    offsets, end = {}, 0
    # The widest elements come first, so that every tensor is aligned.
    for key, tensor in sorted(tensors.items(), key=lambda pair: -pair[1].dtype.itemsize):
        offsets[key], end = end, end + tensor.nbytes
        dtype, span = DTYPE_NAMES[tensor.dtype], [offsets[key], end]
        header[key] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    placed = {key: tensors[key]._replace(start=8 + len(text) + at) for key, at in offsets.items()}
    return len(text).to_bytes(8, "little") + text, placed


def read_header(descriptor: int) -> tuple[dict[str, FileTensor], dict[str, str]]:
    """A file's tensors and its metadata. Raises `ValueError`, with the reason, if it is unsound."""
    length = int.from_bytes(os.pread(descriptor, 8, 0), "little")
    size = os.fstat(descriptor).st_size
    if length > min(size - 8, _MAX_HEADER_BYTES):
        raise ValueError("its header does not fit in it")
    try:
        header = dict(json.loads(os.pread(descriptor, length, 8)))
        metadata, tensors, end = dict(header.pop("__metadata__", None) or {}), {}, 0
        for key, stored in sorted(header.items(), key=lambda pair: pair[1]["data_offsets"]):
            (first, last), shape = stored["data_offsets"], tuple(stored["shape"])
            if not (type(first) is type(last) is int and end == first <= last):
                raise ValueError("its tensors overlap or leave gaps")
            if stored["dtype"] not in DTYPES:
                raise ValueError(f"tensor {key} has the unknown dtype {stored['dtype']}")
            tensors[key], end = FileTensor(DTYPES[stored["dtype"]], shape, 8 + length + first), last
            if not all(type(n) is int and n >= 0 for n in shape) or (
                tensors[key].nbytes != last - first
            ):
                raise ValueError(f"tensor {key} has {last - first} bytes")
    except (TypeError, KeyError, RecursionError) as error:
        raise ValueError(
            f"its header lacks {error}" if isinstance(error, KeyError) else error
        ) from None
    if size != 8 + length + end:
        raise ValueError(f"it has {size} bytes, and its header says {8 + length + end}")
    return tensors, metadata
