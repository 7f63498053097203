"""An op for one signature: all that is needed to issue it, with no further inference."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Sequence
from types import NoneType
from typing import Any

import torch

from amonarch.controller.sites import caller
from amonarch.dispatch.arguments import Template
from amonarch.dispatch.inference import Constant, Inferred, Same
from amonarch.dispatch.patterns import Outline, SizePattern
from amonarch.dispatch.relations import Relations, relate
from amonarch.dispatch.traits import RUNNING_STATISTICS, Traits
from amonarch.dispatch.view_patterns import ViewPattern
from amonarch.handles import scope
from amonarch.handles.aliases import respread, respread_ref
from amonarch.handles.capture import Step, open_capture
from amonarch.handles.handle import Handle, ref_of
from amonarch.handles.issue import check_access, common_place, submit
from amonarch.handles.issuers import IssuerForm, Made, issuer
from amonarch.handles.place import Place, Signature
from amonarch.handles.refs import Ref
from amonarch.handles.rng import draw_seed, spread_of_draws, varied
from amonarch.handles.spread import Copies, joined
from amonarch.handles.views import is_writable
from amonarch.protocol.commands import (
    OpSpec,
    Output,
    Seed,
    Variation,
    fill_arguments,
    flatten_returns,
)
from amonarch.protocol.metadata import Meta
from amonarch.protocol.op_commands import OpCommand
from amonarch.shipping.custom_ops import source_of
from amonarch.torch_compat.dispatcher import NoFunctionHooks
from amonarch.torch_compat.operators import kernel_of
from amonarch.torch_compat.settings import DEFAULT_DTYPE, current_settings
from amonarch.torch_compat.task_modes import local
from amonarch.torch_compat.views import bump_versions

Outlines = list[tuple[Outline, Outline | None]]


class Plan:
    """`run` issues the op, whichever way its call came. It is written by `issuers.py`.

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
        if 1 in place.layout.sizes:
            pairs = zip(made, relations.made, strict=True)
            alone = [s if o.storage is not None else place.summed_alone(s) for o, s in pairs]
            relations = relations._replace(made=alone)
        self.outputs = [
            Made(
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
        self._statistics = template.positions(RUNNING_STATISTICS)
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
        is_single = self.structure is None and len(made) == 1
        self.makes_only_one = is_single and made[0].storage is None
        self.only_writes_first = self.writes == (0,) and [*map(type, self.results)] == [Same]
        # Autograd bumps the versions of what an op returns, but not of lists that it writes.
        self.bumps = bool(self.writes) and not traits.aliases
        finishes = self.bumps or self.random or bool(self._respreads)
        effect = self.outputs or self.writes or not traits.aliases
        #: Whether its command is all that there is to it.
        self.is_plain = bool(effect) and not finishes and type(self) is Plan
        #: Whether it gives one view, which torch could as well take by itself.
        self.takes_shell = (
            self.is_plain
            and is_single
            and made[0].storage == 0
            and not inputs[0].flagged
            and place.world.stand_ins is None
        )

        count = len(inputs)
        self._form = IssuerForm(
            inputs=count,
            ops=(((*range(count),), len(made), template.scalars),),
            handed=tuple(enumerate((output.storage for output in made), count)),
            returned=count if is_single else 0 if self.only_writes_first else None,
            checks=True,
            random=self.random,
            finishes=finishes,
            writes=self.writes,
        )
        #: Whether only the sizes of its results would differ for a call of the same pattern.
        self.is_resizable = bool(effect) and type(self) is Plan
        self.definition: Ref[OpSpec] | None = None
        if effect:
            self._define()

    def _define(self) -> None:
        self.definition = definition = self.place.define(self.spec)
        # A cycle would keep the definition on the workers until the collector came by.
        owner = weakref.proxy(self)
        self._issue = issuer(self.place, self._form, owner, [definition], self.outputs)
        if type(self).run is Plan.run:
            vars(self)["run"] = self._issue  # which saves a call

    def outlines(self, pattern: SizePattern | ViewPattern) -> Outlines | None:
        """Those of each result's part and whole, if it has them all. A view needs none."""
        if not self.is_resizable:
            return None
        if isinstance(pattern, ViewPattern):
            [(view, source, offset, shown_offset)] = self.outputs
            is_as_foreseen = (view.meta, view.whole, source) == (pattern.part, pattern.whole, 0)
            return [] if is_as_foreseen and not (offset or shown_offset) else None
        outlines = []
        for made in self.outputs:
            part, whole = map(pattern.outline, (made.signature.meta, made.signature.whole))
            if part is None or whole is None or made.source is not None:
                return None
            outlines.append((part, None if made.shown_offset is None else whole))
        return outlines

    def resized(self, pattern: SizePattern | ViewPattern, outlines: Outlines, shift: int) -> Plan:
        """For a call of other sizes, at a quarter of the cost of planning that anew."""
        plan = object.__new__(Plan)
        plan.__dict__ = vars(self).copy()
        metas: list[tuple[Meta, Meta | None]]
        if isinstance(pattern, ViewPattern):
            metas = [(pattern.part, pattern.whole)]
        else:
            metas = [(pattern.filled(p), whole and pattern.filled(whole)) for p, whole in outlines]
        plan.outputs = []
        for (old, source, _, shown), (part, whole) in zip(self.outputs, metas, strict=True):
            signature = self.place.interned(part, old.spread, None if shown is None else whole)
            plan.outputs.append(Made(signature, source, 0, shown))
        spec, parts = self.spec, iter(metas)
        outputs = [old and Output(next(parts)[0], old.storage, shift) for old in spec.outputs]
        args = spec.args
        if self.traits.is_sized:
            args = args[0], [*metas[0][0].shape], *args[2:]
        plan.spec = spec._replace(args=args, outputs=tuple(outputs))
        plan._define()
        return plan

    def run(self, handles: Sequence[Handle], scalars: list[object], *rest: Any) -> object:
        """See `Issuer`."""
        if self.definition is not None:
            return self._issue(handles, scalars, *rest)
        self.check(handles)
        return self.returned([], handles)

    def check(self, handles: Sequence[Handle]) -> None:
        if handles and not self._only_counts(handles):
            with NoFunctionHooks():
                if scope.current().direct != self.place.stream_name:
                    common_place(handles, self.labels)
                check_access(handles, self.labels, self.writes, self._statistics)

    def _only_counts(self, handles: Sequence[Handle]) -> bool:
        """Whether it writes a known value, such as a count of steps, that needs no check."""
        return (
            self.only_writes_first
            and len(handles) == 1
            and (storage := ref_of(handles[0]).storage) is not None
            and storage.is_only_known()
            and scope.current().direct == self.place.stream_name
        )

    def seed(self, generator: torch.Generator | None) -> Seed:
        seed = draw_seed(generator)
        if self._is_global:
            seed = seed[0], ()
        return seed if self._variation is None else varied(seed, self._variation)

    def finish(self, handles: Sequence[Handle], made: Sequence[Ref], seed: Seed | None) -> None:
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

    def returned(self, made: list[Handle], handles: Sequence[Handle]) -> object:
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

    def submit(
        self,
        command: OpCommand,
        handles: Sequence[Handle],
        scalars: list[object],
        made: Sequence[Ref],
    ) -> None:
        assert self.definition is not None
        reads = [*map(ref_of, handles)]
        if self._only_counts(handles):
            storage, known = reads[0].shared_storage(), self._constant_results(reads, scalars)
            storage.constant = None  # in case the command is not issued
            self.place.controller.issue(self.place.lane, command, caller())
            storage.update(constant=known[0] if known else None)
            return
        writes = [reads[position] for position in self.writes]
        first = reads[0].storage if reads else None
        is_known = first is not None and first.constant is not None
        known = self._constant_results(reads, scalars) if is_known else []
        step = Step(self.place.lane, command, [self.definition, *reads], writes, made)
        with NoFunctionHooks():
            submit(self.place.controller, [step])
        for ref, value in zip([*writes, *made], known) if known else ():  # noqa: B905
            ref.shared_storage().update(constant=value)

    def _constant_results(self, reads: list[Ref], scalars: list[object]) -> list[object]:
        """Optimizers count their steps in tensors, and read them. Counting along saves the trip."""
        values = [ref.storage and ref.storage.constant for ref in reads]
        if not self._can_count or NoneType in map(type, values) or open_capture():
            return []
        spec = self.spec
        args = fill_arguments(spec.args, values, scalars)
        kwargs = spec.kwargs and fill_arguments(spec.kwargs, values, scalars)
        try:
            with local():
                returned = kernel_of(self.traits.op)(*args, **kwargs)
            known: list[object] = [values[position] for position in self.writes]
            if self.outputs:
                pairs = zip(flatten_returns(returned), spec.outputs, strict=True)
                known += [value for value, out in pairs if out]
        except Exception:
            return []
        return known

    @functools.cached_property
    def _can_count(self) -> bool:
        name, outputs = self.traits.name, filter(None, self.spec.outputs)
        if self.random or not name or "empty" in name:
            return False
        return all(
            out.storage is None and not out.meta.shape and out.meta.device == "cpu"
            for out in outputs
        )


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
