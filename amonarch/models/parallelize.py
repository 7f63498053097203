"""`parallelize` and `from_pretrained`: a model gets global tensors in place of its own."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from amonarch.api.mesh import DeviceMesh
from amonarch.checkpoint import steps
from amonarch.checkpoint.leaves import identity
from amonarch.controller.future import Future
from amonarch.errors import UsageError, WrongMesh
from amonarch.handles import scope
from amonarch.handles.handle import Handle, place_of, spread_of
from amonarch.handles.issue import check_access, common_place
from amonarch.handles.mesh import layout_of, place_on
from amonarch.handles.place import Place
from amonarch.handles.spread import Spread, is_own
from amonarch.models import pretrained, recipes
from amonarch.models.exporting import wait_for_exports
from amonarch.models.fsdp.tables import gather_when_called
from amonarch.models.initialising import initialise
from amonarch.models.placement import Parallelism, choose_spreads
from amonarch.models.slots import TensorSlot, is_blank, slots_of, tensors_in_state, upload_parts
from amonarch.models.weights import listed, match_weights, read_weights
from amonarch.movement.redistribution import redistribute
from amonarch.movement.regions import overlapping
from amonarch.movement.upload import Mover, upload_tree
from amonarch.protocol.geometry import Dims
from amonarch.protocol.metadata import check_plain
from amonarch.sharding.gradients import follow_backward

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    mesh: DeviceMesh,
    *,
    fsdp: Dims | None = None,
    tp: Dims | None = None,
    plan: Mapping[str, str] | None = None,
    dtype: torch.dtype | None = None,
    keep_gathered: bool = False,
    weights: str | os.PathLike[str] | None = None,
) -> Model:
    """Puts a module on a mesh, in place, and returns it. Its parameters and buffers become global
    tensors, which are copies on every rank unless an option splits them.

    Make the optimizer afterwards. An error names the tensor or file, and leaves the model as it
    was.

    Args:
        fsdp: One mesh dimension or several, along which each parameter is split. Buffers stay
            whole.
        tp: The mesh dimensions along which ranks share the work of the layers that `plan` names.
        plan: Maps patterns, in which `*` also matches dots, to "colwise", "rowwise" or
            transformers' names of styles. It replaces the plan that a transformers model ships.
        dtype: The dtype in which parameters are gathered and forward computes. It needs no `fsdp`.
            Floating-point arguments are cast to it. Buffers keep theirs, as do the parameters of a
            layer with running statistics.
        keep_gathered: Keeps each block from forward until backward has used it. That saves one
            gather of two, and takes the memory of the whole model.
        weights: A safetensors file, an index, or a folder that has one, with the keys of
            `state_dict()`. Values are converted to the model's dtypes.

    Raises:
        CheckpointError: Weights are missing, extra, misshapen or truncated, or tied ones differ.
        UsageError: A pattern matches no weight, or nothing fills a tensor that is on `meta`.
    """
    place = _place_for(mesh, "parallelize()")
    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize() takes an nn.Module, not a {type(model).__name__}")
    found = {} if weights is None else _recipes_in(weights, model)
    place_model(model, place, Parallelism(fsdp, tp, plan, dtype, keep_gathered), found)
    return model


def place_model(
    model: nn.Module, place: Place, options: Parallelism, found: Mapping[int, recipes.Recipe]
) -> None:
    """Everything is checked, and every handle made, before the model is changed."""
    slots, chosen = slots_of(model), choose_spreads(model, place.mesh, options)
    _check(slots, chosen, place)
    _check_options(options)
    # Tensors that are tied through `.data` are one, as are those that are the same object.
    firsts: dict[Hashable, int] = {}
    everything = {id(slot.tensor): slot.tensor for slot in slots}
    tied = {at: firsts.setdefault(identity(tensor), at) for at, tensor in everything.items()}
    tensors = {at: everything[at] for at in firsts.values()}
    spreads = dict.fromkeys(tensors, place.equal) | {tied[at]: s for at, s in chosen.items()}
    found = {tied[at]: recipe for at, recipe in found.items()}
    blank = {at: spreads[at] for at, t in tensors.items() if is_blank(t) and at not in found}
    values = initialise(model, place, blank) if blank else {}
    rest = {at: tensor for at, tensor in tensors.items() if at not in values}
    values |= _placed(rest, found, spreads, place)
    values = {at: values[first] for at, first in tied.items() if first in values}
    follow_backward()
    upload_tree(model, Mover(place, {}, values))
    for at, value in values.items():
        if isinstance(old := everything[at], Handle):  # an optimizer may hold this very object
            old.data, old.grad = value, None
    dims = layout_of(place.mesh).dims(options.fsdp) if options.fsdp else ()
    gather_when_called(model, dims, options.dtype, options.keep_gathered)


def from_pretrained(
    cls: type[Any],
    name_or_path: str | os.PathLike[str],
    mesh: DeviceMesh,
    *,
    strict: bool = True,
    **options: Any,
) -> Future[Any]:
    """A future of a transformers model on `mesh`, in evaluation mode. The weights must be in
    safetensors files, and not quantized. The call blocks while it downloads.

    Args:
        cls: A class such as `AutoModelForCausalLM`.
        strict: If false, extra weights are dropped, and missing or misshapen ones are initialised.
            Use that to add a new head.
        **options: Those of `parallelize`, and those of transformers that do not place weights.
            `torch_dtype` is the dtype of the parameters, which by default is the checkpoint's, or
            `dtype` if that is wider.
    """
    place = _place_for(mesh, "from_pretrained()")
    if not hasattr(cls, "from_pretrained"):
        raise TypeError(
            f"from_pretrained() takes a class such as AutoModelForCausalLM first, not {cls!r:.80}"
        )
    ours = Parallelism(**{key: options.pop(key) for key in Parallelism._fields if key in options})
    name = os.path.expanduser(os.fsdecode(name_or_path))
    wait_for_exports(name)
    model, found = pretrained.blank_model(cls, name, strict, ours.dtype, options)
    place_model(model, place, ours, found)
    return steps.watch([slot.tensor for slot in slots_of(model)], model)  # type: ignore[misc]


def _place_for(mesh: object, what: str) -> Place:
    steps.refuse_in_block(what)
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"{what} needs a mesh, not {mesh!r:.80}")
    return place_on(mesh, scope.current().stream)


def _recipes_in(path: str | os.PathLike[str], model: nn.Module) -> dict[int, recipes.Recipe]:
    wait_for_exports(path)
    state, own = tensors_in_state(model), {id(slot.tensor) for slot in slots_of(model)}
    if computed := [key for key, tensor in state.items() if id(tensor) not in own]:
        raise UsageError(
            f"the model's state_dict() computes {listed(computed)}, so `weights` cannot fill it; "
            "use load_state_dict() first"
        )
    found = read_weights(path)
    if pretrained.is_pretrained(model):
        found = pretrained.converted_weights(model, found, path)
    return match_weights(state, found, path)


def _check_options(options: Parallelism) -> None:
    dtype = options.dtype
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(
            f"`dtype` must be a floating-point dtype such as torch.bfloat16, not {dtype!r}"
        )
    if not isinstance(options.keep_gathered, bool):
        raise TypeError(f"`keep_gathered` must be True or False, not {options.keep_gathered!r}")


def _check(slots: list[TensorSlot], chosen: Mapping[int, Spread], place: Place) -> None:
    names: dict[int, str] = {}
    for path, _, _, tensor in slots:
        if nn.parameter.is_lazy(tensor):
            raise UsageError(f"{path} is lazy, and has no shape yet; run the model once first")
        if not isinstance(tensor, Handle):
            check_plain(tensor)
            names.setdefault(id(tensor), path)
            continue
        if place_of(tensor).mesh is not place.mesh:
            raise WrongMesh(
                f"{path} is on {place_of(tensor).mesh} already. Parallelize a second model on "
                "this mesh, and fill it with copy_weights()"
            )
        common_place([tensor], [path])
        check_access([tensor], [path])
        if id(tensor) in chosen and any(map(is_own, spread_of(tensor))):
            raise UsageError(f"each rank has its own {path}; make one value of it with assemble()")
    for _, views in overlapping(slot.tensor for slot in slots if id(slot.tensor) in names):
        if any(view.is_meta or chosen.get(id(view), place.equal) != place.equal for view in views):
            raise UsageError(
                f"{' and '.join(dict.fromkeys(names[id(view)] for view in views))} share memory, "
                "which they cannot if they are split or on `meta`; clone() one of them"
            )


def _placed(
    tensors: Mapping[int, torch.Tensor],
    found: Mapping[int, recipes.Recipe],
    spreads: Mapping[int, Spread],
    place: Place,
) -> dict[int, Handle]:
    """Handles for all but the local tensors that every rank gets whole, and that stay views."""
    read = [at for at in tensors if at in found]
    made = recipes.make(place, [found[at] for at in read], [spreads[at] for at in read])
    values = dict(zip(read, made, strict=True))
    for at, tensor in tensors.items():
        if at in values:
            continue
        if isinstance(tensor, Handle):
            if not any(map(is_own, spread_of(tensor))) and spread_of(tensor) != spreads[at]:
                values[at] = redistribute([tensor], [spreads[at]])[0]
        elif spreads[at] != place.equal:
            values[at] = upload_parts(place, tensor, spreads[at])
    return values
