"""Communication as a linear map, which autograd, forward-mode AD and `torch.func` can follow."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from amonarch.errors import LocalTensor, UsageError
from amonarch.handles.backward import mark_crossing
from amonarch.handles.handle import Handle, OpaqueHandle
from amonarch.handles.issue import tracks_grad
from amonarch.handles.place import Place
from amonarch.handles.selections import leaf_names
from amonarch.torch_compat.autograd import forward_ad_active, transforms_active, under_transforms

Tensors = Sequence[torch.Tensor]


@dataclasses.dataclass(slots=True)
class LinearMap:
    """Gives one result for each tensor, and must treat a last dimension as a batch.

    `issue` gets plain handles. `adjoint` gets gradients that may be followed in their turn.
    `target` is the place of the results, if it is not that of the tensors.
    """

    issue: Callable[[Sequence[Handle]], Tensors]
    adjoint: Callable[[Tensors], Tensors]
    target: Place | None = None

    def __call__(self, tensors: Tensors) -> Tensors:
        if not is_followed(tensors):
            return self.issue([*map(handle_in, tensors)])
        if len(tensors) > 1 and forward_ad_active():  # torch wants a tangent for all or for none
            return [self([tensor])[0] for tensor in tensors]
        function = _Transformable if transforms_active() else _Differentiable
        results: Tensors = function.apply(self, *tensors)
        return results


def handle_in(tensor: torch.Tensor) -> Any:
    """Under `torch.func`, a handle shows as a plain tensor that wraps it."""
    return tensor if isinstance(tensor, Handle) else under_transforms(tensor)


def check_tensors(leaves: Sequence[object], what: str) -> None:
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, OpaqueHandle):
            raise UsageError(f"{what} takes tensors; an OpaqueRef stays where it was made")
        if not (isinstance(leaf, torch.Tensor) and isinstance(handle_in(leaf), Handle)):
            (name,) = leaf_names([position], len(leaves))
            raise LocalTensor(f"{name} given to {what} is local; upload it with distribute()")


def is_followed(tensors: Tensors) -> bool:
    """Whether a gradient, a tangent or a batch dimension has to pass through an op on these."""
    return tracks_grad(tensors) or is_transformed(tensors)


def is_transformed(tensors: Tensors) -> bool:
    for tensor in tensors:
        if not isinstance(tensor, Handle):
            return True
    return forward_ad_active() and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def _set_up(ctx: Any, linear: LinearMap, tensors: Tensors, results: Tensors) -> None:
    ctx.linear = linear
    if linear.target is not None:
        mark_crossing(ctx, linear.target)
    ctx.set_materialize_grads(False)
    if not forward_ad_active():  # or the mark would cost a result its tangent
        pairs = zip(results, tensors, strict=True)
        ctx.mark_non_differentiable(*(new for new, old in pairs if not old.requires_grad))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, linear: LinearMap, *handles: Handle) -> Tensors:
        results = tuple(linear.issue(handles))
        _set_up(ctx, linear, handles, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        given = [grad for grad in grads if grad is not None]
        results = iter(ctx.linear.adjoint(given) if given else ())
        return None, *(None if grad is None else next(results) for grad in grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> Tensors:
        return tuple(ctx.linear(tangents[1:]))


class _Transformable(_Differentiable):
    """The form that `torch.func` needs. Torch inspects its signature at every call."""

    @staticmethod
    def forward(linear: LinearMap, *handles: Handle) -> Tensors:  # type: ignore[override]
        return tuple(linear.issue(handles))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        _set_up(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def vmap(
        info: object, in_dims: Sequence[int | None], linear: LinearMap, *tensors: torch.Tensor
    ) -> tuple[Tensors, tuple[int | None, ...]]:
        dims = in_dims[1:]
        pairs = zip(tensors, dims, strict=True)
        results = linear([t if dim is None else t.movedim(dim, -1) for t, dim in pairs])
        pairs = zip(results, dims, strict=True)
        return tuple(results), tuple(None if dim is None else t.dim() - 1 for t, dim in pairs)
