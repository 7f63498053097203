"""How a module's forward comes by gathered copies, while all other code sees its parameters.

A module finds `self.weight` in a dict. Ours answers with the copy while the model is being called.
Nothing is swapped in or out, so there is nothing to put back when forward raises.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from amonarch.handles.capture import open_capture
from amonarch.handles.handle import Handle
from amonarch.handles.issue import in_backward
from amonarch.models.fsdp.blocks import ModuleGroup, find_blocks
from amonarch.models.fsdp.forms import form_of
from amonarch.models.fsdp.residence import BlockScheme, ModuleSeat, Residence
from amonarch.movement.linear import handle_in, is_transformed
from amonarch.shipping.anatomy import copied_as_plain_dict
from amonarch.torch_compat.autograd import transforms_active
from amonarch.torch_compat.modules import module_tables, remove_forward_hooks, set_parameter_table


class _ModuleCall(NamedTuple):
    frame: FrameType
    table: ParameterTable
    residence: Residence


class Gatherer:
    """One model's. A copy of the model gets its own."""

    def __init__(self, scheme: BlockScheme) -> None:
        self.scheme = scheme
        self._thread = threading.local()
        self._order: dict[int, int | None] = {}
        self._recorded_order: dict[int, int | None] | None = None
        self._residences: weakref.WeakKeyDictionary[object, Residence] = weakref.WeakKeyDictionary()

    def __getstate__(self) -> BlockScheme:
        """Each table that is copied adds itself, so a copy of a layer takes no others along."""
        return self.scheme._replace(blocks=[[] for _ in self.scheme.blocks])

    def __setstate__(self, scheme: BlockScheme) -> None:
        Gatherer.__init__(self, scheme)

    def __del__(self) -> None:
        for residence in self._residences.values():  # what `keep_gathered` holds is in a cycle
            residence.held = {}

    def residence(self) -> Residence:
        """A recording has its own, so that no copy passes into it or out of it."""
        capture = open_capture()
        owner = capture if capture is not None and capture.recording else threading.current_thread()
        if (found := self._residences.get(owner)) is None:
            order = self._order_to_record() if owner is capture else self._order
            found = self._residences[owner] = Residence(self.scheme, order)
        return found

    def _order_to_record(self) -> dict[int, int | None]:
        """Recordings of one function must be alike, so all start from what the first one knew."""
        if self._recorded_order is None:
            self._recorded_order = dict(self._order)
        return dict(self._recorded_order)

    def calls(self) -> list[_ModuleCall]:
        """This thread's. Torch runs no hook when Ctrl-C ends one, so the stack is asked."""
        calls: list[_ModuleCall] = vars(self._thread).setdefault("calls", [])
        while calls and not _is_on_stack(calls[-1].frame):
            calls.pop().residence.leave()
        return calls


def _is_on_stack(wanted: FrameType) -> bool:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is not None


@copied_as_plain_dict
class ParameterTable(dict[str, Any]):
    gatherer: Gatherer
    seat: ModuleSeat

    def join(self, gatherer: Gatherer, seat: ModuleSeat) -> None:
        self.gatherer, self.seat = gatherer, seat
        if seat.block is not None:
            gatherer.scheme.blocks[seat.block].append((seat, weakref.ref(self)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.join(**state)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """For a recording of the module's `forward` alone, which has a residence of its own."""
        residence = self.gatherer.residence()
        residence.enter(self.seat)
        try:
            yield
        finally:
            residence.leave()

    def __getitem__(self, name: str) -> Any:
        value = dict.__getitem__(self, name)
        is_recomputing = in_backward() and torch.is_grad_enabled()
        if value is None or not (self.gatherer.calls() or is_recomputing):
            return value
        if transforms_active() or is_transformed([value]):  # each op then gathers what it needs
            return _cast(value, self.seat.dtype)
        return self.gatherer.residence().show(value, self.seat)


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return value
    if isinstance(value, torch.Tensor):
        is_float = value.dtype.is_floating_point and isinstance(handle_in(value), Handle)
        return value.to(dtype) if is_float and value.dtype is not dtype else value
    if type(value) in (tuple, list):
        return type(value)(_cast(item, dtype) for item in value)
    if type(value) is dict:
        return {key: _cast(item, dtype) for key, item in value.items()}
    return value


def _entering(module: nn.Module, args: object, kwargs: object) -> Any:
    table = module_tables(module)[0]
    if not isinstance(table, ParameterTable):
        return None
    calls, residence = table.gatherer.calls(), table.gatherer.residence()
    # A buffer may have widened the activations, and a product takes no mixed dtypes.
    casts = table.seat.dtype is not None and (table or not calls)
    calls.append(_ModuleCall(sys._getframe(1), table, residence))
    residence.enter(table.seat)
    return _cast((args, kwargs), table.seat.dtype) if casts else None


def _leaving(module: nn.Module, args: object, result: object) -> None:
    table = module_tables(module)[0]
    if isinstance(table, ParameterTable):
        calls = table.gatherer.calls()  # if forward has raised, this ends the call
        if calls and calls[-1].table is table and calls[-1].frame is sys._getframe(1):
            calls.pop().residence.leave()


def _gathered_bytes(group: ModuleGroup, dims: tuple[str, ...]) -> int:
    forms = (form_of(parameter, dims, None) for parameter in group.parameters())
    return sum(form.signature.meta.nbytes for form in forms if form is not None)


def gather_when_called(
    model: nn.Module, dims: tuple[str, ...], dtype: torch.dtype | None, keep_gathered: bool
) -> None:
    """Takes the place of what an earlier call has set up, in any part of the model."""
    modules = [*model.modules()]
    for module in modules:
        if isinstance(table := module_tables(module)[0], ParameterTable):
            set_parameter_table(module, dict(table.items()))
            remove_forward_hooks(module, (_entering, _leaving))
    if not dims and dtype is None:
        return
    groups = find_blocks(model)
    largest = max((_gathered_bytes(group, dims) for group in groups), default=0)
    gatherer = Gatherer(BlockScheme(dims, keep_gathered, largest, [[] for _ in groups]))
    blocks = {id(module): at for at, group in enumerate(groups) for module in group.members}
    needs: dict[int, tuple[int, ...]] = {}
    for at, group in enumerate(groups):
        for root in group.roots:
            needs[id(root)] = (*needs.get(id(root), ()), at)
    numbers = {id(module): at for at, module in enumerate(modules)}
    for module in modules:
        if next(module.parameters(), None) is None:
            continue
        span = range(numbers[id(module)], 1 + max(numbers[id(m)] for m in module.modules()))
        # Running statistics keep their dtype, and their kernels want weights of the same.
        own_dtype = None if getattr(module, "track_running_stats", False) else dtype
        table = ParameterTable(module_tables(module)[0])
        seat = ModuleSeat(span, blocks.get(id(module)), needs.get(id(module), ()), own_dtype)
        table.join(gatherer, seat)
        set_parameter_table(module, table)
        module.register_forward_pre_hook(_entering, prepend=True, with_kwargs=True)
        module.register_forward_hook(_leaving, always_call=True)
