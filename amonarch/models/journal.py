"""What is written to tensors in a `torch.device("meta")` block, to be repeated on the mesh.

A layer's `reset_parameters()` can be called again, but the `__init__` that wrote over its defaults
cannot, and a tensor on `meta` keeps nothing of a write. So those writes are noted as they happen.
Outside a block they are only counted, so that a write which is lost can be refused.
"""

from __future__ import annotations

import sys
import types
from dataclasses import dataclass, field
from typing import NamedTuple, TypeGuard

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from amonarch.handles.caches import remember
from amonarch.shipping import trees
from amonarch.torch_compat.autograd import transforms_active
from amonarch.torch_compat.data_attribute import DataAttribute
from amonarch.torch_compat.dispatcher import Args, DeviceContext, Function, Kwargs, NoFunctionHooks
from amonarch.torch_compat.modules import MODULE_APPLY, module_tables
from amonarch.torch_compat.patches import Patch
from amonarch.torch_compat.tensors import storage_key, version_of

RESET, INIT = "reset_parameters", "init_weights"
#: A shape, strides and an offset.
View = tuple[tuple[int, ...], tuple[int, ...], int]

_NO_WRITES = frozenset({"requires_grad_", "detach_", "share_memory_", "squeeze_", "unsqueeze_"})
_COPIES = frozenset({"clone", "contiguous", "type", "to", "float", "double", "half", "bfloat16"})
#: Torch 2.11 runs these on `meta` too, and their single steps cannot be repeated.
_STEPWISE = (nn.init.orthogonal_, nn.init.sparse_)
_DATA = vars(torch.Tensor.__base__)["data"]
_SET_DATA = _DATA.__set__


class Write(NamedTuple):
    """`function(target, *args, **kwargs)`. It has no function if it wrote a tensor's values."""

    view: View
    function: Function | None
    args: Args
    kwargs: Kwargs


@dataclass
class Journal:
    """The writes to one storage, but those of an `init_weights()`.

    `defaults` are those of a `reset_parameters()`. Of the rest, `early` came before the last write
    of an `init_weights()`, and `late` after it; `late` is `None` if there was no such write.
    `count` counts all writes, as torch's version counter does.
    """

    defaults: list[Write] = field(default_factory=list)
    early: list[Write] = field(default_factory=list)
    late: list[Write] | None = None
    count: int = 0


@dataclass
class _HiddenWrites:
    """The writes to a storage that its tensor's own version counter misses.

    Every `.data` shares the counter of `alias`. `others` were to the tensor that this one is a
    copy or a cast of, or replaced its `.data`.
    """

    alias: torch.Tensor | None = None
    others: int = 0

    def count(self) -> int:
        return self.others + (0 if self.alias is None else version_of(self.alias))


_journals = WeakIdKeyDictionary()  # by storage
_tallies = WeakIdKeyDictionary()  # likewise
#: A parameter gets another storage when its module is cast. Torch cannot swap one that has a weak
#: reference, and libraries pass its attributes on, so it is known by the id of its `__dict__`.
_of_parameters: dict[int, tuple[object, Journal]] = {}
_REMEMBERED = 1 << 16


def journal_of(tensor: torch.Tensor) -> Journal:
    return _known_journal(tensor) or Journal()


def _known_journal(tensor: torch.Tensor) -> Journal | None:
    _, older = _of_parameters.get(id(vars(tensor)), (None, None))
    return _journals.get(tensor.untyped_storage()) or older


def count_writes(tensor: torch.Tensor) -> int:
    """To a tensor on `meta`, inside a block or outside."""
    return version_of(tensor) + _tally_of(tensor).count()


def was_in_a_block(holders: list[nn.Module]) -> bool:
    """Whether the modules that hold a tensor were built in one."""
    values = (v for module in holders for table in module_tables(module) for v in table.values())
    return any(_is_blank(value) and _known_journal(value) is not None for value in values)


