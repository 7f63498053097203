"""`reduce` in its forms, and their gradients."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from amonarch.errors import UsageError
from amonarch.handles.aliases import respread
from amonarch.handles.capture import Step
from amonarch.handles.handle import Handle, meta_of, place_of, ref_of, spread_of, wrap
from amonarch.handles.issue import check_access, common_place, submit
from amonarch.handles.place import Place
from amonarch.handles.selections import LEAVES, Selection, flatten, leaf_names
from amonarch.handles.spread import Copies, Spread
from amonarch.movement.linear import LinearMap, Tensors, check_tensors, handle_in, is_followed
from amonarch.movement.parts import refuse_global
from amonarch.movement.resharding import as_summands, gathered
from amonarch.movement.traffic import note_traffic
from amonarch.protocol.commands import Reduce, reduced_meta
from amonarch.protocol.geometry import Dims
from amonarch.protocol.metadata import Meta
from amonarch.shipping import trees
from amonarch.torch_compat.views import bump_versions

T = TypeVar("T")

REDUCTIONS = ("sum", "avg", "prod", "min", "max", "band", "bor", "bxor", "stack")
_LOCAL_FOLDS: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "prod": torch.prod,
    "min": torch.amin,
    "max": torch.amax,
}
_FOR_EACH_RANK = (
    "{} is for values that each rank has of its own. amonarch issues a global tensor's "
    "collectives itself, so leave this call out, or use an op such as sum(); to work on the "
    "parts, take them with local()"
)
_FOR_REDUCE = _FOR_EACH_RANK.format("reduce()")
_ONLY_NAME = leaf_names([0], 1)
_reduced_meta = functools.lru_cache(maxsize=4096)(reduced_meta)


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
    out: object = None,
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
    if isinstance(tree, Handle) and (out is None or out is tree):  # as below, with no tree to walk
        place, only = place_of(tree), [tree]
        form = _Form(place.layout.dims(dims), reduction, bool(scatter), grad)
        _check(place, form, only, None if out is None else only, _ONLY_NAME)
        (result,) = _reduce(form, only, None if out is None else only)
        return result if out is None else out  # type: ignore[return-value]
    leaves, layouts, rebuild = flatten(tree, wrapped=True)
    check_tensors(leaves, "reduce()")
    if layouts != [place_of(handle_in(leaf)).layout for leaf in leaves]:
        raise UsageError("a slice of a mesh cannot be reduced; send it with to_mesh() first")
    targets = None
    if out is tree:  # a tensor in two places is written once
        leaves = targets = list({id(leaf): leaf for leaf in leaves}.values())
    elif out is not None:
        leaves, targets = _pair_up(tree, out)
    groups: dict[Place, list[int]] = {}
    for position, leaf in enumerate(leaves):
        groups.setdefault(place_of(handle_in(leaf)), []).append(position)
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
    return rebuild(results) if out is None else out  # type: ignore[return-value]


def reduce_(
    tree: T, dims: Dims, reduction: str = "sum", scatter: bool = False, **options: str
) -> T:
    """`reduce`, in place."""
    return reduce(tree, dims, reduction, scatter, tree, **options)


def replicated(tensor: torch.Tensor, dims: Dims) -> Any:
    check_tensors([tensor], "replicated()")
    names = place_of(handle_in(tensor)).layout.dims(dims)
    refuse_global([handle_in(tensor)], ["the tensor"], _FOR_EACH_RANK.format("replicated()"))

    def adjoint(grads: Tensors) -> Tensors:
        return reduce(as_summands(grads, names), names, grad="identity")

    return LinearMap(_views, adjoint)([tensor])[0]


def _views(handles: Sequence[Handle]) -> Tensors:
    return [handle.view_as(handle) for handle in handles]


def _pair_up(tree: object, out: object) -> tuple[list[Any], list[Any]]:
    (sources, ours), (targets, theirs) = trees.extract(tree, LEAVES), trees.extract(out, LEAVES)
    pairs = ours.align(theirs)
    if pairs is None or any(isinstance(leaf, Selection) for leaf in (*sources, *targets)):
        raise ValueError("`out` must have the same structure as the tensors to reduce")
    check_tensors(targets, "reduce(out=)")
    return [sources[at] for at, _ in pairs], [targets[at] for _, at in pairs]


def _check(
    place: Place, form: _Form, handles: Tensors, outs: Tensors | None, names: list[str]
) -> None:
    if (form.scatter or form.reduction == "stack") and len(form.dims) != 1:
        raise ValueError(
            f"stack and scatter take one dimension, not {list(form.dims)}; name one, or work on "
            "mesh.flatten()"
        )
    size = place.layout.size(form.dims)
    separate = outs is not None and any(a is not b for a, b in zip(handles, outs, strict=True))
    everything = [handle_in(t) for t in (*handles, *(outs if outs and separate else ()))]
    labels = [*names, *(f"`out` of {name}" for name in names if separate)]
    refuse_global(everything, labels, _FOR_REDUCE)
    for handle, out, name in itertools.zip_longest(handles, outs or (), names):
        meta = _meta_shown(handle)
        target = meta if out is handle else None if out is None else _meta_shown(out)
        _check_metas(form, size, meta, target, name)
    common_place(everything, labels)
    check_access(everything, labels, range(len(everything) - len(outs or ()), len(everything)))


@functools.lru_cache(maxsize=4096)
def _check_metas(form: _Form, size: int, meta: Meta, out: Meta | None, name: str) -> None:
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
    if out is not None:
        _check_out(out, reduced_meta(meta, size, form.reduction, form.scatter), name)


def _meta_shown(tensor: torch.Tensor) -> Meta:
    """Under `vmap`, that is without the batch dimension."""
    if isinstance(tensor, Handle):
        return meta_of(tensor)
    return meta_of(handle_in(tensor))._replace(shape=tuple(tensor.shape), stride=tensor.stride())


def _check_out(meta: Meta, promised: Meta, name: str) -> None:
    if (meta.shape, *meta[2:4]) != (promised.shape, *promised[2:4]):
        raise ValueError(
            f"reducing {name} gives {promised}, which does not fit in {meta!r}; "
            "use reduce() without `out`"
        )
    if any(step == 0 and n > 1 for n, step in zip(meta.shape, meta.stride, strict=True)):
        raise RuntimeError(
            f"more than one element of {name} refers to a single memory location, so it cannot "
            "be written; clone() it first"
        )


def _reduce(form: _Form, tensors: Tensors, outs: Tensors | None = None) -> Tensors:
    if not is_followed([*tensors, *(outs or ())]):
        return _issue(form, tensors, outs)
    size = place_of(handle_in(tensors[0])).layout.size(form.dims)
    if form.reduction in _LOCAL_FOLDS:
        results = _fold_locally(form, size, tensors)
    else:
        adjoint = functools.partial(_adjoint, form, size)
        results = LinearMap(functools.partial(_issue, form), adjoint)(tensors)
    if outs is None:
        return results
    return [out.copy_(result) for out, result in zip(outs, results, strict=True)]


def _issue(form: _Form, tensors: Tensors, into: Tensors | None = None) -> Tensors:
    handles, outs = [*map(handle_in, tensors)], [*map(handle_in, into or ())]
    place = place_of(handles[0])
    metas, size = tuple(map(meta_of, handles)), place.layout.size(form.dims)
    writes = [ref_of(out) for out in outs]
    reads = [*(ref_of(handle) for handle in handles), *writes]
    promised = () if outs else (_reduced_meta(m, size, form.reduction, form.scatter) for m in metas)
    spreads = [_spread_after(spread_of(handle), place.layout.names, form) for handle in handles]
    refs = [*map(place.new_ref, promised, spreads)]
    ids = (tuple([ref.id for ref in reads]), tuple([ref.id for ref in refs]))
    command = Reduce(*ids, metas, place.layout, form.dims, form.reduction, form.scatter)
    submit(place.controller, [Step(place.lane, command, reads, writes, refs)])
    note_traffic(place.controller, command)
    if outs:
        bump_versions(outs)
        for out, spread in zip(outs, spreads, strict=True):
            respread(out, place.plain(spread))
    return outs or [wrap(ref) for ref in refs]


@functools.lru_cache(maxsize=1024)
def _spread_after(spread: Spread, names: tuple[str, ...], form: _Form) -> Spread:
    result = Copies.DIFFER if form.scatter else Copies.EQUAL
    return tuple(result if n in form.dims else r for n, r in zip(names, spread, strict=True))


def _fold_locally(form: _Form, size: int, tensors: Tensors) -> Tensors:
    """The gradients of prod, min and max depend on every rank's value, so each gathers them all."""
    followed = [is_followed([tensor]) for tensor in tensors]
    stacks: Tensors = list(itertools.compress(tensors, followed))
    for dim in form.dims if stacks else ():
        stacks = _reduce(_Form((dim,), "stack", form.scatter), list(stacks))
    # In one fold, so that ranks that tie get equal shares.
    fold = _LOCAL_FOLDS[form.reduction]
    folded = (fold(s.reshape(size, *s.shape[len(form.dims) :]), 0).to(s.dtype) for s in stacks)
    constants = [tensor for tensor, chosen in zip(tensors, followed, strict=True) if not chosen]
    others = iter(_issue(form, constants) if constants else ())
    return [next(folded if chosen else others) for chosen in followed]


def _adjoint(form: _Form, size: int, grads: Tensors) -> Tensors:
    dims, reduction, scatter, grad = form
    grads = gathered(grads) if grad == "identity" else as_summands(grads, dims)
    if reduction == "stack":
        return reduce(grads, dims, "stack" if scatter else "sum", scatter=True)
    if grad == "identity":  # it and `replicated` are each other's backward, to any order
        return [replicated(g, dims) if is_followed([g]) else g for g in grads]
    if not scatter:
        return reduce(grads, dims, reduction)
    stacks = reduce(grads, dims, "stack")
    return [stack / size for stack in stacks] if reduction == "avg" else stacks
