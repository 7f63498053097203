"""Gives each leaf's gradient the leaf's own spread, before anybody sees it.

Any tensor can be a leaf, so each run of autograd's engine finds them in its graph, and hooks them
for as long as it lasts.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from amonarch.handles.handle import Handle, place_of, ref_of, spread_of
from amonarch.handles.spread import Copies, Spread, is_own
from amonarch.movement.redistribution import settled
from amonarch.movement.resharding import by_key, reshard
from amonarch.sharding.buckets import Buckets
from amonarch.torch_compat.autograd import RUN_BACKWARD, TENSOR_HOOK_TABLES
from amonarch.torch_compat.dispatcher import NoFunctionHooks
from amonarch.torch_compat.patches import Patch

Grads = tuple[torch.Tensor | None, ...]
Roots = Sequence[torch.Tensor | GradientEdge]

_HOOKS, _HOOKS_AFTER = TENSOR_HOOK_TABLES


class _Running(threading.local):
    #: Those of the outermost pass. A reentrant checkpoint's passes go on filling them.
    buckets: Buckets | None = None
    endings: contextlib.ExitStack | None = None


_running = _Running()


@Patch.GRADIENTS.once
def follow_backward() -> None:
    """Call it before the first global tensor is made."""
    Patch.GRADIENTS.wrap(*RUN_BACKWARD, _run_backward)


def gradient_spread(leaf: Spread, grad: Spread) -> Spread:
    """The leaf's, but along the mesh dimensions where the program is written for each rank."""
    pairs = zip(settled(leaf), grad, strict=True)
    return tuple(now if is_own(now) else Copies.EQUAL if is_own(r) else r for r, now in pairs)


def limit_buckets(nbytes: int) -> None:
    """For the rest of this pass, about so many bytes of gradients may be on the second stream."""
    if (buckets := _running.buckets) is not None:
        buckets.limit = min(buckets.limit, nbytes)


def after_backward(callback: Callable[[], None]) -> None:
    """It is called when this thread's outermost pass ends, even by an exception."""
    if _running.endings is None:  # the engine was called without our wrapper
        callback()
    else:
        _running.endings.callback(callback)


@contextlib.contextmanager
def apart_from_backward() -> Iterator[None]:
    """A pass that starts inside is finished inside, even in the course of another one."""
    outer = _running.buckets, _running.endings
    try:
        with contextlib.ExitStack() as _running.endings:
            _running.buckets = None
            yield
    finally:
        _running.buckets, _running.endings = outer


def _run_backward(
    engine: Callable[..., Grads], roots: Roots, *args: object, **options: object
) -> Grads:
    if _running.endings is not None:
        return _run_hooked(engine, roots, *args, **options)
    with contextlib.ExitStack() as _running.endings:
        try:
            return _run_hooked(engine, roots, *args, **options)
        finally:
            _running.endings = None


def _run_hooked(
    engine: Callable[..., Grads], roots: Roots, *args: object, **options: object
) -> Grads:
    if not any(isinstance(root, Handle | GradientEdge) for root in roots):
        return engine(roots, *args, **options)
    outer = _running.buckets
    buckets = _running.buckets = outer or Buckets()
    accumulates = options.get("accumulate_grad", True)
    try:
        with contextlib.ExitStack() as hooks:
            with NoFunctionHooks():
                for node, leaf in _leaves_below(roots):
                    if getattr(leaf, _HOOKS):
                        hooks.enter_context(_ahead_of_hooks(buckets, leaf))
                    if accumulates:
                        hook = functools.partial(_accumulating, buckets, leaf)
                        hooks.callback(node.register_prehook(hook).remove)
            grads = engine(roots, *args, **options)
    finally:
        _running.buckets = outer
        if outer is None:
            buckets.finish()
    inputs = args[3] if len(args) > 3 else options.get("inputs")
    return grads if accumulates else _laid_out(grads, cast(Roots, inputs))


