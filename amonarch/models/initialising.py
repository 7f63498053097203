"""Running a model's own initialisation on the mesh, to values that do not depend on the mesh."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping
from typing import cast

import torch
from torch import nn

from amonarch.checkpoint.pieces import storable
from amonarch.checkpoint.tensor_files import slabs, whole_box
from amonarch.dispatch.activation import activated
from amonarch.errors import UsageError
from amonarch.handles.handle import Handle, place_of, ref_of, spread_of
from amonarch.handles.place import Place
from amonarch.handles.rng import draw_values
from amonarch.handles.spread import Spread
from amonarch.models import pretrained, recipes
from amonarch.models.journal import (
    INIT,
    RESET,
    View,
    Write,
    count_writes,
    early_writes,
    journal_of,
    view_of,
    was_in_a_block,
)
from amonarch.models.slots import blank_like, dressed_like, is_blank, slots_of, upload_parts
from amonarch.models.weights import listed
from amonarch.movement.redistribution import redistribute
from amonarch.movement.upload import upload
from amonarch.shipping import trees
from amonarch.shipping.user_code import parameters_of
from amonarch.torch_compat.dispatcher import Args, DispatchMode, Kwargs
from amonarch.torch_compat.modules import module_tables
from amonarch.torch_compat.operators import OpOverload, schema_of
from amonarch.torch_compat.task_modes import local
from amonarch.torch_compat.tensors import version_of

aten = torch.ops.aten

_FILLS = frozenset({aten.fill_, aten.zero_, aten.copy_})
_IN_PLACE = {aten.rand_like: aten.uniform_.default, aten.randn_like: aten.normal_.default}
# transformers skips a module or a tensor that has this mark.
_DONE = "_is_hf_initialized"


def initialise(model: nn.Module, place: Place, wanted: Mapping[int, Spread]) -> dict[int, Handle]:
    """Values for the tensors whose ids are in `wanted`. The code runs on a copy of the model."""
    tensors, skeleton = trees.extract(model, torch.Tensor)
    blank = [tensor for tensor in tensors if id(tensor) in wanted]
    zeros = [recipes.Recipe(tuple(tensor.shape), tensor.dtype) for tensor in blank]
    made = recipes.make(place, zeros, [wanted[id(tensor)] for tensor in blank])
    handles = dict(zip(map(id, blank), made, strict=True))
    copy = skeleton.fill([_stand_in(tensor, handles.get(id(tensor))) for tensor in tensors])
    for module in copy.modules():
        vars(module).pop(_DONE, None)
    noted = _holders_of(model, wanted)
    slots = {id(slot.tensor): slot for slot in slots_of(model) if id(slot.tensor) in noted}
    early = {s.path: (s.tensor, early_writes(s.tensor, noted[at])) for at, s in slots.items()}
    late = {s.path: (s.tensor, journal_of(s.tensor).late or []) for s in slots.values()}
    with activated(place.mesh), torch.no_grad(), _Initialising(made) as watcher:
        _reset(copy)
        by_reset = {at: watcher.count_writes(handle) for at, handle in handles.items()}
        watcher.repeat(copy, early)
        _initialise_whole(copy)
        watcher.repeat(copy, late)
    # The code may have put new tensors in place of those that it was given.
    after = {slot.path: slot.tensor for slot in slots_of(copy)}
    results, left, unrepeated = {}, [], []
    for slot in slots_of(model):
        if id(slot.tensor) in wanted and id(slot.tensor) not in results:
            value = after.get(slot.path)
            if value is not None and not (isinstance(value, Handle) or value.is_meta):
                results[id(slot.tensor)] = upload_parts(place, value, wanted[id(slot.tensor)])
            elif isinstance(value, Handle) and watcher.has_values(value):
                results[id(slot.tensor)] = cast(Handle, value.detach().to(place.mesh.device))
                is_ours = ref_of(value) is ref_of(handles[id(slot.tensor)])
                if is_ours and (holders := noted.get(id(slot.tensor))):
                    # A count cannot tell `init_weights()` from other writes outside a block.
                    seen = journal_of(slot.tensor).count
                    seen += 0 if was_in_a_block(holders) else by_reset[id(slot.tensor)]
                    if seen < count_writes(slot.tensor):
                        unrepeated.append(slot.path)
            else:
                left.append(slot.path)
    if left:
        raise UsageError(
            f"these tensors are on `meta`, and would stay uninitialised: {listed(left)}. Fill each "
            "in its module's reset_parameters(), make it on the CPU, or put it in `weights`"
        )
    if unrepeated:  # a tensor on `meta` counts the writes to it, and keeps nothing else of them
        raise UsageError(
            f"what was written to {listed(unrepeated)} is lost, since it was on `meta` and outside "
            "a `with torch.device('meta'):` block. Build and initialise the model in such a block, "
            "or move that code into reset_parameters() or init_weights(), and leave it to "
            "parallelize() to call those"
        )
    placed = redistribute([*results.values()], [wanted[at] for at in results])
    return dict(zip(results, placed, strict=True))


def _holders_of(model: nn.Module, wanted: Container[int]) -> dict[int, list[nn.Module]]:
    """By id, but for a transformers model's tensors: its `init_weights()` is all that they need."""
    tops = filter(pretrained.is_pretrained, model.modules())
    complete = {module for top in tops for module in top.modules()}
    holders: dict[int, list[nn.Module]] = {}
    for module in model.modules():
        for table in () if module in complete else module_tables(module):
            for value in table.values():
                if id(value) in wanted:
                    holders.setdefault(id(value), []).append(module)
    return holders


