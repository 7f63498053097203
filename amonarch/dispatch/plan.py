"""An op for one signature: all that is needed to issue it, with no further inference."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from amonarch.controller.sites import caller
from amonarch.dispatch.arguments import Template
from amonarch.dispatch.inference import Constant, Inferred, Same
from amonarch.dispatch.relations import Relations, relate
from amonarch.dispatch.traits import Traits
from amonarch.handles import scope
from amonarch.handles.aliases import respread, respread_ref
from amonarch.handles.capture import Step, open_capture
from amonarch.handles.handle import Handle, offset_of, ref_of, shown_offset_of, wrap
from amonarch.handles.issue import check_access, common_place, forget_constant, submit
from amonarch.handles.place import Place, Signature
from amonarch.handles.refs import Ref
from amonarch.handles.rng import draw_seed, spread_of_draws, varied
from amonarch.handles.spread import Copies, joined
from amonarch.handles.views import is_writable, wrap_view
from amonarch.protocol.commands import (
    OpSpec,
    Output,
    Seed,
    Variation,
    fill_arguments,
    flatten_returns,
)
from amonarch.protocol.metadata import Meta
from amonarch.protocol.op_commands import OpCommand, pack_op
from amonarch.shipping.custom_ops import source_of
from amonarch.torch_compat.private import NoFunctionHooks, bump_versions
from amonarch.torch_compat.settings import DEFAULT_DTYPE, current_settings
from amonarch.torch_compat.task_modes import undisturbed

_current_scope = scope.current


class _Made(NamedTuple):
    """A new tensor. For a view, the position of the input that it is one of, and its offsets."""

    signature: Signature
    source: int | None
    offset: int
    shown_offset: int | None


class Plan:
    """Most ops return one new tensor (`only_result`), one view, or what they write.

    For an op on global tensors, `shown` has the whole of each new tensor, where that is not its
    part, with its offset from that of the tensor that it is a view of.
    """

    def __init__(
        self,
        place: Place,
        traits: Traits,
        template: Template,
        inputs: Sequence[Signature],
        inferred: Inferred,
        shift: int,
        relations: Relations | None = None,
        shown: Sequence[tuple[Meta, int] | None] | None = None,
    ) -> None:
        self.place = place
        self.traits = traits
        self.labels = template.labels()
        self.results = inferred.results
        self.structure = inferred.structure
        outputs = [result if isinstance(result, Output) else None for result in self.results]
        made = [output for output in outputs if output is not None]
        metas, spreads = [s.meta for s in inputs], [s.spread for s in inputs]
        relations = relations or relate(place, traits, template, spreads, len(made))
        self.outputs = [
            _Made(
                place.interned(output.meta, spread, whole and whole[0]),
                output.storage,
                output.offset - shift,
                whole and whole[1],
            )
            for output, spread, whole in zip(
                made, relations.made, shown or [None] * len(made), strict=True
            )
        ]
        self._respreads = [(at, s) for at, s in relations.written.items() if s != spreads[at]]
        self._variation = Variation(place.layout, relations.varying) if relations.varying else None
        #: Copies of a part draw alike, whatever `vary_rng` says.
        self._is_global = any(signature.sharded for signature in inputs)
        self.writes = template.positions(traits.written(template.bound))
        self.random = traits.draws(template.bound)
        self.spec = OpSpec(
            name=traits.label,
            args=template.args,
            kwargs=template.kwargs,
            inputs=len(metas),
            scalars=template.scalars,
            outputs=tuple(outputs),
            writes=self.writes,
            overwrites=template.positions(traits.overwrites),
            unchecked=traits.unchecked,
            random=self.random,
            settings=current_settings().only(_settings_used(traits, metas, template, outputs)),
            source=source_of(traits.op),
        )
        single = self.outputs[0] if self.structure is None and self.outputs else None
        self.only_result = single.signature if single and single.source is None else None
        self._only_view = single if single and single.source is not None else None
        self.only_writes_first = self.writes == (0,) and [*map(type, self.results)] == [Same]
        # Autograd bumps the versions of what an op returns, but not of lists that it writes.
        self.bumps = bool(self.writes) and not traits.aliases
        self._has_more = self.bumps or self.random or bool(self._respreads)
        effect = self.outputs or self.writes or not traits.aliases
        self.definition = place.define(self.spec) if effect else None

    def run(
        self,
        handles: Sequence[Handle],
        scalars: list[object],
        shift: int = 0,
        generator: torch.Generator | None = None,
        skip: int = 4,
        shown_shift: int = 0,
    ) -> object:
        """Issues the op. Every op's command is made here, whichever way its call came.

        `shift` is added to a view's offset, and `shown_shift` to that which a global one shows.
        `skip` is for `caller`: so many frames are ours.
        """
        place, active = self.place, _current_scope()
        checked = active.direct != place.stream_name
        inputs = []
        for handle in handles:
            ref = ref_of(handle)
            inputs.append(ref.id)
            if ref.storage is not None and ref.storage.guarded:
                checked = True
        if checked and handles:
            with NoFunctionHooks():
                common_place(handles, self.labels)
                check_access(handles, self.labels, self.writes)
        if self.definition is None:
            return self._returned([], handles)

        controller = place.controller
        made: Sequence[Ref]
        results: Sequence[int]
        returned: object
        if self.only_result is not None:
            ref = Ref(controller.new_id(), place.release, self.only_result)
            made, results, returned = (ref,), (ref.id,), wrap(ref)
        elif self._only_view is not None:
            signature, source, offset, shown = self._only_view
            ref = Ref(controller.new_id(), place.release, signature)
            made, results = (ref,), (ref.id,)
            if shown is not None:
                shown += shown_shift
            returned = _view(ref, handles[source], offset + shift, shown)
        elif self.only_writes_first:
            made, results, returned = (), (), handles[0]
        else:
            made, results, returned = self._make_all(handles, shift)
        seed = self._seed(generator) if self.random else None
        command = pack_op(self.definition.id, results, inputs, scalars, seed)
        if checked:
            with NoFunctionHooks():
                self._submit(command, handles, scalars, made)
        else:
            try:
                site = caller(skip)
            except ValueError:  # a thread of autograd's, which has no frames but ours
                site = caller()
            controller.issue(place.lane, command, site)
        if self._has_more:
            self._finish(handles, made, seed)
        return returned

    def _seed(self, generator: torch.Generator | None) -> Seed:
        seed = draw_seed(generator)
        if self._is_global:
            seed = seed[0], ()
        return seed if self._variation is None else varied(seed, self._variation)

    def _finish(self, handles: Sequence[Handle], made: Sequence[Ref], seed: Seed | None) -> None:
        for position, spread in self._respreads:
            respread(handles[position], spread)
        if seed is not None and seed[1] and not self._is_global:
            drawn = spread_of_draws(self.place.layout, seed[1])
            if self.traits.custom:  # it may well have drawn nothing
                drawn = tuple(Copies.UNKNOWN if r is Copies.DIFFER else r for r in drawn)
            for ref in (*made, *(ref_of(handles[position]) for position in self.writes)):
                if (spread := joined([ref.signature.spread], drawn)) != ref.signature.spread:
                    respread_ref(ref, spread)
        if self.bumps:
            self._bump(handles)

    def _bump(self, handles: Sequence[Handle]) -> None:
        written = [handles[position] for position in self.writes]
        bump_versions(written)
        if self.traits.name.startswith("_foreach") and not all(map(is_writable, written)):
            # As in torch, the refusal comes after the write.
            raise RuntimeError(
                "Inplace update to inference tensor outside InferenceMode is not allowed. "
                "You can make a clone to get a normal tensor before doing inplace update."
            )

    def _make_all(
        self, handles: Sequence[Handle], shift: int
    ) -> tuple[list[Ref], list[int], object]:
        refs, made = [], []
        for signature, source, offset, shown in self.outputs:
            refs.append(ref := Ref(self.place.controller.new_id(), self.place.release, signature))
            made.append(
                wrap(ref) if source is None else _view(ref, handles[source], offset + shift, shown)
            )
        return refs, [ref.id for ref in refs], self._returned(made, handles)

    def _returned(self, made: list[Handle], handles: Sequence[Handle]) -> object:
        if self.structure is None and made:
            return made[0]
        new = iter(made)
        flat = (
            handles[result.position]
            if isinstance(result, Same)
            else result.value
            if isinstance(result, Constant)
            else next(new)
            for result in self.results
        )
        return nest(self.structure, flat)

    def _submit(
        self,
        command: OpCommand,
        handles: Sequence[Handle],
        scalars: list[object],
        made: Sequence[Ref],
    ) -> None:
        assert self.definition is not None
        reads = [ref_of(handle) for handle in handles]
        writes = [reads[position] for position in self.writes]
        known = self._constant_results(reads, scalars)
        step = Step(self.place.lane, command, [self.definition, *reads], writes, made)
        submit(self.place.controller, [step])
        for ref, value in zip([*writes, *made], known, strict=False):
            ref.shared_storage().update(constant=value)

    def _constant_results(self, reads: list[Ref], scalars: list[object]) -> list[object]:
        """Optimizers count their steps in tensors, and read them. Counting along saves the trip."""
        values = [ref.storage.constant if ref.storage else None for ref in reads]
        outputs = [out for out in self.spec.outputs if out is not None]
        if (
            not reads
            or any(value is None for value in values)
            or any(out.meta.shape or out.meta.device != "cpu" for out in outputs)
            or any(out.storage is not None for out in outputs)
            or self.random
            or not self.traits.name
            or "empty" in self.traits.name
            or open_capture() is not None
        ):
            return []
        args, kwargs = fill_arguments((self.spec.args, self.spec.kwargs), values, scalars)
        with contextlib.suppress(Exception), undisturbed():
            returned = flatten_returns(self.traits.op(*args, **kwargs))
            new = [value for value, out in zip(returned, self.spec.outputs, strict=True) if out]
            return [*(values[position] for position in self.writes), *new]
        return []


def _view(ref: Ref, base: Handle, offset: int, shown: int | None) -> Handle:
    storage = ref_of(base).storage or ref_of(base).shared_storage()
    storage.admit(ref)
    if storage.guarded:
        forget_constant(ref)
    if shown is not None:
        shown += shown_offset_of(base)
    return wrap_view(ref, base, offset_of(base) + offset, shown)


def nest(structure: object, flat: Iterator[object]) -> object:
    return [nest(part, flat) for part in structure] if isinstance(structure, list) else next(flat)


def _settings_used(
    traits: Traits, metas: Sequence[Meta], template: Template, outputs: Sequence[Output | None]
) -> frozenset[str]:
    def inexact(meta: Meta) -> bool:
        return meta.dtype.is_floating_point or meta.dtype.is_complex

    if any(map(inexact, metas)) or template.kwargs.get("dtype") is not None:
        return traits.settings
    used = template.scalars or any(inexact(output.meta) for output in outputs if output)
    return traits.settings | {DEFAULT_DTYPE} if used else traits.settings
