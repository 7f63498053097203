"""`reduce` in its forms, and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from amonarch.errors import LocalTensor, UsageError
from amonarch.protocol.commands import Reduce, reduced_meta
from amonarch.protocol.geometry import Dims
from amonarch.protocol.metadata import Meta
from amonarch.protocol.torch_private import bump_versions
from amonarch.tensors import trees
from amonarch.tensors.capture import Step
from amonarch.tensors.issue import check_access, common_place, submit, tracks_grad
from amonarch.tensors.place import Handle, OpaqueHandle, Place, meta_of, place_of, wrap
from amonarch.tensors.selections import LEAVES, Selection, flatten, leaf_names

T = TypeVar("T")

REDUCTIONS = ("sum", "avg", "prod", "min", "max", "band", "bor", "bxor", "stack")
_LOCAL_FOLDS: dict[str, Any] = {"prod": torch.prod, "min": torch.amin, "max": torch.amax}


class _Form(NamedTuple):
    dims: tuple[str, ...]
    reduction: str
    scatter: bool
    grad: str = "adjoint"


def reduce(
    tree: T,
    dims: Dims,
    reduction: str = "sum",
    scatter: bool = False,
    out: Any = None,
    *,
    grad: str = "adjoint",
) -> T:
    """Combines each tensor of a tree across `dims` of its mesh; `()` means all of them.

    `reduction` is one of sum, avg, prod, min, max, band, bor and bxor, or stack, which gathers
    along a new first dimension. With `scatter`, each rank keeps its own row of the result.
    With `grad="identity"`, the backward of a sum passes each rank's gradient through.
    """
    if reduction not in REDUCTIONS:
        raise ValueError(f"unknown reduction {reduction!r}; use one of {', '.join(REDUCTIONS)}")
    if grad != "adjoint" and (grad, reduction, bool(scatter)) != ("identity", "sum", False):
        raise ValueError(
            f"grad={grad!r} does not fit; use 'adjoint', or 'identity' for a plain sum"
        )
    leaves, layouts, rebuild = flatten(tree)
    check_tensors(leaves, "reduce()")
    if any(layout != place_of(leaf).layout for leaf, layout in zip(leaves, layouts, strict=True)):
        raise UsageError("a slice of a mesh cannot be reduced; send it with to_mesh() first")
    targets = None if out is None else leaves
    if out is not None and out is not tree:
        leaves, targets = _pair_up(tree, out)
    groups: dict[Place, list[int]] = {}
    for position, leaf in enumerate(leaves):
        groups.setdefault(place_of(leaf), []).append(position)
    work = []
    for place, positions in groups.items():
        form = _Form(place.layout.dims(dims), reduction, bool(scatter), grad)
        handles = [leaves[position] for position in positions]
        outs = None if targets is None else [targets[position] for position in positions]
        _check(place, form, handles, outs, leaf_names(positions, len(leaves)))
        work.append((positions, form, handles, outs))
    results = list(leaves)
    for positions, form, handles, outs in work:
        for position, result in zip(positions, _reduce(form, handles, outs), strict=True):
            results[position] = result
    return rebuild(results) if out is None else out  # type: ignore[no-any-return]


def reduce_(
    tree: T, dims: Dims, reduction: str = "sum", scatter: bool = False, **options: str
) -> T:
    """`reduce`, in place."""
    return reduce(tree, dims, reduction, scatter, tree, **options)


def replicated(handle: Handle, dims: Dims) -> Any:
    return _Replicated.apply(place_of(handle).layout.dims(dims), handle)


def check_tensors(leaves: Sequence[Any], what: str) -> None:
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, OpaqueHandle):
            raise UsageError(f"{what} takes tensors; an OpaqueRef stays where it was made")
        if isinstance(leaf, torch.Tensor) and not isinstance(leaf, Handle):
            (name,) = leaf_names([position], len(leaves))
            raise LocalTensor(f"{name} given to {what} is local; upload it with distribute()")


def present(function: Callable[[list[Any]], Sequence[Any]], grads: Sequence[Any]) -> list[Any]:
    """Applies `function` to the gradients that exist, all at once."""
    given = [grad for grad in grads if grad is not None]
    results = iter(function(given) if given else ())
    return [None if grad is None else next(results) for grad in grads]


def _pair_up(tree: object, out: object) -> tuple[list[Any], list[Any]]:
    (sources, ours), (targets, theirs) = trees.extract(tree, LEAVES), trees.extract(out, LEAVES)
    pairs = ours.align(theirs)
    if pairs is None or any(isinstance(leaf, Selection) for leaf in (*sources, *targets)):
        raise ValueError("`out` must have the same structure as the tensors to reduce")
    check_tensors(targets, "reduce(out=)")
    return [sources[at] for at, _ in pairs], [targets[at] for _, at in pairs]


def _check(
    place: Place, form: _Form, handles: list[Handle], outs: list[Any] | None, names: list[str]
) -> None:
    if (form.scatter or form.reduction == "stack") and len(form.dims) != 1:
        raise ValueError(
            f"stack and scatter take one dimension, not {list(form.dims)}; name one, or work on "
            "mesh.flatten()"
        )
    size = place.layout.size(form.dims)
    separate = outs is not None and any(a is not b for a, b in zip(handles, outs, strict=True))
    everything = [*handles, *(outs if outs and separate else ())]
    labels = [*names, *(f"`out` of {name}" for name in names if separate)]
    for meta, name in zip(map(meta_of, handles), names, strict=True):
        if form.scatter and meta.shape[:1] != (size,):
            raise ValueError(
                f"to scatter, the first dimension of {name} must be the group's size, {size}, but "
                f"its shape is {meta.shape}; view it as ({size}, -1)"
            )
        inexact = meta.dtype.is_floating_point or meta.dtype.is_complex
        if (inexact and form.reduction.startswith("b")) or (
            meta.dtype.is_complex and form.reduction in ("min", "max")
        ):
            raise TypeError(f"{form.reduction} is not defined for {meta.dtype}; convert {name}")
    for handle, out, name in zip(handles, outs or (), names, strict=False):
        _check_out(out, reduced_meta(meta_of(handle), size, form.reduction, form.scatter), name)
    common_place(everything, labels)
    check_access(everything, labels, range(len(everything) - len(outs or ()), len(everything)))


def _check_out(out: Any, promised: Meta, name: str) -> None:
    meta = meta_of(out) if isinstance(out, Handle) else None
    if meta is None or (meta.shape, *meta[2:4]) != (promised.shape, *promised[2:4]):
        raise ValueError(
            f"reducing {name} gives {promised}, which does not fit in {meta or out!r}; "
            "use reduce() without `out`"
        )
    if any(step == 0 and n > 1 for n, step in zip(meta.shape, meta.stride, strict=True)):
        raise RuntimeError(
            f"more than one element of {name} refers to a single memory location, so it cannot "
            "be written; clone() it first"
        )


def _reduce(form: _Form, handles: list[Handle], outs: list[Handle] | None = None) -> Sequence[Any]:
    if tracks_grad([*handles, *(outs or ())]):
        if form.reduction in _LOCAL_FOLDS:
            results = _fold_locally(form, handles)
        else:
            results = _Reduce.apply(form, *handles)
        if outs is None:
            return results
        return [out.copy_(result) for out, result in zip(outs, results, strict=True)]
    place = place_of(handles[0])
    metas, size = tuple(map(meta_of, handles)), place.layout.size(form.dims)
    writes = [out._ref for out in outs or ()]
    reads = [*(handle._ref for handle in handles), *writes]
    promised = () if outs else (reduced_meta(m, size, form.reduction, form.scatter) for m in metas)
    refs = [place.new_ref(meta) for meta in promised]
    ids = (tuple([ref.id for ref in reads]), tuple([ref.id for ref in refs]))
    command = Reduce(*ids, metas, place.layout, form.dims, form.reduction, form.scatter)
    submit(place.controller, [Step(place.lane, command, reads, writes, refs)])
    if outs:
        bump_versions(outs)
    return outs or [wrap(ref) for ref in refs]


def _fold_locally(form: _Form, handles: list[Handle]) -> list[Any]:
    """The gradients of prod, min and max depend on every rank's value, so each gathers them all."""
    stacks: Sequence[Any] = [handle for handle in handles if handle.requires_grad]
    for dim in form.dims:
        stacks = _reduce(_Form((dim,), "stack", form.scatter), list(stacks))
    # In one fold, so that ranks that tie get equal shares.
    size, fold = place_of(handles[0]).layout.size(form.dims), _LOCAL_FOLDS[form.reduction]
    folded = (fold(s.reshape(size, *s.shape[len(form.dims) :]), 0).to(s.dtype) for s in stacks)
    constants = [handle for handle in handles if not handle.requires_grad]
    others = iter(_reduce(form, constants) if constants else ())
    return [next(folded if handle.requires_grad else others) for handle in handles]


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: _Form, *handles: Handle) -> Any:
        ctx.form, ctx.size = form, place_of(handles[0]).layout.size(form.dims)
        ctx.set_materialize_grads(False)
        results = _reduce(form, list(handles))
        pairs = zip(results, handles, strict=True)
        ctx.mark_non_differentiable(*(new for new, old in pairs if not old.requires_grad))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        dims, reduction, scatter, grad = ctx.form

        def adjoint(grads: list[Handle]) -> Sequence[Any]:
            if reduction == "stack":
                return reduce(grads, dims, "stack" if scatter else "sum", scatter=True)
            if grad == "identity":  # it and `replicated` are each other's backward, to any order
                return [_Replicated.apply(dims, g) if tracks_grad([g]) else g for g in grads]
            if not scatter:
                return reduce(grads, dims, reduction)
            stacks = reduce(grads, dims, "stack")
            return [stack / ctx.size for stack in stacks] if reduction == "avg" else stacks

        return None, *present(adjoint, grads)


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dims: tuple[str, ...], handle: Handle) -> Any:
        ctx.dims = dims
        return handle.view_as(handle)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, reduce(grads[0], ctx.dims, grad="identity")
