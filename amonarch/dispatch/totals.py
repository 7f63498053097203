"""Keeps the gradient of a sum or a mean over a split dimension split.

Their backward expands a gradient that all ranks have, and sees no tensor that would tell it of the
split. Left alone, every rank would hold the whole batch's gradient, and compute with all of it.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

from amonarch.handles.handle import Handle, meta_of, ref_of, spread_of
from amonarch.handles.place import Signature
from amonarch.handles.spread import Copies, Split
from amonarch.movement.redistribution import redistribute
from amonarch.torch_compat.private import (
    Args,
    DispatchMode,
    Kwargs,
    NoFunctionHooks,
    OpOverload,
    pop_dispatch_mode,
    push_dispatch_mode,
)

#: The functions whose last op may be such a sum or mean, of a tensor like their first argument.
TOTALS = (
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
            # If the node raises, the engine puts the modes back itself.
            node.register_prehook(lambda _: push_dispatch_mode(_Splitting(signature)))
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
        if op is not torch.ops.aten.expand.default or not isinstance(result, Handle):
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