def early_writes(tensor: torch.Tensor, holders: list[nn.Module]) -> list[Write]:
    """What follows the `reset_parameters()` of the modules that hold the tensor."""
    journal = journal_of(tensor)
    is_unwritten = journal == Journal() and was_in_a_block(holders)
    if is_unwritten and all(type(m).__module__.startswith("torch.nn.") for m in holders):
        return [Write(view_of(tensor), None, (), {})]  # it has replaced the layer's own
    if len(holders) > 1 and all(write.function for write in journal.defaults):
        return journal.defaults + journal.early  # only one of them made it
    return journal.early


def view_of(tensor: torch.Tensor) -> View:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


@Patch.META_WRITES.once
def follow_meta_blocks() -> None:
    Patch.META_WRITES.wrap(DeviceContext, "__init__", _make_context)


def _make_context(make: Function, context: DeviceContext, device: object) -> None:
    make(context, device)
    if context.device.type == "meta":  # the blocks of other devices stay as they are
        vars(context)["__torch_function__"] = types.MethodType(_call, context)
        _count_hidden_writes()


@Patch.META_DATA.once
def _count_hidden_writes() -> None:
    Patch.META_DATA.set(torch.Tensor, "data", DataAttribute(_got_data, _set_data))
    Patch.META_DATA.wrap(torch.Tensor, "__deepcopy__", _deep_copy)
    Patch.META_DATA.wrap(nn.Parameter, "__deepcopy__", _deep_copy)
    Patch.META_DATA.wrap(*MODULE_APPLY, _convert)


def _tally_of(tensor: torch.Tensor) -> _HiddenWrites:
    tally: _HiddenWrites = _tallies.setdefault(tensor.untyped_storage(), _HiddenWrites())
    return tally


