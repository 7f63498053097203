"""An op for one signature: all that is needed to issue it, with no further inference."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from amonarch.controller.refs import Ref
from amonarch.controller.sites import caller
from amonarch.protocol.commands import OpSpec, Output, fill_arguments, flatten_returns
from amonarch.protocol.metadata import Meta
from amonarch.protocol.settings import DEFAULT_DTYPE, current_settings
from amonarch.protocol.torch_private import InferenceGuard, NoFunctionHooks, bump_versions
from amonarch.tensors import scope
from amonarch.tensors.arguments import Template
from amonarch.tensors.capture import Step, open_capture
from amonarch.tensors.custom_ops import source_of
from amonarch.tensors.fakes import undisturbed
from amonarch.tensors.inference import Constant, Inferred, Same
from amonarch.tensors.issue import check_access, common_place, forget_constant, submit
from amonarch.tensors.place import Handle, Place, wrap
from amonarch.tensors.rng import draw_seed
from amonarch.tensors.traits import Traits


class Plan:
    """Most ops return one new tensor (`only_result`) or one view (`only_view`)."""

    def __init__(
        self,
        place: Place,
        traits: Traits,
        template: Template,
        metas: Sequence[Meta],
        inferred: Inferred,
        shift: int,
    ) -> None:
        self.place = place
        self.traits = traits
        self.labels = template.labels()
        self.results = inferred.results
        self.structure = inferred.structure
        outputs = [result if isinstance(result, Output) else None for result in self.results]
        self.outputs = [
            (place.signature(output.meta), output.storage, output.offset - shift)
            for output in outputs
            if output is not None
        ]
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
        self.only_result = single[0] if single and single[1] is None else None
        plain = len(metas) == 1 and not self.random
        self.only_view = single if single and single[1] == 0 and plain else None
        # Autograd bumps the versions of what an op returns, but not of lists that it writes.
        self.bumps = bool(self.writes) and not traits.aliases
        effect = self.outputs or self.writes or not traits.aliases
        self.definition = place.define(self.spec) if effect else None

    def run(
        self, handles: list[Handle], scalars: list[Any], shift: int = 0, generator: Any = None
    ) -> Any:
        place, active = self.place, scope.current()
        ordinary = active.capture is None and active.stream == place.stream_name
        if ordinary and self.only_view is not None:
            base = handles[0]
            storage = base._ref.storage or base._ref.shared_storage()
            if not storage.guarded:
                signature, _, offset = self.only_view
                ref = Ref(place.controller.new_id(), place.release, signature)
                storage.admit(ref)
                command = (self.definition.id, ref.id, base._ref.id, *scalars)  # type: ignore[union-attr]
                view = wrap_view(ref, base, base._offset + offset + shift)
                place.controller.issue(place.lane, command, caller(4))
                return view
        ids = []
        for handle in handles:
            ref = handle._ref
            ids.append(ref.id)
            if ref.storage is not None and ref.storage.guarded:
                ordinary = False
        if not ordinary and handles:
            common_place(handles, self.labels)
            check_access(handles, self.labels, self.writes)
        if self.definition is None:
            return self._returned([], handles)

        new_id, release = place.controller.new_id, place.release
        refs = [Ref(new_id(), release, output[0]) for output in self.outputs]
        if self.only_result is not None:
            returned = wrap(refs[0])
        else:
            returned = self._returned(self._wrap_all(refs, handles, shift), handles)
        command = (self.definition.id, *[ref.id for ref in refs], *ids, *scalars)
        if self.random:
            command += (draw_seed(generator),)
        if ordinary:
            place.controller.issue(place.lane, command, caller(3))
        else:
            self._submit(command, handles, scalars, refs)
        if self.bumps:
            bump_versions([handles[position] for position in self.writes])
        return returned

    def _wrap_all(self, refs: list[Ref], handles: list[Handle], shift: int) -> list[Handle]:
        made = []
        for ref, (_, source, offset) in zip(refs, self.outputs, strict=True):
            if source is None:
                made.append(wrap(ref))
                continue
            base = handles[source]
            base._ref.shared_storage().admit(ref)
            forget_constant(ref)
            made.append(wrap_view(ref, base, base._offset + offset + shift))
        return made

    def _returned(self, made: list[Handle], handles: list[Handle]) -> Any:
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
        return _nest(self.structure, flat)

    def _submit(
        self, command: tuple[Any, ...], handles: list[Handle], scalars: list[Any], made: list[Ref]
    ) -> None:
        assert self.definition is not None
        reads = [handle._ref for handle in handles]
        writes = [reads[position] for position in self.writes]
        known = self._constant_results(reads, scalars)
        step = Step(self.place.lane, command, [self.definition, *reads], writes, made)
        submit(self.place.controller, [step])
        for ref, value in zip([*writes, *made], known, strict=False):
            ref.shared_storage().update(constant=value)

    def _constant_results(self, reads: list[Ref], scalars: list[Any]) -> list[torch.Tensor]:
        """Optimizers count their steps in tensors, and read them. Counting along saves the trip."""
        values: list[Any] = [ref.storage.constant if ref.storage else None for ref in reads]
        if (
            not reads
            or any(value is None for value in values)
            or any(out.meta.shape or out.meta.device != "cpu" for out, _, _ in self.outputs)  # type: ignore[union-attr]
            or any(source is not None for _, source, _ in self.outputs)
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


def wrap_view(ref: Ref, base: Handle, offset: int) -> Handle:
    """A view is an inference tensor if its base is one, whatever the mode now."""
    storage = base._ref.storage
    inference = None if storage is None else storage.inference
    if inference is None:
        with NoFunctionHooks():
            inference = base.is_inference()
        if storage is not None:
            storage.inference = inference
    if inference == torch.is_inference_mode_enabled():
        return wrap(ref, offset)  # type: ignore[no-any-return]
    with InferenceGuard(inference):
        return wrap(ref, offset)  # type: ignore[no-any-return]


def _nest(structure: Any, flat: Iterator[Any]) -> Any:
    return next(flat) if structure is None else [_nest(part, flat) for part in structure]


def _settings_used(
    traits: Traits, metas: Sequence[Meta], template: Template, outputs: Sequence[Output | None]
) -> frozenset[str]:
    def inexact(meta: Meta) -> bool:
        return meta.dtype.is_floating_point or meta.dtype.is_complex

    if any(map(inexact, metas)) or template.kwargs.get("dtype") is not None:
        return traits.settings
    used = template.scalars or any(inexact(output.meta) for output in outputs if output)
    return traits.settings | {DEFAULT_DTYPE} if used else traits.settings
