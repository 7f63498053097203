"""An aten op on handles becomes a command. Autograd, autocast and composites have run by now."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from amonarch.dispatch.arguments import NUMBERS, Arguments, Template
from amonarch.dispatch.inference import Inferred, infer
from amonarch.dispatch.local_tensors import (
    PACKING_CODE,
    called_from,
    is_added_to_counters,
    update_counters,
    updates_local_counters,
    upload_locals,
)
from amonarch.dispatch.patterns import SizePattern, pattern_of_plan
from amonarch.dispatch.plan import Plan
from amonarch.dispatch.special_ops import SPECIAL, alias, restride, round_trip
from amonarch.dispatch.traces import SeenOp, ids_of
from amonarch.dispatch.traits import Traits, known_traits, traits_of
from amonarch.dispatch.view_patterns import ViewPattern, pattern_of_view
from amonarch.handles.backward import place_in_backward
from amonarch.handles.caches import remember
from amonarch.handles.capture import unrepeatable, witness
from amonarch.handles.handle import (
    HANDLE_TYPES,
    Handle,
    meta_of,
    offset_of,
    ref_of,
    shown_offset_of,
    signature_of,
    whole_meta_of,
)
from amonarch.handles.issue import check_access, common_place
from amonarch.handles.place import Place, Signature
from amonarch.handles.views import overgrown, with_short_chains
from amonarch.movement.upload import upload
from amonarch.protocol.metadata import STAND_IN, Meta
from amonarch.shipping import trees
from amonarch.shipping.custom_ops import source_of
from amonarch.torch_compat.dispatcher import (
    LOCAL_CODE,
    Args,
    DispatchMode,
    Function,
    Kwargs,
    NoDispatchHooks,
    NoFunctionHooks,
    NoSubclassHooks,
    count_dispatch_modes,
    dispatch_mode_at,
    pop_dispatch_mode,
    push_dispatch_mode,
)
from amonarch.torch_compat.operators import OpOverload, run_composite, run_composite_tracked
from amonarch.torch_compat.settings import current_settings
from amonarch.torch_compat.views import loose, tie_loose_views

T = TypeVar("T")

PLANS = 8192

_DETACH = torch.ops.aten.detach.default
_LIFT = torch.ops.aten.lift_fresh.default
_ZEROS = torch.ops.aten._efficientzerotensor.default
_SELECT, _SLICE = traits_of(torch.ops.aten.select.int), traits_of(torch.ops.aten.slice.Tensor)

#: The key of a `select` or `slice`, its scalars, and the shifts that its plan is run with. The
#: position is left out of the key, so that one plan serves a loop over rows.
Position = tuple[tuple[Any, ...], list[object], int, int]

_inferred: dict[Hashable, Inferred] = {}


class Home(DispatchMode):
    """Says where the tensors that a call makes from nothing belong. `None` keeps them local.

    `by_default` is its twin for a call with no remote argument, where the mesh is merely active.
    """

    def __init__(self, place: Place | None, by_default: bool = False) -> None:
        super().__init__()
        self.place = place
        self.by_default: Home = self if by_default else type(self)(place, by_default=True)

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return dispatch(op, args, kwargs or {}, self)

    def call(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        if loose:
            tie_loose_views()
        if count_dispatch_modes():
            return self._call_under_other_modes(function, args, kwargs)
        push_dispatch_mode(self)
        try:
            return function(*args, **kwargs)
        finally:
            pop_dispatch_mode(None)

    def _call_under_other_modes(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        """Users' modes stay on top, or they would not see the ops that we take."""
        above = _lift_other_modes()
        for mode in (self, *above):
            push_dispatch_mode(mode)
        try:
            return function(*args, **kwargs)
        finally:
            above = _lift_other_modes()
            pop_dispatch_mode(None)
            for mode in above:
                push_dispatch_mode(mode)


def _lift_other_modes() -> list[object]:
    lifted: list[object] = []
    while count_dispatch_modes():
        mode = pop_dispatch_mode(None)
        if isinstance(mode, Home):
            push_dispatch_mode(mode)
            break
        lifted.insert(0, mode)
    return lifted