def _got_data(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    if not _is_blank(data):
        return data
    with NoFunctionHooks():
        if (tally := _tally_of(data)).alias is None:
            tally.alias = _DATA.__get__(data)
        _SET_DATA(tally.alias, data)
        data = tally.alias.detach()
        _SET_DATA(tally.alias, data.new_empty(0))  # or the tally would keep its storage alive
        return data


def _set_data(setter: Function, tensor: torch.Tensor, value: torch.Tensor) -> None:
    if not (_is_blank(tensor) and _is_blank(value)):
        setter(tensor, value)
        return
    with NoFunctionHooks():
        is_cast = (tensor.dtype, tensor.stride()) != (value.dtype, value.stride())
        has_moved, hidden = storage_key(tensor) != storage_key(value), _tally_of(tensor).count()
    setter(tensor, value)
    with NoFunctionHooks():
        if has_moved and is_cast:
            _tally_of(tensor).others += hidden
        elif has_moved and value.untyped_storage() not in _journals:  # as it would be in a block
            _tally_of(tensor).others += hidden + 1


def _deep_copy(copy: Function, source: torch.Tensor, memo: dict[int, object]) -> object:
    is_first, made = id(source) not in memo, copy(source, memo)
    if is_first:
        _inherit(source, made)
    return made


def _convert(convert: Function, module: nn.Module, *args: object, **kwargs: object) -> object:
    """A cast gives a parameter new `.data`, but puts a new tensor in place of a buffer."""
    buffers = module_tables(module)[1]
    before, result = dict(buffers), convert(module, *args, **kwargs)
    for name, source in before.items():
        _inherit(source, buffers.get(name))
    return result


def _inherit(source: object, copy: object) -> None:
    if copy is not source and _is_blank(source) and _is_blank(copy):
        with NoFunctionHooks():
            _copy(source, copy)
            _tally_of(copy).others = count_writes(source)
            if id(vars(source)) in _of_parameters:
                _follow(copy)


def _call(
    context: DeviceContext,
    function: Function,
    kinds: object,
    args: Args = (),
    kwargs: Kwargs | None = None,
) -> object:
    kwargs = dict(kwargs or {})
    target = kwargs.get("out", args[0] if args else kwargs.get("tensor"))
    if torch.compiler.is_compiling() or not _is_blank(target):
        return DeviceContext.__torch_function__(context, function, kinds, args, kwargs)
    name, caller, before = getattr(function, "__name__", ""), sys._getframe(1), version_of(target)
    result = DeviceContext.__torch_function__(context, function, kinds, args, kwargs)
    with NoFunctionHooks():
        if name in _COPIES and _is_blank(result) and result is not target:
            _copy(target, result)
        elif function == _SET_DATA and isinstance(value := args[1], torch.Tensor):
            if _is_blank(value) and value.untyped_storage() not in _journals:
                _note(target, caller, Write(view_of(target), None, (), {}), 0)
        elif name == "__get__" and result is True and caller.f_globals is vars(nn.init):
            # Such as `orthogonal_`, which asks whether its tensor is on `meta`, and returns.
            _note(target, caller, _whole_call(caller), 0)
        elif (count := version_of(target) - before) and name not in _NO_WRITES:
            kwargs = {key: value for key, value in kwargs.items() if key != "tensor"}
            if _is_step_of_initialiser(target, caller):
                _note(target, caller, _whole_call(caller), count)
            elif any(t.is_meta or t.dim() for t in trees.find((args[1:], kwargs), torch.Tensor)):
                _note(target, caller, Write(view_of(target), None, (), {}), count)
            else:
                _note(target, caller, Write(view_of(target), function, args[1:], kwargs), count)
        if isinstance(target, nn.Parameter) and _is_blank(target):
            _follow(target)
    return result


def _is_step_of_initialiser(target: torch.Tensor, caller: types.FrameType) -> bool:
    is_inside = any(caller.f_code is function.__code__ for function in _STEPWISE)
    return is_inside and storage_key(target) == storage_key(caller.f_locals["tensor"])


def _whole_call(initialiser: types.FrameType) -> Write:
    code = initialiser.f_code
    tensor, *rest = (initialiser.f_locals[key] for key in code.co_varnames[: code.co_argcount])
    return Write(view_of(tensor), vars(nn.init)[code.co_name], rest, {})


def _follow(parameter: torch.Tensor) -> None:
    journal = _journals.setdefault(parameter.untyped_storage(), journal_of(parameter))
    remember(_of_parameters, id(vars(parameter)), (vars(parameter), journal), _REMEMBERED)


def _is_blank(value: object) -> TypeGuard[torch.Tensor]:
    if type(value) not in (torch.Tensor, nn.Parameter):
        return False
    assert isinstance(value, torch.Tensor)
    with NoFunctionHooks():
        is_plain = value.is_meta and value.layout is torch.strided and not value.is_inference()
        return is_plain and not transforms_active()


def _copy(source: torch.Tensor, copy: torch.Tensor) -> None:
    """As when a layer is cast, or is copied to make a stack."""
    before, now = view_of(source), view_of(copy)

    def moved(writes: list[Write]) -> list[Write]:
        """In another memory format, only a write to the whole still means the same."""
        if before == now:
            return [*writes]
        return [Write(now, w.function if w.view == before else None, *w[2:]) for w in writes]

    if old := _known_journal(source):
        late = None if old.late is None else moved(old.late)
        new = Journal(moved(old.defaults), moved(old.early), late, old.count)
        _journals[copy.untyped_storage()] = new


def _note(target: torch.Tensor, caller: types.FrameType, write: Write, count: int) -> None:
    journal = _journals.setdefault(target.untyped_storage(), journal_of(target))
    journal.count += count
    methods = _methods_running(caller)
    if INIT in methods:
        journal.early, journal.late = journal.early + (journal.late or []), []
    elif RESET not in methods:
        _append(journal.early if journal.late is None else journal.late, write)
    else:
        _append(journal.defaults, write)
        if target.nbytes == target.untyped_storage().nbytes():
            journal.early, journal.late = [], None


def _append(writes: list[Write], write: Write) -> None:
    if write.function not in _STEPWISE or writes[-1:] != [write]:
        writes.append(write)


def _methods_running(frame: types.FrameType | None) -> set[str]:
    found = set()
    while frame is not None:
        name = frame.f_code.co_name.removeprefix("_")
        if name in (RESET, INIT) and isinstance(frame.f_locals.get("self"), nn.Module):
            found.add(name)
        frame = frame.f_back
    return found


follow_meta_blocks()
