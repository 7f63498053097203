"""What each call returns and assigns, with the aliasing that the recorded values had."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from amonarch.controller.future import Future
from amonarch.errors import RequiresGrad, UsageError
from amonarch.handles.handle import (
    AnyHandle,
    Handle,
    OpaqueHandle,
    offset_of,
    rebind,
    ref_of,
    shown_offset_of,
    wrap,
)
from amonarch.handles.issue import check_access, forget_constant
from amonarch.handles.place import Signature
from amonarch.handles.refs import Ref, Storage
from amonarch.recording.hyperparameters import Traced, current
from amonarch.recording.recorder import Recorder
from amonarch.recording.script import Script
from amonarch.recording.signature import (
    ByValue,
    offset_in,
    shown_offset_in,
    skeleton_key,
    value_key,
)
from amonarch.recording.state.footprint import Findings
from amonarch.recording.state.logs import add
from amonarch.recording.state.variables import ATOMS, CONTAINERS, assign, value_of
from amonarch.sharding.ops.mirrors import root_of, sever
from amonarch.shipping import trees
from amonarch.torch_compat.autograd import any_requires_grad

_LEAVES = (Handle, OpaqueHandle, Traced)


class _Result(NamedTuple):
    """It `is` what `base` names, or else is a new ref, in `slot`, on that one's storage if any.

    `base` is a kind and a position: among the "arguments", the "captures" or the "results".
    """

    base: tuple[str, int] | None
    identical: bool
    slot: int | None = None
    signature: Signature | None = None
    offset: int = 0
    shown_offset: int = 0
    groups: tuple[OpaqueHandle, ...] = ()
    leads: Mapping[int, object] = {}


class _Known:
    """The first argument or result that is each handle, has each ref, and is on each storage."""

    def __init__(self) -> None:
        self.by_handle: dict[int, tuple[str, int]] = {}
        self.by_ref: dict[int, tuple[str, int]] = {}
        self.by_storage: dict[int, tuple[tuple[str, int] | None, AnyHandle | None]] = {}

    def add(self, handle: AnyHandle, base: tuple[str, int]) -> None:
        self.by_handle.setdefault(id(handle), base)
        self.by_ref.setdefault(ref_of(handle).id, base)
        self.by_storage.setdefault(id(ref_of(handle).storage), (base, handle))


class Results:
    """`made` has the slot and signature of each new ref. `captures` are handles from outside.

    Each call gets its own copy of the objects that the body made. `uncopied` has none.
    """

    def __init__(
        self, recorder: Recorder, script: Script, returned: object, found: Findings
    ) -> None:
        old = recorder.footprint.lasting()
        leaves: list[AnyHandle | Traced]
        leaves, self._returned = trees.extract_new(returned, _LEAVES, old)
        if recorder.has_own_tensors(self._returned.constants, objects=False):
            # Only a copy of the container can have each call's own.
            old = {key: v for key, v in old.items() if not isinstance(v, (*CONTAINERS, ByValue))}
            leaves, self._returned = trees.extract_new(returned, _LEAVES, old)
        self._counts = found.counts
        #: What takes each value that the body has assigned, or added to a container.
        self._effects = [functools.partial(assign, variable) for variable, _ in found.assignments]
        self._effects += [functools.partial(add, a.container, a.method) for a in found.additions]
        added = [addition.value for addition in found.additions]
        both = [returned, *(value for _, value in found.assignments), *added]
        assigned: list[AnyHandle | Traced]
        assigned, self._skeleton = trees.extract_new(both, _LEAVES, old)
        # A module gives out tensors by assigning them too, as a hook or a router's loss does.
        self._under_autograd = recorder.under_autograd
        if recorder.under_autograd:
            leaves = assigned
        elif added:  # with one that requires grad, the body is going to run eagerly
            own = (h for h in recorder.own_tensors(added) if not any_requires_grad(h))
            given_out = set(map(id, (*leaves, *own)))
            leaves = [leaf for leaf in assigned if id(leaf) in given_out]
        handles = [leaf for leaf in leaves if not isinstance(leaf, Traced)]
        _check(recorder, self._returned, handles)
        self.captures: list[AnyHandle] = []
        self._results: list[_Result] = []
        known = _Known()
        for position, formal in enumerate(recorder.formals):
            known.add(formal, ("arguments", position))
        outside = {id(ref_of(h).storage): h for h in reversed(recorder.seen.values())}
        for position, handle in enumerate(handles):
            self._results.append(self._describe(recorder, script, handle, known, outside))
            known.add(handle, ("results", position))
        #: The results that lie on mirrors, each with its source, if that outlives the call.
        self._severed: list[tuple[int, tuple[str, int]]] = []
        for position, handle in enumerate(handles):
            if isinstance(handle, Handle) and (root := root_of(handle)) is not handle:
                storage = id(ref_of(root).storage)
                base, other = known.by_storage.get(storage, (None, outside.get(storage)))
                if other is not None:
                    self._severed.append((position, base or self._capture(other)))
        self.made = [
            (r.slot, r.signature) for r in self._results if r.slot is not None and r.signature
        ]

        refs = [
            ref_of(h) for h, r in zip(handles, self._results, strict=True) if r.slot is not None
        ]
        self.made += [(script.slot(r.id), r.signature) for r in recorder.hand_over(handles, refs)]

        #: The leaves that are no results. A handle that is only assigned stays as it is.
        results = set(map(id, handles))
        self._others = [(at, leaf) for at, leaf in enumerate(assigned) if id(leaf) not in results]
        self._is_handle = isinstance(returned, AnyHandle)
        new = (v for v in self._skeleton.constants if type(v) not in ATOMS and id(v) not in old)
        self.uncopied = next(map(type, filter(recorder.footprint.hides_data, new)), None)

    def _describe(
        self,
        recorder: Recorder,
        script: Script,
        handle: AnyHandle,
        known: _Known,
        outside: Mapping[int, Handle],
    ) -> _Result:
        ref = ref_of(handle)
        if id(handle) in known.by_handle:
            return _Result(known.by_handle[id(handle)], identical=True)
        if ref.id in known.by_ref:
            return _Result(known.by_ref[ref.id], identical=False)
        if recorder.is_outside(handle):
            return _Result(self._capture(handle), identical=True)
        viewed, other = known.by_storage.get(id(ref.storage), (None, outside.get(id(ref.storage))))
        if viewed is None and other is not None:
            viewed = self._capture(other)
        offset = offset_in(handle) - (0 if other is None else offset_in(other))
        shown = shown_offset_in(handle) - (0 if other is None else shown_offset_in(other))
        result = _Result(viewed, False, script.slot(ref.id), ref.signature, offset, shown)
        if isinstance(handle, OpaqueHandle):
            return result._replace(groups=handle.groups, leads=handle.leads)
        return result

    def _capture(self, handle: AnyHandle) -> tuple[str, int]:
        self.captures.append(handle)
        return "captures", len(self.captures) - 1

    def key(self) -> Hashable:
        """Of what it returns."""
        settings = [
            value_key(current(leaf)) for _, leaf in self._others if isinstance(leaf, Traced)
        ]
        results = [result[:-1] for result in self._results]
        return skeleton_key(self._returned), *settings, *results, *map(ref_of, self.captures)

    def handles(self, refs: Sequence[Ref], arguments: Sequence[AnyHandle]) -> list[Any]:
        """Those of one call. `refs` follow `made`."""
        handles: list[Any] = []
        kinds = {"arguments": arguments, "captures": self.captures, "results": handles}
        new = iter(refs)
        for result in self._results:
            base = kinds[result.base[0]][result.base[1]] if result.base else None
            if result.slot is None:
                handles.append(
                    base.detach() if isinstance(base, Handle) and not result.identical else base
                )
            elif base is None:
                handles.append(wrap(next(new), result.offset, result.shown_offset))
                if result.groups or result.leads:
                    handles[-1].groups, handles[-1].leads = result.groups, result.leads
            else:
                handles.append(_view(next(new), base, result, self._under_autograd))
        for at, (kind, position) in self._severed:
            sever(handles[at], kinds[kind][position])
        return handles

    def assemble(self, handles: list[Any]) -> object:
        """Repeats the body's changes to Python state, and gives the call's result."""
        for count, step in self._counts:
            assign(count, value_of(count) + step)
        for at, leaf in self._others:
            handles.insert(at, current(leaf))
        if not self._effects:
            return handles[0] if self._is_handle else self._returned.fill(handles)
        returned, *values = self._skeleton.fill(handles)
        for effect, value in zip(self._effects, values, strict=True):
            effect(value)
        return returned


def _view(ref: Ref, base: Handle, result: _Result, tracked: bool) -> Handle:
    storage: Storage = ref_of(base).shared_storage()
    storage.admit(ref)
    forget_constant(ref)
    # Autograd sees one version counter for both. If it is `tracked`, torch refuses to
    # differentiate a write to either, as for any view that a custom function returns.
    view = torch.ops.aten.alias.default(base.detach()) if tracked else base.detach()
    assert isinstance(view, Handle)
    offsets = offset_of(base) + result.offset, shown_offset_of(base) + result.shown_offset
    rebind(view, wrap(ref, *offsets), noted=False)
    return view


def _check(recorder: Recorder, skeleton: trees.Skeleton, handles: list[AnyHandle]) -> None:
    name = recorder.name
    check_access(handles, [f"a result of {name}"] * len(handles))
    if not recorder.under_autograd and any_requires_grad(*handles):
        raise RequiresGrad(
            f"a result of {name} requires grad, and autograd cannot see into a replay. Call "
            "backward() inside and return a detach(), call it under torch.no_grad(), or "
            "compile a module"
        )
    for leaf in skeleton.constants:
        if isinstance(leaf, Future | torch.Tensor):
            raise UsageError(
                f"{name} returns a local {type(leaf).__name__}, which no replay would renew; "
                "return remote tensors, and fetch or await them after the call"
            )