def _leaves_below(roots: Roots) -> Iterator[tuple[Node, Handle]]:
    edges = [
        root if isinstance(root, GradientEdge) else get_gradient_edge(root)
        for root in roots
        if isinstance(root, GradientEdge) or root.requires_grad
    ]
    seen: set[Node | None] = {None, *(edge.node for edge in edges)}
    unvisited = [node for node in seen if node is not None]
    while unvisited:
        node = unvisited.pop()
        below = node.next_functions
        if not below and isinstance(leaf := getattr(node, "variable", None), Handle):
            yield node, leaf
        for child, _ in below:
            if child is not None and child not in seen:
                seen.add(child)
                unvisited.append(child)


def _aim(leaf: Handle, grad: object) -> Spread | None:
    """The spread that `grad` must be given, if it has another."""
    if not isinstance(grad, Handle) or spread_of(grad) == spread_of(leaf):
        return None
    wanted = gradient_spread(spread_of(leaf), spread_of(grad))
    return None if wanted == spread_of(grad) else wanted


def _can_wait(leaf: Handle, grad: Handle, wanted: Spread) -> bool:
    """Not if the gradient is itself to be differentiated, or belongs to another stream."""
    storage = ref_of(grad).storage
    is_lent = storage is not None and bool(storage.loan or storage.loans)
    is_usual = wanted == spread_of(leaf) and place_of(grad) is place_of(leaf)
    return is_usual and not (is_lent or torch.is_grad_enabled())


def _conformed(buckets: Buckets, leaf: Handle, grad: torch.Tensor | None) -> torch.Tensor | None:
    if (wanted := _aim(leaf, grad)) is None:
        return grad
    assert isinstance(grad, Handle)
    with NoFunctionHooks():
        if _can_wait(leaf, grad, wanted):
            return buckets.add(grad, leaf)
        return reshard([grad], lambda _: wanted)[0]


@contextlib.contextmanager
def _ahead_of_hooks(buckets: Buckets, leaf: Handle) -> Iterator[None]:
    table, key = getattr(leaf, _HOOKS), object()
    theirs = dict(table)
    table.clear()  # torch goes by the order of insertion, whatever `move_to_end` says
    table.update({key: functools.partial(_conformed, buckets, leaf)} | theirs)
    try:
        yield
    finally:
        table.pop(key, None)


def _accumulating(buckets: Buckets, leaf: Handle, grads: Grads) -> Grads | None:
    """Accumulates a gradient in torch's place, unless a hook needs to see the result.

    Torch would read the gradient to copy or add it, and so make its bucket be summed at once.
    """
    (grad,) = grads
    if _running.buckets not in (buckets, None) or (wanted := _aim(leaf, grad)) is None:
        return None
    assert isinstance(grad, Handle)
    with NoFunctionHooks():
        total = leaf.grad
        fits = total is None or (isinstance(total, Handle) and _are_alike(total, leaf))
        is_unseen = leaf.requires_grad and not getattr(leaf, _HOOKS_AFTER)
        if not (fits and is_unseen and _can_wait(leaf, grad, wanted)):
            return (_conformed(buckets, leaf, grad),)
        target = buckets.add(grad, leaf, cast(Handle | None, total))
        if total is None:
            leaf.grad = target
    return (None,)


def _are_alike(total: Handle, leaf: Handle) -> bool:
    return place_of(total) is place_of(leaf) and spread_of(total) == spread_of(leaf)


def _laid_out(grads: Grads, inputs: Roots) -> Grads:
    """What `autograd.grad` returns."""
    with NoFunctionHooks():
        aims = {
            at: wanted
            for at, (leaf, grad) in enumerate(zip(inputs, grads, strict=True))
            if isinstance(leaf, Handle) and leaf.is_leaf and (wanted := _aim(leaf, grad))
        }
    moving = [cast(Handle, grads[at]) for at in aims]
    moved = by_key(moving, [*aims.values()], lambda wanted, some: reshard(some, lambda _: wanted))
    results = dict(zip(aims, moved, strict=True))
    return tuple(results.get(at, grad) for at, grad in enumerate(grads))
