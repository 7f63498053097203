"""The form in which forward sees a parameter, and the commands that gather it into that form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from amonarch.dispatch.ops import keep_plan
from amonarch.handles.capture import Step
from amonarch.handles.handle import Handle, meta_of, ref_of
from amonarch.handles.issue import submit
from amonarch.handles.place import Signature, laid_out_like
from amonarch.handles.refs import Ref
from amonarch.handles.spread import Copies, Split, part_shape
from amonarch.movement.errands import Errand
from amonarch.movement.parts import own_spread, part_of, run, whole_of
from amonarch.movement.traffic import note_traffic
from amonarch.protocol.commands import Input, OpSpec, Output, Reduce, reduced_meta
from amonarch.protocol.metadata import Meta
from amonarch.protocol.op_commands import pack_op
from amonarch.torch_compat.settings import current_settings

aten = torch.ops.aten


class GatheredForm(NamedTuple):
    """If the ranks' parts need only be laid end to end, `stack` is that, along the mesh's `dim`."""

    signature: Signature
    stack: Signature | None = None
    dim: str = ""


def form_of(
    parameter: object, dims: tuple[str, ...], dtype: torch.dtype | None
) -> GatheredForm | None:
    """Whole along `dims`, and in `dtype`. `None` if it is so already, or is no remote tensor."""
    if not isinstance(parameter, Handle):
        return None
    stored: Signature = ref_of(parameter).signature
    if (known := stored.place.plans.get(key := (GatheredForm, stored, dims, dtype))) is None:
        keep_plan(stored.place, key, known := [_form_of(stored, dims, dtype)])
    form: GatheredForm | None = known[0]
    return form


def _form_of(
    stored: Signature, dims: tuple[str, ...], dtype: torch.dtype | None
) -> GatheredForm | None:
    place, (names, sizes) = stored.place, (stored.place.layout.names, stored.place.layout.sizes)
    dtype = dtype if dtype and stored.meta.dtype.is_floating_point else stored.meta.dtype
    splits = {at: r for at, r in enumerate(stored.spread) if isinstance(r, Split)}
    axes = [axis for axis in splits if names[axis] in dims]
    if not axes and dtype is stored.meta.dtype:
        return None
    spread = tuple(Copies.EQUAL if at in axes else r for at, r in enumerate(stored.spread))
    whole = stored.whole.dense()._replace(dtype=dtype)
    part = laid_out_like(whole, part_shape(whole.shape, spread, sizes))
    signature = place.signature(part, spread, whole)
    last_of_rows = [axis for axis, split in splits.items() if split.dim == 0][-1:]
    is_plain = all(split == Split(split.dim) for split in splits.values())
    is_contiguous = _is_contiguous(part) and _is_contiguous(stored.meta)
    if not (axes and axes == last_of_rows and is_plain and is_contiguous):
        return GatheredForm(signature)
    stack = reduced_meta(stored.meta._replace(dtype=dtype), sizes[axes[0]], "stack", False)
    return GatheredForm(signature, place.signature(stack, own_spread(spread)), names[axes[0]])


def _is_contiguous(meta: Meta) -> bool:
    return meta.same_layout(Meta.contiguous(meta.shape, meta.dtype, meta.device).stride)


def start_gathering(
    parameters: Sequence[Handle], forms: Sequence[GatheredForm]
) -> tuple[list[Ref[Signature]], list[Errand]]:
    """The memory that will hold each in its form, once the errands are joined. They share a place.

    It comes from their own stream, which can use it again as soon as it has freed it. So however
    far a device lags, it holds no more blocks than the controller does.
    """
    place = forms[0].signature.place
    stream, memory, steps = f"{place.stream_name}.gather", [], []
    stacked: dict[str, list[tuple[Ref[Signature], Ref[Signature]]]] = {}
    others: list[tuple[Handle, Handle]] = []
    for parameter, (signature, stack, dim) in zip(parameters, forms, strict=True):
        source = converted(parameter, signature.meta.dtype)
        if stack is not None:
            part, target, empty = ref_of(source), place.ref_for(stack), _empty_op(stack)
            command = pack_op(empty.id, (target.id,), (part.id,), ())
            steps.append(Step(place.lane, command, [empty, part], results=[target]))
            stacked.setdefault(dim, []).append((part, target))
        elif _has_form(source, signature):
            target = ref_of(source)
        else:
            others.append((source, _empty(source, signature)))
            target = ref_of(others[-1][1])
        memory.append(target)
    if steps:
        submit(place.controller, steps)
    errands: list[Errand] = [_Stacking(pairs, dim, stream) for dim, pairs in stacked.items()]
    if others:
        sources, targets = zip(*others, strict=True)
        errands.append(Errand(sources, targets, stream))
    return memory, errands


class _Stacking(Errand):
    """One all-gather straight into the targets, with no copy and no op for each tensor."""

    def __init__(
        self, pairs: Sequence[tuple[Ref[Signature], Ref[Signature]]], dim: str, stream: str
    ) -> None:
        parts, stacks = zip(*pairs, strict=True)
        with self.lending(parts, stacks, stream) as lent:
            side, metas = lent[0].signature.place, tuple(part.signature.meta for part in parts)
            ids = tuple([ref.id for ref in lent])
            command = Reduce(ids, (), metas, side.layout, (dim,), "stack", False)
            submit(side.controller, [Step(side.lane, command, lent, lent[len(parts) :])])
            note_traffic(side.controller, command)


def converted(tensor: Handle, dtype: torch.dtype) -> Handle:
    return tensor if tensor.dtype is dtype else run(aten._to_copy.default, tensor, dtype=dtype)


def _has_form(tensor: Handle, signature: Signature) -> bool:
    ours = ref_of(tensor).signature
    return ours.spread == signature.spread and signature.meta.same_layout(meta_of(tensor).stride)


def _empty(beside: Handle, signature: Signature) -> Handle:
    meta = signature.meta
    part = run(aten.new_empty_strided.default, part_of(beside), [*meta.shape], [*meta.stride])
    return whole_of(part, signature.spread, signature.whole.shape)


def _empty_op(stack: Signature) -> Ref[OpSpec]:
    place, meta = stack.place, stack.meta
    if (definition := place.plans.get(key := (_empty_op, meta))) is None:
        name, args = "aten.new_empty.default", (Input(0), [*meta.shape])
        settings = current_settings().only(())
        spec = OpSpec(name, args, {}, 1, 0, (Output(meta),), (), (), (), False, settings, None)
        keep_plan(place, key, definition := place.define(spec))
    return definition
