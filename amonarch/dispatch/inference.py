"""What an op will return, worked out from its pattern, or else on shape-only tensors."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from amonarch.dispatch.arguments import Template
from amonarch.dispatch.patterns import Outline, SizePattern, pattern_of_call
from amonarch.dispatch.traits import Traits
from amonarch.errors import UsageError
from amonarch.handles.caches import remember
from amonarch.handles.fakes import fake, fake_mode, fake_storage, meta_of_fake
from amonarch.protocol.commands import Output, fill_arguments, flatten_returns, structure_of
from amonarch.protocol.metadata import Meta
from amonarch.torch_compat.fake_kernels import fake_kernel_of
from amonarch.torch_compat.operators import has_fake_kernel, kernel_of
from amonarch.torch_compat.task_modes import undisturbed
from amonarch.torch_compat.tensors import fake_tensor

_VIEW = torch.ops.aten.view.default
_PATTERNS = 4096
_REAL_RUN_ELEMENTS = 1 << 22
#: What fake tensors say, in torch 2.11 and in later releases.
_MIXED_DEVICES = ("two different devices", "on the same device")
_NEEDS_DATA = (
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.DataDependentOutputException,
    fake_tensor.UnsupportedOperatorException,
    NotImplementedError,
)


class Same(NamedTuple):
    """The op returns this input itself."""

    position: int


class Constant(NamedTuple):
    value: object


class Inferred(NamedTuple):
    """`results` is flat, and `structure` is the nest of lists that it makes.

    `reshaped` gives the new metadata and offset of the inputs that the op changes so.
    """

    results: list[Output | Same | Constant]
    structure: list[object] | None
    reshaped: dict[int, tuple[Meta, int]]


_by_pattern: dict[Hashable, tuple[list[Any], list[object] | None]] = {}


def infer(
    traits: Traits,
    template: Template,
    metas: Sequence[Meta],
    offsets: Sequence[int],
    scalars: Sequence[object],
) -> Inferred | None:
    """`None` if only the workers can tell."""
    if not traits.aliases and not traits.outs and not traits.name.startswith("_foreach"):
        return Inferred([Constant(None)], None, {})
    if traits.custom and not has_fake_kernel(traits.op):
        return None
    if traits.only_views and not traits.keyed_further and len(metas) == 1:
        # Torch's own code for views needs no data, and is twenty times as fast as a fake tensor.
        # A fake tensor would accept some calls of `view` that a real one refuses.
        with contextlib.suppress(*() if traits.op is _VIEW else (Exception,)), undisturbed():
            return _run_shape_only(traits, template, metas[0], scalars)
    if not traits.patterned:
        return _infer_anew(traits, template, metas, offsets, scalars)

    pattern = pattern_of_call(traits, template, metas, scalars)
    if (known := _by_pattern.get(key := tuple(pattern.key))) is not None:
        results = [Output(pattern.filled(r)) if type(r) is Outline else r for r in known[0]]
        return Inferred(results, known[1], {})
    inferred = _infer_anew(traits, template, metas, offsets, scalars)
    if inferred is not None and not inferred.reshaped:
        outlines = [_outline(pattern, result) for result in inferred.results]
        if None not in outlines:
            remember(_by_pattern, key, (outlines, inferred.structure), _PATTERNS)
    return inferred


def _outline(pattern: SizePattern, result: Output | Same | Constant) -> object:
    if isinstance(result, Output):
        return pattern.outline(result.meta) if result.storage is None else None
    return result if isinstance(result, Same) or result.value is None else None


def _run_shape_only(
    traits: Traits, template: Template, meta: Meta, scalars: Sequence[object]
) -> Inferred:
    args, kwargs = fill_arguments((template.args, template.kwargs), [meta.empty("meta")], scalars)
    # Torch replaces the meta kernel of a view that does not say that it is one.
    op = _VIEW if traits.name == "_unsafe_view" else traits.op
    returned = kernel_of(op)(*args, **kwargs)
    results: list[Output | Same | Constant] = []
    for view in flatten_returns(returned):
        flags = view.is_conj(), view.is_neg()
        seen = Meta((*view.shape,), view.stride(), view.dtype, meta.device, *flags)
        results.append(Output(seen, 0, view.storage_offset()))
    return Inferred(results, structure_of(returned), {})


def _infer_anew(
    traits: Traits,
    template: Template,
    metas: Sequence[Meta],
    offsets: Sequence[int],
    scalars: Sequence[object],
) -> Inferred | None:
    try:
        with fake_mode(one_op=True):
            return _run_fake(traits, template, metas, offsets, scalars)
    except _NEEDS_DATA:
        return None
    except UsageError:
        raise
    except Exception as error:
        fake_error = error
    devices = {meta.device for meta in metas if meta.shape}
    is_mixed = len(devices) > 1 and not traits.by_value  # which no run on the CPU would show
    if is_mixed and any(words in str(fake_error) for words in _MIXED_DEVICES):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {traits.label} got one on "
            "cuda:0 and one on cpu. That is the workers' host memory, where a factory with no "
            "device puts its tensor; pass device=mesh.device, or move it with to(mesh.device)"
        )
    if sum(meta.extent for meta in metas) > _REAL_RUN_ELEMENTS or traits.custom:
        if "no fake impl" in str(fake_error):
            return None
        raise fake_error
    if is_mixed:
        raise fake_error
    # Fake kernels word their errors differently, and a few refuse what real ones accept.
    try:
        _run_on_cpu(traits, template, metas, offsets, scalars)
    except NotImplementedError:
        if all(meta.device == "cpu" for meta in metas):
            raise
    if any(traits.aliases) and not traits.writes:
        raise fake_error
    return None


def _run_on_cpu(
    traits: Traits,
    template: Template,
    metas: Sequence[Meta],
    offsets: Sequence[int],
    scalars: Sequence[object],
) -> None:
    """Never on a GPU, where a kernel may take the zeros for addresses and end this process."""
    with undisturbed(), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        zeros = [_zeros(meta, offset) for meta, offset in zip(metas, offsets, strict=True)]
        args, kwargs = fill_arguments((template.args, template.kwargs), zeros, scalars)
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        traits.op(*args, **kwargs)


def _zeros(meta: Meta, offset: int) -> torch.Tensor:
    memory = torch.zeros(offset + meta.extent, dtype=meta.dtype, device="cpu")
    return meta.view(memory.untyped_storage(), offset)


def _run_fake(
    traits: Traits,
    template: Template,
    metas: Sequence[Meta],
    offsets: Sequence[int],
    scalars: Sequence[object],
) -> Inferred:
    # The worker checks that a view stays inside its storage, whose size we do not track.
    roomy = traits.absolute_offsets or traits.name == "_reshape_alias"
    fakes = [
        fake(meta, offset, fake_storage(1 << 60) if roomy else None)
        for meta, offset in zip(metas, offsets, strict=True)
    ]
    args, kwargs = fill_arguments((template.args, template.kwargs), fakes, scalars)
    returned = fake_kernel_of(traits.op)(*args, **kwargs)

    reshaped = {}
    for position in template.positions(traits.writes):
        after = (meta_of_fake(fakes[position]), int(fakes[position].storage_offset()))
        resized = after[0].shape != metas[position].shape
        if resized or (traits.changes_metadata and after != (metas[position], offsets[position])):
            reshaped[position] = after

    results: list[Output | Same | Constant] = []
    parts = returned if len(traits.aliases) > 1 else [returned]
    for part, alias in zip(parts, traits.aliases or [None], strict=True):
        for value in flatten_returns(part):
            if not isinstance(value, torch.Tensor):
                results.append(Constant(value))
            elif alias is None:
                meta = meta_of_fake(value)
                if traits.contiguous:
                    meta = Meta.contiguous(meta.shape, meta.dtype, meta.device)
                results.append(Output(meta))
            else:
                source = template.names.index(alias)
                offset = int(value.storage_offset()) - offsets[source]
                view = Output(meta_of_fake(value), source, offset)
                results.append(Same(source) if alias in traits.writes else view)
    return Inferred(results, structure_of(returned), reshaped)