NOWHERE = Home(None)


def home_of(place: Place) -> Home:
    if place.home is None:
        stand_ins = place.world.stand_ins
        place.home = Home(place) if stand_ins is None else stand_ins.home(place)
    return place.home


def first_of(values: Iterable[object], kind: type[T]) -> T | None:
    """Ops cannot afford the walker of trees."""
    for value in values:
        if isinstance(value, kind):
            return value
        if isinstance(value, (list, tuple)) and (found := first_of(value, kind)) is not None:
            return found
    return None


def directly(function: Function, args: Args, kwargs: Kwargs) -> object:
    """For a function that makes no tensor of its own, and so needs no home."""
    if loose:
        tie_loose_views()
    with NoSubclassHooks():
        result = function(*args, **kwargs)
    return with_short_chains(result) if overgrown else result


def others_are_watching() -> bool:
    """Whether the dispatch modes, of which there is one or more, are not just a home."""
    return count_dispatch_modes() > 1 or not isinstance(dispatch_mode_at(0), Home)


def at_home(function: Function, args: Args, kwargs: Kwargs) -> object:
    """Composite ops make tensors of their own, which must land beside the arguments."""
    handle: Any = args[0] if args and type(args[0]) in HANDLE_TYPES else first_of(args, Handle)
    if handle is None:
        handle = first_of(kwargs.values(), Handle)
    with NoSubclassHooks():
        if handle is None:  # in a container that torch looks into and we do not
            tie_loose_views()
            return function(*args, **kwargs)
        place = ref_of(handle).signature.place
        result = (place.home or home_of(place)).call(function, args, kwargs)
    return with_short_chains(result) if overgrown else result


def dispatch(op: OpOverload, args: Sequence[Any], kwargs: Kwargs, home: Home | None) -> object:
    """For plain arguments, the key of `Arguments` is made here, at half the cost."""
    traits = known_traits(id(op)) or traits_of(op)
    if kwargs or not args or type(first := args[0]) not in HANDLE_TYPES:
        return _dispatch_any(traits, args, kwargs, home)
    if traits.positional:
        return _select_or_slice(traits, *args)
    signature = signature_of(first)
    handles: Any = args
    scalars: Any = ()
    if (count := len(args)) == 1:
        if op is _DETACH:
            return alias(first)
        key: Any = traits, current_settings(), signature
    elif count == 2 and type(args[1]) is type(first):
        key = traits, current_settings(), signature, signature_of(args[1])
    else:
        key, handles, scalars, at = [traits, current_settings(), signature], [first], [], 0
        for value in args[1:]:
            kind, at = type(value), at + 1
            if kind in NUMBERS:
                key.append(kind)
                (scalars if traits.varies_at[at] else key).append(value)
            elif kind is list and value and type(value[0]) is int and not traits.varies_at[at]:
                key.append(tuple(value))
            elif kind in HANDLE_TYPES:
                handles.append(value)
                key.append(signature_of(value))
            else:
                return _dispatch_any(traits, args, kwargs, home)
        key = tuple(key)
    plan = signature.place.plans.get(key)
    if plan is None or witness.seen is not None or id(op) in SPECIAL:
        return _dispatch_any(traits, args, kwargs, home)
    return plan.run(handles, scalars)


