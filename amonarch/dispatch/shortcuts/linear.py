"""`F.linear` as one node of autograd's graph, whose forward and backward each take a shortcut.

Torch's own is four nodes, and twelve calls of our dispatch hook for its three matrix products.
That is a third of a transformer's calls. The workers get the same products either way.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from amonarch.dispatch.shortcuts.calls import by_shortcut
from amonarch.handles import scope
from amonarch.handles.handle import HANDLE_TYPES, offset_of, ref_of, shown_offset_of, wrap
from amonarch.handles.refs import Ref
from amonarch.protocol.metadata import Meta
from amonarch.torch_compat.autograd import (
    any_requires_grad,
    backward_will_run,
    forward_ad_active,
    graph_is_retained,
    saved_tensors_hooks,
    transforms_active,
)
from amonarch.torch_compat.dispatcher import Function, Kwargs, any_autocast, count_dispatch_modes
from amonarch.torch_compat.tensors import biased_linear_is_view
from amonarch.torch_compat.views import loose

aten = torch.ops.aten
Memory = tuple[Ref[Any], int, int]
Grads = tuple[torch.Tensor | None, ...]


def linear(function: Function, args: Any, kwargs: Kwargs) -> object:
    if kwargs or not (torch.is_grad_enabled() and _is_usual(*args)):
        return by_shortcut(function, args, kwargs)
    x, bias = args[0], args[2] if len(args) == 3 else None
    result = _apply(bias, x, args[1])
    return result.view(*x.shape[:-1], -1) if x.dim() > 2 and _is_view(bias) else result


def _is_view(bias: object) -> bool:
    """Whether torch's result is a view of its rows. That shows after a write to it."""
    return bias is not None and biased_linear_is_view()


def _is_usual(*tensors: Any) -> bool:
    """Whether autograd has work to do, and nothing else could tell one node from four."""
    metas: list[Meta] = []
    stream = scope.current().direct
    for tensor in tensors if tensors[-1] is not None else tensors[:2]:
        if type(tensor) not in HANDLE_TYPES:
            return False
        signature, storage = (ref := ref_of(tensor)).signature, ref.storage
        if signature.place.stream_name != stream or (storage is not None and storage.guarded):
            return False
        if metas and signature.sharded:  # the rules for split weights follow torch's own ops
            return False
        metas.append(signature.whole)
    return (
        any_requires_grad(*tensors)
        and _is_one_product(*metas)
        and not (loose or any_autocast() or count_dispatch_modes() or transforms_active())
        and not forward_ad_active()
        and saved_tensors_hooks() is None
    )


@functools.lru_cache(maxsize=1024)
def _is_one_product(x: Meta, weight: Meta, bias: Meta | None = None) -> bool:
    return (
        len(x.shape) >= 2
        and x == Meta.contiguous(x.shape, weight.dtype, weight.device)
        and x.dtype.is_floating_point
        and weight.shape[1:] == x.shape[-1:]
        and x.numel * weight.numel > 0
        and bias in (None, Meta.contiguous(weight.shape[:1], x.dtype, x.device))
    )


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim() == 2 else torch.reshape(tensor, (-1, tensor.shape[-1]))


def _shaped(rows: torch.Tensor, leading: Sequence[int]) -> Any:
    """Not as a view, since autograd would refuse a write to that."""
    return rows if len(leading) == 1 else aten._unsafe_view.default(rows, [*leading, rows.shape[1]])


def _product(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
    rows, columns = _rows(x), torch.t(weight)
    product = torch.mm(rows, columns) if bias is None else torch.addmm(bias, rows, columns)
    return product if _is_view(bias) else _shaped(product, x.shape[:-1])


def _gradients(
    grad: torch.Tensor,
    x: torch.Tensor | None,
    weight: torch.Tensor | None,
    of_bias: bool,
    *leading: int,
) -> Grads:
    """`x` is there if the weight needs a gradient, and `weight` if `x` does.

    `leading` is the shape of `x` without its last dimension, unless `grad` shows it.
    """
    rows = _rows(grad)
    of_weight = None if x is None else torch.mm(torch.t(rows), _rows(x))
    of_x = None if weight is None else _shaped(torch.mm(rows, weight), leading or grad.shape[:-1])
    return rows.sum(0) if of_bias else None, of_x, of_weight


def _memory(handle: Any) -> Memory:
    return ref_of(handle), offset_of(handle), shown_offset_of(handle)


def _as_it_was(saved: Any, memory: Memory | None) -> object:
    if not memory or memory[0] is ref_of(saved):
        return saved
    old = wrap(*memory)
    # A second derivative must still reach `saved`.
    return old + (saved - saved.detach()) if torch.is_grad_enabled() else old


class Linear(torch.autograd.Function):
    """The bias is first, as in `addmm`, so that gradients accumulate in torch's order."""

    @staticmethod
    def forward(ctx: Any, bias: object, x: torch.Tensor, weight: torch.Tensor) -> object:
        _, of_x, of_weight = ctx.needs_input_grad
        ctx.save_for_backward(x if of_weight else None, weight if of_x else None)
        # Torch saves views of these, which an assignment to `.data` before backward leaves alone.
        ctx.memory = [_memory(x) if of_weight and x.dim() > 2 else None, of_x and _memory(weight)]
        ctx.leading = x.shape[:-1] if _is_view(bias) else ()
        ctx.set_materialize_grads(False)
        return by_shortcut(_product, (x, weight, bias), {})

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> object:  # type: ignore[override]
        x, weight = map(_as_it_was, ctx.saved_tensors, ctx.memory)
        if not graph_is_retained():
            ctx.memory = ()
        if grad is None:
            return None, None, None
        of_bias = ctx.needs_input_grad[0]
        if scope.current().backward_selects:  # which `needs_input_grad` does not show
            *first, of_x, of_weight = (
                node is not None and backward_will_run(node) for node, _ in ctx.next_functions
            )
            x, weight, of_bias = x if of_weight else None, weight if of_x else None, any(first)
        return by_shortcut(_gradients, (grad, x, weight, of_bias, *ctx.leading), {})


# Torch's wrapper around this only serves `torch.func`, and costs as much as an op.
_apply = super(torch.autograd.Function, Linear).apply
