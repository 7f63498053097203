"""How each call's results are made, with the aliasing that the recorded ones had."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from amonarch.controller.future import Future
from amonarch.errors import RequiresGrad, UsageError
from amonarch.handles.handle import AnyHandle, Handle, OpaqueHandle, offset_of, rebind, ref_of, wrap
from amonarch.handles.issue import check_access, forget_constant
from amonarch.handles.place import Signature
from amonarch.handles.refs import Ref, Storage
from amonarch.recording.hyperparameters import Traced, current
from amonarch.recording.recorder import Recorder
from amonarch.recording.script import Script
from amonarch.recording.signature import TreeTemplate, value_key
from amonarch.torch_compat.private import any_requires_grad


class _Result(NamedTuple):
    """It `is` what `base` names, or else is a new ref, in `slot`, on that one's storage if any.

    `base` is a kind and a position: among the "arguments", the "captures" or the "results".
    """

    base: tuple[str, int] | None
    identical: bool
    slot: int | None = None
    signature: Signature | None = None
    offset: int = 0
    groups: tuple[OpaqueHandle, ...] = ()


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
    """`made` has the slot and signature of each new ref. `captures` are handles from outside."""

    def __init__(self, recorder: Recorder, script: Script, returned: Any) -> None:
        self._template = template = TreeTemplate(returned)
        handles, template.handles = template.handles, []
        _check(recorder.name, template, handles)
        self.captures: list[AnyHandle] = []
        self._results: list[_Result] = []
        known = _Known()
        for position, formal in enumerate(recorder.formals):
            known.add(formal, ("arguments", position))
        outside = {id(ref_of(h).storage): h for h in reversed(recorder.seen.values())}
        for position, handle in enumerate(handles):
            self._results.append(self._describe(recorder, script, handle, known, outside))
            known.add(handle, ("results", position))
        self._traced = [(at, v) for at, v in enumerate(template.leaves) if type(v) is Traced]
        self.made: list[tuple[int, Any]]
        self.made = [(r.slot, r.signature) for r in self._results if r.slot is not None]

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
        offset = getattr(handle, "_offset", 0) - getattr(other, "_offset", 0)
        groups = getattr(handle, "_groups", ())
        return _Result(viewed, False, script.slot(ref.id), ref.signature, offset, groups)

    def _capture(self, handle: AnyHandle) -> tuple[str, int]:
        self.captures.append(handle)
        return "captures", len(self.captures) - 1

    def key(self) -> Any:
        return self._current().key(value_key), self._results, [ref_of(h) for h in self.captures]

    def _current(self) -> TreeTemplate:
        for position, setting in self._traced:
            self._template.leaves[position] = current(setting)
        return self._template

    def wrap(self, refs: Sequence[Ref], arguments: Sequence[AnyHandle]) -> Any:
        """The call's result. `refs` follow `made`."""
        handles: list[Any] = []
        kinds: dict[str, Any] = {"arguments": arguments, "captures": self.captures}
        kinds["results"] = handles
        new = iter(refs)
        for result in self._results:
            base = kinds[result.base[0]][result.base[1]] if result.base else None
            if result.slot is None:
                handles.append(base if result.identical else _alias(base))
            elif base is None:
                handles.append(wrap(next(new), result.offset))
                if result.groups:
                    handles[-1].groups = result.groups
            else:
                handles.append(_view(next(new), base, result.offset))
        return self._current().filled(handles)


def _alias(base: Any) -> Any:
    return base.detach() if isinstance(base, Handle) else base


def _view(ref: Ref, base: Handle, offset: int) -> Handle:
    storage: Storage = ref_of(base).shared_storage()
    storage.admit(ref)
    forget_constant(ref)
    view: Any = base.detach()  # so that autograd sees one version counter for both
    rebind(view, wrap(ref, offset_of(base) + offset), noted=False)
    return view  # type: ignore[no-any-return]


def _check(name: str, template: TreeTemplate, handles: list[AnyHandle]) -> None:
    check_access(handles, [f"a result of {name}"] * len(handles))
    if any_requires_grad(*handles):
        raise RequiresGrad(
            f"a result of {name} requires grad, and autograd cannot see into a replay. Call "
            "backward() inside and return a detach(), or call it under torch.no_grad()"
        )
    for leaf in template.leaves:
        if isinstance(leaf, Future | torch.Tensor):
            raise UsageError(
                f"{name} returns a local {type(leaf).__name__}, which no replay would renew; "
                "return remote tensors, and fetch or await them after the call"
            )