def _dispatch_any(traits: Traits, args: Sequence[Any], kwargs: Kwargs, home: Home | None) -> object:
    op = traits.op
    if traits.composite:  # these arrive whole under inference mode
        whole = op, args, kwargs
        return (
            run_composite(*whole) if home is None else home.call(run_composite_tracked, whole, {})
        )
    if id(op) in SPECIAL and type(args[0]) in HANDLE_TYPES:
        if (handler := SPECIAL[id(op)]) is not alias:
            unrepeatable()
        result = handler(*args, **kwargs)
        if result is not NotImplemented:
            return result
    arguments = Arguments(traits, args, kwargs)
    handles = arguments.handles
    if not handles:
        place = _place_for_factory(traits, arguments, args, kwargs, home)
        if place is None:
            unrepeatable()
            return _run_locally(op, args, kwargs, arguments)
        if op is _LIFT:
            unrepeatable()
            return upload(place, args[0], args[0].device.type)
    else:
        place = ref_of(handles[0]).signature.place
        if arguments.foreign:
            unrepeatable()
            with NoFunctionHooks():
                if updates_local_counters(traits, args, kwargs):
                    return update_counters(traits, args, kwargs)
                args, kwargs = upload_locals(traits, args, kwargs, handles[0])
            return dispatch(op, args, kwargs, home)
    key = arguments.key
    if traits.keyed_further:
        unrepeatable()
        key += [source_of(op), *map(offset_of, handles), *map(shown_offset_of, handles)]
    plan = place.plans.get(tuple(key))
    if plan is None:
        return _first_run(place, traits, args, kwargs, arguments)
    result = plan.run(handles, arguments.scalars, 0, arguments.generator, 5)
    if witness.seen is not None:
        witness.seen.append(SeenOp(plan, ids_of(handles), arguments.scalars, ids_of(result)))
    return result


def _first_run(
    place: Place,
    traits: Traits,
    args: Args,
    kwargs: Kwargs,
    arguments: Arguments,
    shift: int = 0,
    shown_shift: int = 0,
) -> object:
    """If that leaves a plan, the witness is told what it would see of any later call."""
    seen, key, handles = witness.seen, tuple(arguments.key), arguments.handles
    unrepeatable()
    mark = len(seen or ())
    pattern: SizePattern | ViewPattern | None = None
    if traits.resizable:
        pattern = pattern_of_plan(traits, key, args, kwargs)
    elif traits.only_views and handles and not kwargs:
        pattern = pattern_of_view(traits, signature_of(handles[0]), args[1:])
    if pattern and (model := place.plans.get(tuple(pattern.key))) is not None:
        keep_plan(place, key, plan := model[0].resized(pattern, model[1], shift))
        result = plan.run(handles, arguments.scalars, shift, arguments.generator, 4, shown_shift)
    else:
        with NoFunctionHooks():
            result = _plan_and_run(place, traits, args, kwargs, arguments, shift)
        plan = place.plans.get(key)
        if pattern and plan and (outlines := plan.outlines(pattern)) is not None:
            keep_plan(place, tuple(pattern.key), (plan, outlines))
    if seen and len(seen) == mark and plan is not None:
        seen[-1] = SeenOp(plan, ids_of(handles), arguments.scalars, ids_of(result))
    return result


def _plan_and_run(
    place: Place, traits: Traits, args: Args, kwargs: Kwargs, arguments: Arguments, shift: int
) -> object:
    handles, scalars = arguments.handles, arguments.scalars
    if _to_meta(kwargs):
        shapes = trees.replace((args, kwargs), Handle, lambda h: whole_meta_of(h).empty("meta"))
        return traits.op(*shapes[0], **shapes[1])
    place.controller.check_open()
    signatures = [ref_of(handle).signature for handle in handles]
    if any(signature.sharded for signature in signatures):
        return place.world.facades.global_op(place, traits, args, kwargs, arguments)
    template = Template(traits, args, kwargs, place.mesh.device.type)
    labels = template.labels()
    if handles:
        common_place(handles, labels)
        check_access(handles, labels)
    offsets = [offset_of(handle) if traits.absolute_offsets else 0 for handle in handles]
    metas = [meta_of(handle) for handle in handles]
    inferred = infer_once(traits, template, arguments, metas, offsets)
    if inferred is None:
        return round_trip(place, traits, template, handles, scalars)
    for position, (meta, offset) in inferred.reshaped.items():
        handle = handles[position]
        restride(handle, meta, offset_of(handle) + offset - offsets[position], labels[position])
    if traits.changes_metadata:
        return args[0]
    if inferred.reshaped:  # an `out=` argument now has the right size
        return dispatch(traits.op, args, kwargs, None)
    plan = Plan(place, traits, template, signatures, inferred, shift)
    keep_plan(place, tuple(arguments.key), plan)
    return plan.run(handles, scalars, shift, arguments.generator)


