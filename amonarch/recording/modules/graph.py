"""The autograd graph that a recorded forward built, kept so that backward can be recorded from it.

Its tensors stand for no values, since the forward's commands run only as replays. While backward
runs through the graph, each of them is bound to the tensor that one replay has made in its place.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch.autograd.graph import GradientEdge

from amonarch.handles.backward import edges_below, mark_crossing
from amonarch.handles.handle import Handle, offset_of, place_of, ref_of, shown_offset_of, wrap
from amonarch.handles.refs import Ref, Storage
from amonarch.sharding.ops.mirrors import root_of
from amonarch.torch_compat.autograd import TENSOR_HOOK_TABLES
from amonarch.torch_compat.dispatcher import NoFunctionHooks
from amonarch.torch_compat.task_modes import undisturbed
from amonarch.torch_compat.tensors import version_of

Grads = Sequence[torch.Tensor | None]


class _Ends:
    """The gradients that enter the graph, and those that leave it, by the argument's position."""

    def __init__(self) -> None:
        self.entering: Grads = ()
        self.leaving: dict[int, torch.Tensor | None] = {}


class _Entrance(torch.autograd.Function):
    """Unlike a leaf, it takes a gradient in whatever sharding that comes."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, ends: _Ends, at: int, box: list[Handle]) -> Handle:
        ctx.set_materialize_grads(False)
        ctx.ends, ctx.at = ends, at
        mark_crossing(ctx, place_of(box[0]))
        return box[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[None, ...]:  # type: ignore[override]
        ctx.ends.leaving[ctx.at] = grad
        return None, None, None, None


class _GraphRoot(torch.autograd.Function):
    """Holds the graph, and none of the results."""

    @staticmethod
    def forward(ctx: Any, ends: _Ends, *results: Handle) -> torch.Tensor:
        ctx.ends = ends
        return _local_zero()

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Grads:  # type: ignore[override]
        return None, *ctx.ends.entering


class _Packed:
    """Torch checks no versions under hooks. This checks for writes by the forward itself."""

    def __init__(self, tensor: torch.Tensor) -> None:
        with NoFunctionHooks():
            self.tensor, self.version = tensor.detach(), version_of(tensor)
        self.was_written = False

    def unpack(self) -> torch.Tensor:
        if self.was_written:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation in the forward: a tensor of shape {list(self.tensor.shape)}"
            )
        return self.tensor


class ForwardGraph:
    """`arguments` and `results` are the positions of those that require grad.

    `refs` are those whose values backward may need. `leaves` are the captured tensors that get
    gradients, which as a rule are the module's parameters.
    """

    def __init__(self) -> None:
        self.arguments: list[int] = []
        self.results: list[int] = []
        self.leaves: list[Handle] = []
        self.refs: list[Ref] = []
        #: The parameters of the forward's replay, whose seeds a recomputation draws again.
        self.parameters: Sequence[float] = ()
        self._ends = _Ends()
        self._root: torch.Tensor | None = None
        self._saved: weakref.WeakSet[_Packed] = weakref.WeakSet()

    def parameter(self, at: int) -> float:
        return self.parameters[at]

    def track(self, formal: Handle, at: int) -> Handle:
        self.arguments.append(at)
        with NoFunctionHooks():
            anchor = _local_zero().requires_grad_()
        return cast(Handle, _Entrance.apply(anchor, self._ends, at, [formal]))

    def saving(self) -> torch.autograd.graph.saved_tensors_hooks:
        """It also keeps the caller's hooks out, which are for the tensors of a replay."""
        everything = self._saved

        def pack(tensor: torch.Tensor) -> _Packed:
            everything.add(saved := _Packed(tensor))
            return saved

        vars(pack)["only_watches"] = True
        return torch.autograd.graph.saved_tensors_hooks(pack, _Packed.unpack)

    def end_in(self, results: Sequence[object], positions: list[int]) -> set[Storage]:
        """Gives the storages that were saved."""
        self.results = positions
        self._root = _GraphRoot.apply(self._ends, *(results[at] for at in positions))
        for saved in self._saved:
            saved.was_written = version_of(saved.tensor) != saved.version
        handles = (saved.tensor for saved in self._saved if isinstance(saved.tensor, Handle))
        return {ref_of(root_of(handle)).shared_storage() for handle in handles}

    def feeds(self, result: int, others: Iterable[int]) -> bool:
        """Whether another of these was computed from it. All are positions in `results`."""
        assert self._root is not None and self._root.grad_fn is not None
        edges = self._root.grad_fn.next_functions
        return edges[result] in edges_below(edges[at] for at in others if at != result)

    def backward(self, grads: Grads, saved: Sequence[Handle]) -> Grads:
        """The gradients of the arguments and then of the leaves, which must be `set_aside`."""
        assert self._root is not None and self._root.grad_fn is not None
        root = GradientEdge(self._root.grad_fn, 0)
        self._ends.entering = grads
        try:
            with self._bound_to(saved):
                torch.autograd.backward([root], [_local_zero()], retain_graph=True)
                with NoFunctionHooks():
                    found = [*map(self._ends.leaving.get, self.arguments)]
                    found += [leaf.grad for leaf in self.leaves]
                bound = dict(zip(self.refs, map(ref_of, saved), strict=True))
                return [_unbound(grad, bound) for grad in found]
        finally:
            self._ends.entering, self._ends.leaving = (), {}
            with NoFunctionHooks():
                for leaf in self.leaves:
                    leaf.grad = None

    @contextlib.contextmanager
    def _bound_to(self, saved: Sequence[Handle]) -> Iterator[None]:
        before = [(ref.id, ref.signature, ref.storage) for ref in self.refs]
        try:
            for ref, real in zip(self.refs, map(ref_of, saved), strict=True):
                ref.id, ref.signature, ref.storage = real.id, real.signature, real.shared_storage()
            yield
        finally:
            for ref, fields in zip(self.refs, before, strict=True):
                ref.id, ref.signature, ref.storage = fields

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """The leaves' gradients and hooks, which belong to the caller's backward."""
        with NoFunctionHooks():
            grads = [leaf.grad for leaf in self.leaves]
            tables = (getattr(leaf, name) for leaf in self.leaves for name in TENSOR_HOOK_TABLES)
            hooks = [(table, dict(table)) for table in tables if table]
        try:
            with NoFunctionHooks():
                for leaf in self.leaves:
                    leaf.grad = None
            for table, _ in hooks:
                table.clear()
            yield
        finally:
            for table, entries in hooks:
                table.update(entries)
            with NoFunctionHooks():
                for leaf, grad in zip(self.leaves, grads, strict=True):
                    leaf.grad = grad


def _local_zero() -> torch.Tensor:
    with undisturbed():
        return torch.zeros((), device="cpu")


def _unbound(grad: torch.Tensor | None, bound: dict[Ref, Ref]) -> torch.Tensor | None:
    """A custom function may return a tensor that it has saved."""
    if isinstance(grad, Handle) and ref_of(grad) in bound:
        return cast(Handle, wrap(bound[ref_of(grad)], offset_of(grad), shown_offset_of(grad)))
    return grad
