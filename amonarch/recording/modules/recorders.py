"""What recording a module's forward and its backward adds to recording a function."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from amonarch.controller.future import Future
from amonarch.controller.sites import Site
from amonarch.handles.capture import Step
from amonarch.handles.handle import AnyHandle, Handle, ref_of
from amonarch.handles.refs import Ref, Storage
from amonarch.recording.modules.graph import ForwardGraph
from amonarch.recording.recorder import Recorder
from amonarch.recording.state.logs import Addition
from amonarch.sharding.gradients import apart_from_backward
from amonarch.sharding.ops.mirrors import refresh
from amonarch.torch_compat.autograd import any_requires_grad
from amonarch.torch_compat.dispatcher import NoFunctionHooks
from amonarch.torch_compat.modules import module_tables

T = TypeVar("T")


class _ModuleRecorder(Recorder):
    under_autograd = True

    def run(
        self, fn: Callable[..., T], name: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> T:
        """It may be recorded in the course of a backward pass, and must leave nothing to that."""
        with apart_from_backward():
            return super().run(fn, name, args, kwargs)


@dataclass
class Handover:
    """What a recorded forward leaves for its backward."""

    #: The refs that it may need, each with its position among the arguments and the new refs.
    sources: list[tuple[weakref.ref[Ref], int]]
    #: What is saved and the caller can write: positions among arguments and results, or captures.
    checked: list[int | Handle]
    #: Refs of the graph that have no value until backward gathers them again.
    vacant: weakref.WeakSet[Ref]
    outside_objects: dict[int, tuple[object, str]]
    own_cells: set[int]


class ForwardRecorder(_ModuleRecorder):
    """`handover` is set if a result requires grad."""

    def __init__(self, module: torch.nn.Module, *args: Any) -> None:
        self._module = module
        self.graph = ForwardGraph()
        self.handover: Handover | None = None
        #: Why no call with gradients can ever be replayed, if so.
        self.refusal: str | None = None
        self._produced: set[int] = set()
        super().__init__(*args)

    def _formal(self, handle: AnyHandle, at: int) -> AnyHandle:
        formal = super()._formal(handle, at)
        if isinstance(formal, Handle) and torch.is_grad_enabled() and any_requires_grad(handle):
            return self.graph.track(formal, at)
        return formal

    def run(
        self, fn: Callable[..., T], name: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> T:
        # Under `fsdp`, the hooks that mark the module's call have run outside the recording.
        calling = getattr(module_tables(self._module)[0], "calling", contextlib.nullcontext)
        with self.graph.saving(), calling():
            returned = super().run(fn, name, args, kwargs)
        for ref in self._holding_values():
            refresh(ref)
        return returned

    def add(self, steps: Iterable[Step], site: Site, future: Future[Any] | None) -> None:
        steps = list(steps)
        super().add(steps, site, future)
        self._produced.update(r.id for s in steps if type(s.command) is not int for r in s.results)

    def _holding_values(self) -> list[Ref]:
        refs = dict.fromkeys(self.survivors())
        return [r for r in refs if r.id in self._produced and getattr(r.signature, "meta", None)]

    def hand_over(self, results: Sequence[AnyHandle], new: Sequence[Ref]) -> list[Ref]:
        given = set(map(id, self.formals))
        with NoFunctionHooks():
            tracked = [
                at
                for at, handle in enumerate(results)
                if any_requires_grad(handle)
                and id(handle) not in given
                and id(handle) not in self.seen
            ]
            captures = [h for key, h in self.seen.items() if key not in given]
            self.refusal = self._refusal(captures) if torch.is_grad_enabled() else None
            if not tracked or self.refusal:
                return []
            self.graph.leaves = [
                h for h in captures if h.requires_grad and self._is_used(ref_of(h))
            ]
            saved = self.graph.end_in(results, tracked)
        # Whatever has outlived the forward may be held by the graph, if only by a closure in it.
        held = self._holding_values()
        others = [ref for ref in held if ref not in new]
        firsts = {ref: at for at, ref in reversed([*enumerate([*self.formal_refs, *new, *others])])}
        self.handover = Handover(
            [(weakref.ref(ref), at) for ref, at in firsts.items()],
            [*self._among(saved, [*self.formals, *results], captures)],
            weakref.WeakSet(ref for ref in self.survivors() if ref.id not in self._produced),
            self.footprint.objects(),
            self.footprint.new_cells,
        )
        return others

    def _is_used(self, ref: Ref) -> bool:
        return ref.id in self.kept or bool(ref.storage and ref.storage.tether)

    def _among(
        self, saved: set[Storage], passed: list[AnyHandle], captures: list[Handle]
    ) -> Iterable[int | Handle]:
        yield from (at for at, handle in enumerate(passed) if ref_of(handle).storage in saved)
        yield from (handle for handle in captures if ref_of(handle).storage in saved)

    def _refusal(self, captures: list[Handle]) -> str | None:
        for handle in captures:
            if not handle.is_leaf:
                name = self.footprint.name_of(handle)
                return f"reads {f'`{name}`' if name else 'a tensor'}, which autograd has computed"
        if any(self.was_written(h) and any_requires_grad(h) for h in self.formals):
            return "writes to an argument that requires grad"
        return "borrows tensors" if self.loans else None

    def objection(self, additions: Sequence[Addition]) -> str | None:
        return self.refusal or super().objection(additions)

    def discard(self, ref: Ref, why: str) -> None:
        if self.handover is None or ref not in self.handover.vacant:
            super().discard(ref, why)

    def close(self) -> None:
        if self.handover is not None:  # the graph's tensors must stay as the forward left them
            entry = self.entry_signatures.items()
            self.undo[:] = [functools.partial(setattr, ref, "signature", s) for ref, s in entry]
        super().close()


class BackwardRecorder(_ModuleRecorder):
    def __init__(
        self, graph: ForwardGraph, forward: Handover, seeds: Mapping[int, int], *args: Any
    ) -> None:
        super().__init__(*args)
        self._vacant = forward.vacant
        self.footprint.go_on_from(forward.outside_objects, forward.own_cells)
        for seed, at in seeds.items():
            self.optimizers.trace.inherit(seed, functools.partial(graph.parameter, at))

    def discard(self, ref: Ref, why: str) -> None:
        if ref not in self._vacant:
            super().discard(ref, why)