def _stand_in(tensor: torch.Tensor, handle: Handle | None) -> torch.Tensor:
    """A tensor that has its values is on `meta` in the copy, so that the code cannot change it."""
    return blank_like(tensor) if handle is None else dressed_like(tensor, handle)


def _reset(model: nn.Module) -> None:
    """Each module resets itself, children first as when they were made."""
    reset: set[int] = set()

    def reset_one(module: nn.Module) -> None:
        if id(module) not in reset and (method := _method(module, RESET)):
            reset.add(id(module))
            method()

    model.apply(reset_one)


def _initialise_whole(module: nn.Module) -> None:
    if method := _method(module, INIT):
        method()
    elif method := _method(module, INIT, module):
        module.apply(method)
    else:
        for child in module.children():
            _initialise_whole(child)


def _method(module: nn.Module, name: str, *args: object) -> Callable[..., None] | None:
    """The method of this name, public or private, if it can be called with `args`."""
    for spelling in (name, f"_{name}"):
        if callable(getattr(type(module), spelling, None)):
            method: Callable[..., None] = getattr(module, spelling)
            try:
                parameters_of(method).bind(*args)
            except TypeError:
                continue
            return method
    return None


def _beside(handle: Handle, value: object) -> object:
    """Code that computes a table with numpy has it in a local tensor."""
    if isinstance(value, Handle) or not isinstance(value, torch.Tensor) or value.is_meta:
        return value
    return upload(place_of(handle), value, handle.device.type) if value.dim() else value


def _cover(views: set[View], size: int) -> bool:
    """Whether views of a tensor of `size` elements, which may overlap, have all of them."""
    counts = [math.prod(shape) for shape, _, _ in views]
    if sum(counts) < size or size in counts or not size:
        return size in counts or not size
    with local():
        marks = torch.zeros(size, dtype=torch.bool, device="cpu")
        for view in views:
            marks.as_strided(*view).fill_(True)
        return bool(marks.all())


class _Initialising(DispatchMode):
    """Draws random values by their place in the whole, and notes the elements that are filled."""

    def __init__(self, blank: list[Handle]) -> None:
        super().__init__()
        self._sizes = {ref_of(handle).id: handle.numel() for handle in blank}
        self._bases = {ref: ref for ref in self._sizes}
        self._filled: dict[int, set[View]] = {ref: set() for ref in self._sizes}
        self._writes = dict.fromkeys(self._sizes, 0)
        self._seeds: dict[object, int] = {}

    def count_writes(self, handle: Handle) -> int:
        """The version counter misses those through `.data`, and this mode those to a list."""
        return max(version_of(handle), self._writes.get(ref_of(handle).id, 0))

    def has_values(self, handle: Handle) -> bool:
        base = self._bases.get(ref_of(handle).id)
        return base is None or _cover(self._filled[base], self._sizes[base])

    def repeat(
        self, model: nn.Module, writes: Mapping[str, tuple[torch.Tensor, list[Write]]]
    ) -> None:
        """`writes` has, by path, a tensor on `meta` and what was done to it."""
        for path, _, _, value in slots_of(model):
            if path not in writes or not isinstance(value, Handle):
                continue
            blank, steps = writes[path]
            for view, function, args, kwargs in steps:
                is_whole = view == view_of(blank)
                if function is not None and (is_whole or view_of(value) == view_of(blank)):
                    function(value if is_whole else value.as_strided(*view), *args, **kwargs)
                elif (base := self._bases.get(ref_of(value).id)) is not None:
                    self._filled[base].clear()

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, writes = dict(kwargs or {}), schema_of(op).is_mutable
        first = kwargs.get("out", args[0] if args else None)
        if writes and isinstance(first, torch.Tensor) and is_blank(first):
            return first
        if not isinstance(first, Handle):
            return op(*args, **kwargs)
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        args = [_beside(first, arg) for arg in args]
        result = self._draw(op, args, kwargs, first) if is_random else op(*args, **kwargs)
        if (base := self._bases.get(ref_of(first).id)) is None:
            return result
        self._writes[base] += writes
        if writes and (is_random or "out" in kwargs or op.overloadpacket in _FILLS):
            self._filled[base].add(view_of(first))
        elif op.is_view:
            self._bases |= {ref_of(view).id: base for view in trees.find(result, Handle)}
        return result

    def _draw(self, op: OpOverload, args: Args, kwargs: dict[str, object], out: Handle) -> object:
        if op.overloadpacket in _IN_PLACE:
            out = cast(Handle, torch.empty_like(out, dtype=cast(torch.dtype, kwargs.get("dtype"))))
            op, args = _IN_PLACE[op.overloadpacket], [out]
            kwargs = {"generator": kwargs.get("generator")}
        place = place_of(out)
        if not schema_of(op).is_mutable or trees.find((args[1:], kwargs), torch.Tensor):
            # Ranks that hold the same whole draw alike, however many they are.
            whole = trees.replace(args, Handle, lambda h: redistribute([h], [place.equal])[0])
            result = op(*whole, **kwargs)
            return out.copy_(result) if schema_of(op).is_mutable and result is not out else result
        generator, shape = kwargs.pop("generator", None), tuple(out.shape)
        if generator not in self._seeds:
            self._seeds[generator] = draw_values(1, generator)[0]  # type: ignore[arg-type]
        recipe = recipes.Drawn(
            shape, out.dtype, str(op), (args[1:], kwargs), self._seeds[generator]
        )
        self._seeds[generator] += sum(1 for _ in slabs(whole_box(shape), recipes.BLOCK))
        return out.copy_(recipes.make(place, [recipe], [storable(spread_of(out))])[0])