def infer_once(
    traits: Traits,
    template: Template,
    arguments: Arguments,
    metas: Sequence[Meta],
    offsets: Sequence[int],
) -> Inferred | None:
    """Meshes that run the same code, as the stages of a pipeline do, share what is inferred."""
    anywhere = [Signature if type(part) is Signature else part for part in arguments.key]
    question = (*anywhere, *metas, *offsets, *arguments.scalars)
    inferred = _inferred.get(question)
    if inferred is None:
        inferred = infer(traits, template, metas, offsets, arguments.scalars)
        if inferred is not None and not traits.custom:
            remember(_inferred, question, inferred, PLANS)
    return inferred


def keep_plan(place: Place, key: Hashable, plan: object) -> None:
    if len(place.plans) >= PLANS:
        place.shortcuts.clear()
    remember(place.plans, key, plan, PLANS)


def _to_meta(kwargs: Kwargs) -> bool:
    device = kwargs.get("device")
    return isinstance(device, torch.device) and device.type == "meta" and device != STAND_IN


def locate_row(signature: Signature, dim: int, index: int) -> Position:
    size, step, shown_step = signature.steps[dim]
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for dimension {dim} with size {size}")
    first = index % size
    return (_SELECT, signature, dim, None, 1), [index], first * step, first * shown_step


def locate_slice(
    signature: Signature, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Position:
    whole = signature.whole
    start, end, _ = slice(start, end).indices(whole.shape[dim])
    end = end if end > start else start
    key = _SLICE, signature, dim, end - start, step
    return key, [start, end], start * signature.meta.stride[dim], start * whole.stride[dim]


def _select_or_slice(traits: Traits, tensor: Handle, dim: int = 0, *rest: Any) -> object:
    signature = signature_of(tensor)
    if not -len(signature.size) <= dim < len(signature.size):
        why = f"dimension {dim} is out of range for a tensor of size {list(signature.size)}"
        raise IndexError(why)
    locate: Callable[..., Position] = locate_row if traits is _SELECT else locate_slice
    key, scalars, shift, shown_shift = locate(signature, dim, *rest)
    if (plan := signature.place.plans.get(key)) is not None:
        view = plan.run((tensor,), scalars, shift, None, 5, shown_shift)
        if witness.seen is not None:
            witness.seen.append(SeenOp(plan, ids_of(tensor), scalars, ids_of(view)))
        return view
    *_, length, step = key
    args = (tensor, dim, *scalars) if length is None else (tensor, dim, *scalars, step)
    arguments = Arguments(traits, args, {})
    arguments.key = list(key)
    return _first_run(signature.place, traits, args, {}, arguments, shift, shown_shift)


def _place_for_factory(
    traits: Traits, arguments: Arguments, args: Args, kwargs: Kwargs, home: Home | None
) -> Place | None:
    if home is None or home.place is None or not traits.makes_tensors or _to_meta(kwargs):
        return None
    if arguments.foreign and traits.op is not _LIFT:
        return None
    if traits.op is _LIFT and is_added_to_counters(args[0]):
        return None
    if traits.op is _ZEROS and not args[0]:  # the tangent of a number, which torch reads at once
        return None
    if home is home.by_default:
        stays_local = called_from((*LOCAL_CODE, PACKING_CODE))
    else:  # such code may call an op on handles, or be called by a hook during their backward
        stays_local = called_from(LOCAL_CODE, since=Home.call.__code__)
    return None if stays_local else place_in_backward() or home.place


def _run_locally(op: OpOverload, args: Args, kwargs: Kwargs, arguments: Arguments) -> object:
    with NoFunctionHooks():
        if arguments.foreign and op is not _LIFT:  # a local subclass may have its own dispatch
            return op(*args, **kwargs)
        with NoDispatchHooks():
            return op(*args, **kwargs)
