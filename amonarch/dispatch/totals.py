"""Keeps a gradient split where backward sees no tensor that would tell it of the split.

The backward of a sum or a mean expands a gradient that all ranks have, and that of an embedding
makes a table. Left alone, every rank would hold the gradient of the whole batch or vocabulary.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch.autograd.graph import Node

from amonarch.handles.handle import Handle, meta_of, ref_of, spread_of
from amonarch.handles.place import Signature
from amonarch.handles.spread import Copies, Split
from amonarch.movement.parts import advanced, part_of, run, shape_of, whole_of
from amonarch.movement.redistribution import redistribute, settled
from amonarch.torch_compat.dispatcher import (
    Args,
    DispatchMode,
    Function,
    Kwargs,
    NoFunctionHooks,
    pop_dispatch_mode,
    push_dispatch_mode,
)
from amonarch.torch_compat.operators import OpOverload

aten = torch.ops.aten

#: The functions whose last op may be such a sum or mean, of a tensor like their first argument.
TOTALS: tuple[Function, ...] = (
    *(torch.sum, torch.mean, torch.Tensor.sum, torch.Tensor.mean),
    *(F.l1_loss, F.kl_div, F.poisson_nll_loss, F.gaussian_nll_loss, F.hinge_embedding_loss),
)


def keep_gradient_split(tensor: object, total: object) -> None:
    if not (isinstance(tensor, Handle) and (signature := ref_of(tensor).signature).sharded):
        return
    with NoFunctionHooks():
        node = total.grad_fn if isinstance(total, Handle) else None
    if node is not None and isinstance(total, Handle):
        pairs = zip(signature.spread, spread_of(total), strict=False)
        if any(isinstance(then, Split) and not isinstance(now, Split) for then, now in pairs):
            _run_under(_Splitting(signature), node)


def keep_table_split(table: object, found: object) -> None:
    if not (isinstance(table, Handle) and (signature := ref_of(table).signature).sharded):
        return
    with NoFunctionHooks():
        node = found.grad_fn if isinstance(found, Handle) else None
    splits = [r for r in signature.spread if isinstance(r, Split) and r.dim == 0]
    if node is not None and splits == [Split(0)]:
        _run_under(_SplittingTable(signature), node)


def _run_under(mode: DispatchMode, node: Node) -> None:
    """If the node raises, the engine puts the modes back itself."""
    node.register_prehook(lambda _: push_dispatch_mode(mode))
    node.register_hook(_leave_mode)


def _leave_mode(*_: object) -> None:
    pop_dispatch_mode(None)


class _Splitting(DispatchMode):
    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self._signature = signature

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        result = op(*args, **kwargs or {})
        if op is not aten.expand.default or not isinstance(result, Handle):
            return result
        ours, like = ref_of(result).signature, self._signature
        if ours.place is not like.place or ours.size != like.size:
            return result
        stride, spread = meta_of(result).stride, list(ours.spread)
        for axis, split in enumerate(like.spread):
            is_repeated = isinstance(split, Split) and not (split.factors or stride[split.dim])
            if is_repeated and spread[axis] is Copies.EQUAL:
                spread[axis] = split  # which takes a view, and no copy
        return redistribute([result], [tuple(spread)])[0]


class _SplittingTable(_Splitting):
    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if op is not aten.embedding_dense_backward.default:
            return op(*args, **kwargs or {})
        grad, indices, _, ignored, by_frequency = args
        like, axis = self._signature, self._signature.spread.index(Split(0))
        for x in (grad, indices):
            if not isinstance(x, Handle) or spread_of(x)[axis] is not Copies.EQUAL or by_frequency:
                return op(*args)
        assert isinstance(indices, Handle)
        [indices] = redistribute([indices], [settled(spread_of(indices))])  # a term is no index
        # Other ranks' words go to one more row, which the kernel skips as padding.
        rows, words = like.meta.shape[0], part_of(indices)
        own = advanced(words, axis, -rows)
        skipped = run(aten.eq.Scalar, words, ignored)
        for outside in (run(aten.lt.Scalar, own, 0), run(aten.ge.Scalar, own, rows)):
            skipped = run(aten.logical_or.default, skipped, outside)
        own = run(aten.masked_fill.Scalar, own, skipped, rows)
        # Nothing moves along the axis, so the op may take the ranks' indices for equal.
        own = whole_of(own, spread_of(indices), shape_of(indices))
        table = run(op, grad, own, rows + 1, rows, False)
        spread = tuple(Split(0) if at == axis else r for at, r in enumerate(spread_of(table)))
        part = run(aten.slice.Tensor, part_of(table), 0, 0, rows)
        return whole_of(part, spread, (like.whole.shape[0], shape_of(table)[1]))
