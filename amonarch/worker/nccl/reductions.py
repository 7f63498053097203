"""The launches of a `Reduce`. NCCL reads and writes tensors where they lie, if it can."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist

from amonarch.protocol.commands import Reduce, reduced_meta
from amonarch.protocol.launches import PIECE_BYTES, is_widened, launches
from amonarch.protocol.metadata import Meta
from amonarch.torch_compat.nccl import Nccl
from amonarch.torch_compat.tensors import storage_key
from amonarch.worker.comms.folds import fold

_OP = dist.ReduceOp
_Op = dist.ReduceOp.RedOpType
_OPS = {"sum": _OP.SUM, "prod": _OP.PRODUCT, "min": _OP.MIN, "max": _OP.MAX}
_BOOLEAN_OPS = dict.fromkeys(("sum", "max", "bor"), _OP.MAX)
_BOOLEAN_OPS |= dict.fromkeys(("prod", "min", "band"), _OP.MIN)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)

Tensors = Sequence[torch.Tensor]
Action = Callable[[], object]


@functools.lru_cache(maxsize=256)
def promised_by(metas: tuple[Meta, ...], size: int, reduction: str, scatter: bool) -> list[Meta]:
    return [reduced_meta(meta, size, reduction, scatter) for meta in metas]


def enqueue(nccl: Nccl | None, command: Reduce, sources: Tensors, targets: Tensors) -> Tensors:
    """The results, which are `targets` if there are any. A group of one needs no `nccl`.

    What is launched depends on metadata alone, so it is the same on every member.
    """
    size = nccl.size if nccl else 1
    promised = promised_by(command.metas, size, command.reduction, command.scatter)
    results = targets or [meta.empty() for meta in promised]
    tangled = _tangled(sources, targets)
    sources = [each.clone() if at in tangled else each for at, each in enumerate(sources)]
    if nccl is None:
        for result, source in zip(results, sources, strict=True):
            result.copy_(source.reshape(result.shape))
        return results
    for positions in launches(command.metas):
        trip = _Trip(nccl, command.reduction, command.scatter)
        for at in positions:
            trip.add(sources[at], results[at], promised[at], len(sources) + at in tangled)
        trip.launch()
    return results


def pattern_of(command: Reduce) -> str | None:
    """Of the messages between pairs of members, if it has any."""
    moved = (_native_op(meta.dtype, command.reduction) is None for meta in command.metas)
    return "all to all" if command.scatter and any(moved) else None


def _tangled(sources: Tensors, targets: Tensors) -> set[int]:
    """Positions in `sources + targets` that may overlap, other than a source that is its target."""
    if not targets:
        return set()
    count, spans = len(sources), []
    for at, tensor in enumerate((*sources, *targets)):
        if at < count and _is_same(tensor, targets[at]):
            continue
        twin = at - count if at >= count and _is_same(tensor, sources[at - count]) else at
        spans.append((storage_key(tensor), tensor, {at, twin}))
    if len({key for key, _, _ in spans}) == len(spans):
        return set()
    tangled: set[int] = set()
    cluster: list[set[int]] = []
    reach = (0, 0)
    extents = sorted(((key, *_bytes_of(tensor)), places) for key, tensor, places in spans)
    for (key, start, end), places in extents:
        if (key, start) >= reach:
            cluster = []
        cluster.append(places)
        reach = max(reach, (key, end))
        if len(cluster) > 1:
            tangled.update(cluster[0], places)
    return tangled


def _bytes_of(tensor: torch.Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + Meta.of(tensor).extent * tensor.itemsize


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or (a.data_ptr() == b.data_ptr() and Meta.of(a) == Meta.of(b))


class _Trip:
    """The tensors of one launch, with what must follow it."""

    def __init__(self, nccl: Nccl, reduction: str, scatter: bool) -> None:
        self._nccl, self._reduction, self._scatter = nccl, reduction, scatter
        self._calls: list[Action] = []
        self._afterwards: list[Action] = []
        self._widened_bytes = 0

    def add(self, source: torch.Tensor, result: torch.Tensor, meta: Meta, tangled: bool) -> None:
        op = _native_op(source.dtype, self._reduction)
        in_place = op is not None and not self._scatter
        # An all-reduce takes elements in any order, as long as it is the same on all members.
        layout = Meta.of(result).dense() if in_place and not result.is_contiguous() else meta
        # An all-to-all cannot run in place: it may receive a part before it has sent that one.
        tangled = tangled or (self._reduction == "stack" and _is_same(source, result))
        usable = not (tangled or result.is_meta or result.is_conj() or result.is_neg())
        fits = result.stride() == layout.stride or layout.same_layout(result.stride())
        out = result if usable and fits else layout.empty()
        flat = out.as_strided((meta.numel,), (1,))
        if op is None:
            self._move(_flat(source), flat)
        elif self._scatter:
            self._reduce_scatter(_flat(source), flat, op)
        else:
            if not _is_same(source, out):
                out.copy_(source)
            self._all_reduce(flat, op)
        if out is not result and not result.is_meta:
            self._afterwards.append(functools.partial(result.copy_, out))

    def launch(self) -> None:
        with self._nccl.together() if len(self._calls) > 1 else contextlib.nullcontext():
            for call in self._calls:
                call()
        for action in self._afterwards:
            action()
        self._calls, self._afterwards, self._widened_bytes = [], [], 0

    def _all_reduce(self, flat: torch.Tensor, op: _Op) -> None:
        if is_widened(flat.dtype, self._reduction, self._nccl.size):
            self._reduce_widened(_numbers(flat), _numbers(flat), op)
            return
        for piece in flat.split(PIECE_BYTES) if self._drops_nans(flat) else ():
            self._nccl.all_reduce(_numbers(nans := piece.isnan()), _OP.MAX)
            piece.masked_fill_(nans, torch.nan)
            del nans
        self._calls.append(functools.partial(self._nccl.all_reduce, _numbers(flat), op))

    def _reduce_scatter(self, source: torch.Tensor, out: torch.Tensor, op: _Op) -> None:
        nccl = self._nccl
        if is_widened(source.dtype, self._reduction, nccl.size):
            self._reduce_widened(_numbers(source), _numbers(out), op)
            return

        def restore_nans() -> None:
            for rows, piece in _pieces(source.view(nccl.size, -1), out, PIECE_BYTES // nccl.size):
                nans = torch.empty_like(piece, dtype=torch.bool)
                nccl.reduce_scatter(_numbers(nans), _numbers(_flat(rows.isnan())), _OP.MAX)
                piece.masked_fill_(nans, torch.nan)

        self._calls.append(lambda: nccl.reduce_scatter(_numbers(out), _numbers(source), op))
        if self._drops_nans(source):
            self._afterwards.append(restore_nans)

    def _reduce_widened(self, source: torch.Tensor, out: torch.Tensor, op: _Op) -> None:
        nccl, rows = self._nccl, source.view(-1, len(out))
        for terms, piece in _pieces(rows, out, PIECE_BYTES // (4 * len(rows))):
            total = wide = _flat(terms.float())
            if self._scatter:
                total = wide.new_empty(len(piece))
                self._calls.append(functools.partial(nccl.reduce_scatter, total, wide, op))
            else:
                self._calls.append(functools.partial(nccl.all_reduce, wide, op))
            self._afterwards.append(functools.partial(piece.copy_, total))
            self._widened_bytes += wide.nbytes
            del total, wide
            if self._widened_bytes >= PIECE_BYTES:
                self.launch()

    def _drops_nans(self, tensor: torch.Tensor) -> bool:
        """NCCL's `min` and `max` prefer a number to a NaN, and torch's prefer the NaN."""
        return self._reduction in ("min", "max") and tensor.is_floating_point()

    def _move(self, source: torch.Tensor, out: torch.Tensor) -> None:
        """For a stack, and for what NCCL cannot compute, which is folded here."""
        nccl = self._nccl
        move = nccl.all_to_all if self._scatter else nccl.all_gather
        if self._reduction == "stack":
            if self._scatter:  # sends cannot share a launch with collectives
                move(raw(out), raw(source))
            else:
                self._calls.append(functools.partial(move, raw(out), raw(source)))
            return
        width = max(PIECE_BYTES // (nccl.size * source.itemsize), 1)
        for rows, piece in _pieces(source.view(-1, len(out)), out, width):
            terms = source.new_empty(nccl.size, len(piece))
            move(raw(terms), raw(_flat(rows)))
            fold(terms.unbind(), self._reduction, piece)


def _native_op(dtype: torch.dtype, reduction: str) -> _Op | None:
    if dtype is torch.bool:
        return _BOOLEAN_OPS.get(reduction)
    if reduction == "avg":
        return _OP.AVG if dtype.to_real() in _FLOATS else None
    if dtype in _FLOATS or dtype in _INTEGERS or (dtype.is_complex and reduction == "sum"):
        return _OPS.get(reduction)
    return None


def _pieces(
    rows: torch.Tensor, out: torch.Tensor, width: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    return zip(rows.split(width, dim=1), out.split(width), strict=True)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.resolve_conj().resolve_neg().contiguous()
    return plain.as_strided((plain.numel(),), (1,))


def _numbers(flat: torch.Tensor) -> torch.Tensor:
    """In a dtype that NCCL has."""
    return flat.view(torch.uint8 if flat.dtype is torch.bool else flat.dtype.to_real())


def raw(dense: torch.Tensor) -> torch.Tensor:
    """Its memory as bytes."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
