"""When blocks are gathered and freed.

A block is gathered when one of its copies is first read, so any order of use is right. The order
only decides which block is gathered ahead: in forward the one that came next last time, or else
the one that the model defines next; and in backward the one that ran before.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

import torch
from torch.autograd.graph import Node

from amonarch.handles.handle import Handle, ref_of
from amonarch.handles.issue import in_backward
from amonarch.handles.place import Place, Signature
from amonarch.handles.refs import Ref
from amonarch.models.fsdp.copies import (
    BlockDelivery,
    GatheredCopy,
    assign,
    carry_data_back,
    copy_behind,
    fill,
    in_place_of,
    vacant_copy,
)
from amonarch.models.fsdp.forms import GatheredForm, form_of
from amonarch.sharding.gradients import after_backward, limit_buckets
from amonarch.torch_compat.autograd import running_autograd_node, saved_tensors_hooks


class ModuleSeat(NamedTuple):
    """Where a module stands in its model. Modules are numbered as `modules()` gives them.

    `span` has its own number and those below it. `block` is that of its own parameters, and
    `needs` are the blocks that stay gathered while it runs.
    """

    span: range
    block: int | None
    needs: tuple[int, ...]
    dtype: torch.dtype | None


class BlockScheme(NamedTuple):
    """What `parallelize` settled. A block is a list of modules' seats, with their parameters.
    It holds those weakly, so that a model that is dropped is freed at once.

    `largest_bytes` is the most that a block gathers, in its parameters' dtypes.
    """

    dims: tuple[str, ...]
    keep_gathered: bool
    largest_bytes: int
    blocks: list[list[tuple[ModuleSeat, weakref.ref[dict[str, object]]]]]


#: A parameter's ref, with the signature of its copy.
_Key = tuple[int, Signature]
_Copy = Ref[Signature]


def _key(parameter: Handle, form: GatheredForm) -> _Key:
    return id(ref_of(parameter)), form.signature


def _copies(refs: Iterable[_Copy]) -> list[GatheredCopy]:
    return [copy for ref in refs if (copy := copy_behind(ref)) is not None]


class Residence:
    """The copies of one model's parameters, for one thread or one recording."""

    def __init__(self, scheme: BlockScheme, after: dict[int, int | None]) -> None:
        self._scheme = scheme
        #: For each block, the one that last followed it in forward.
        self._after = after
        self._latest: weakref.WeakValueDictionary[_Key, _Copy] = weakref.WeakValueDictionary()
        #: The block through which each copy was last asked for.
        self._homes: weakref.WeakKeyDictionary[GatheredCopy, int] = weakref.WeakKeyDictionary()
        #: The copies of the blocks that are gathered, or on their way.
        self.held: dict[int, dict[_Key, _Copy]] = {}
        #: Those that are let go, and that autograd may have saved.
        self.leaving: tuple[weakref.ref[GatheredCopy], ...] = ()
        self.ahead: int | None = None
        self._shown: dict[tuple[_Key, bool], tuple[Handle, _Copy, Handle]] = {}
        self._running: list[ModuleSeat] = []
        self._current: int | None = None
        self._before: dict[int, int] = {}
        self._recomputed: set[int] = set()
        #: With `keep_gathered`, the blocks that this backward pass is yet to recompute.
        self._awaited: set[int] = set()
        self._in_backward = False

    def enter(self, seat: ModuleSeat) -> None:
        self._running.append(seat)

    def leave(self) -> None:
        outermost = self._running.pop()
        if not self._running and not in_backward():
            if self._current is not None and outermost.span.start == 0:
                self._after[self._current] = None
            self._current = None
            self._forget_shown(self._shown)
            self._let_go(self._idle(None), kept=self._scheme.keep_gathered)
            self._sweep()

    def show(self, parameter: Handle, seat: ModuleSeat) -> Handle:
        """What a module's forward gets for one of its parameters. Nothing is gathered yet."""
        block, form = seat.block, form_of(parameter, self._scheme.dims, seat.dtype)
        if block is None or form is None:
            return parameter
        if block != self._current:
            self._turn_to(block)
        key = _key(parameter, form)
        tracked = torch.is_grad_enabled()
        if (key, tracked) in self._shown:
            return self._shown[key, tracked][0]
        copy = self._copy(parameter, form, block)
        shown = in_place_of(parameter, copy, self)
        if self._running and not self._in_backward:
            self._shown[key, tracked] = shown, copy, parameter
        if key not in self.held.get(block, ()):
            self._note_leaving(_copies([copy]))
        return shown

    def _turn_to(self, block: int) -> None:
        if in_backward():
            self.in_backward()
            self._awaited.discard(block)
        else:
            if self._current is not None:
                self._before[block], self._after[self._current] = self._current, block
            if torch.is_grad_enabled() and saved_tensors_hooks() is None:
                self._recomputed.discard(block)
            else:  # as under a checkpoint
                self._recomputed.add(block)
        self._current = block
        idle = [other for other in self._idle(block) if other != self.ahead]
        self._let_go(idle, kept=self._keeps())
        self._sweep()

    def _copy(self, parameter: Handle, form: GatheredForm, block: int) -> _Copy:
        key = _key(parameter, form)
        ref = self._latest.get(key)
        copy = None if ref is None else copy_behind(ref)
        if ref is None or copy is None or (copy.stale and not copy.vacancies):
            ref = self._latest[key] = vacant_copy(parameter, form, self)
            copy = cast(GatheredCopy, copy_behind(ref))
        self._homes[copy] = block
        return ref

    def reading(self, copy: GatheredCopy) -> None:
        """A command is about to read a vacant copy."""
        block = self._homes[copy]
        if backward := in_backward():
            self.in_backward()
        elif not self._running:  # forward has returned it, or a view of it
            self._gather([copy])
            fill([copy])
            return
        is_first = block == self.ahead or block not in self.held or copy.arrival is None
        if is_first:
            self._let_go(self._idle(block), kept=self._keeps())
            assign(self, ahead=None)
            self._hold(block, whole=bool(self._running))
            if backward:
                _before_next_node(self)
        if copy.arrival is None:
            self._gather([copy])
            self._note_leaving([copy])
        fill([copy, *_copies(self.held[block].values())])
        if is_first and (ahead := self._next(block, backward)) is not None:
            self._hold(ahead, whole=not backward or ahead in self._recomputed)
            assign(self, ahead=ahead)

    def _next(self, block: int, backward: bool) -> int | None:
        """The nearest block that has anything to gather."""
        passed = {block}
        while True:
            following = self._before.get(block) if backward else self._after.get(block, block + 1)
            if following is None or following in passed or following >= len(self._scheme.blocks):
                return None
            passed.add(block := following)
            if block in self.held:
                continue
            if backward and block not in self._recomputed:
                if any(self._saved_in(block)):
                    return block
            elif any(self._parameters_in(block)):
                return block

    def _hold(self, block: int, whole: bool) -> None:
        """Gathers all of a block, or else what autograd has saved of it."""
        if whole:
            forms = self._parameters_in(block)
            copies = {_key(p, form): self._copy(p, form, block) for p, form in forms}
        else:
            copies = dict(self._saved_in(block))
        assign(self, held=self.held | {block: self.held.get(block, {}) | copies})
        self._gather(_copies(copies.values()))

    def _parameters_in(self, block: int) -> Iterator[tuple[Handle, GatheredForm]]:
        """A submodule that is called by itself needs none but its own."""
        span = self._running[0].span if self._running and not self._in_backward else None
        for seat, table in self._scheme.blocks[block]:
            if span is None or seat.span.start in span:
                for parameter in (table() or {}).values():
                    if (form := form_of(parameter, self._scheme.dims, seat.dtype)) is not None:
                        yield cast(Handle, parameter), form

    def _saved_in(self, block: int) -> Iterator[tuple[_Key, _Copy]]:
        for parameter, form in self._parameters_in(block):
            key = _key(parameter, form)
            if (ref := self._latest.get(key)) is not None:
                yield key, ref

    def _gather(self, copies: Iterable[GatheredCopy]) -> None:
        places: dict[Place, list[GatheredCopy]] = {}
        for copy in copies:
            if copy.vacancies and copy.arrival is None:
                places.setdefault(copy.place, []).append(copy)
        for some in places.values():
            BlockDelivery(some)

    def outdated(self, copy: GatheredCopy) -> None:
        """Its parameter has been written, as by an optimizer, so it is not worth keeping."""
        if not self._running and not self._in_backward:
            self._let_go([*self.held], kept=False)

    def in_backward(self) -> None:
        if not self._in_backward:
            self._in_backward = True
            after_backward(self._after_backward)
            if self._scheme.largest_bytes:  # whole gradients take no more room than a block
                limit_buckets(self._scheme.largest_bytes)
            if self._scheme.keep_gathered:  # what autograd has saved stays until it is used
                self._awaited = self._recomputed & self.held.keys()
                assign(self, held={block: self.held[block] for block in self._awaited})

    def _after_backward(self) -> None:
        self._in_backward, self._current, self._awaited = False, None, set()
        self._let_go(self._idle(None), kept=False)
        self._sweep()

    def _keeps(self) -> bool:
        return self._scheme.keep_gathered and not self._in_backward

    def _idle(self, but: int | None) -> list[int]:
        needed = {but}.union(self._awaited, *(seat.needs for seat in self._running))
        return [block for block in self.held if block not in needed]

    def _let_go(self, blocks: list[int], kept: bool) -> None:
        """This frees the copies that nothing else holds. `_sweep` frees the rest."""
        if not blocks:
            return
        if (ahead := self.ahead) is not None and ahead in blocks:
            assign(self, ahead=None)
            fill(_copies(self.held[ahead].values()) if kept else ())
        if kept:
            return
        refs = {key: ref for block in blocks for key, ref in self.held[block].items()}
        for copy in (copies := _copies(refs.values())):
            if copy.arrival is not None:
                copy.arrival[1].wait()
        self._forget_shown([entry for entry in self._shown if entry[0] in refs])
        assign(self, held={at: its for at, its in self.held.items() if at not in blocks})
        self._note_leaving(copies)

    def _forget_shown(self, entries: Iterable[tuple[_Key, bool]]) -> None:
        for shown in [*map(self._shown.pop, [*entries])]:  # all first, as a write leads back here
            carry_data_back(*shown)

    def _note_leaving(self, copies: Iterable[GatheredCopy]) -> None:
        assign(self, leaving=(*self.leaving, *map(weakref.ref, copies)))

    def _sweep(self) -> None:
        """Not while an op is being issued."""
        if not self.leaving:
            return
        held = {copy_behind(ref) for copies in self.held.values() for ref in copies.values()}
        for watcher in self.leaving:
            if (copy := watcher()) is not None and copy not in held:
                copy.vacate()
        assign(self, leaving=())


def _before_next_node(residence: Residence) -> None:
    """Sweeps before the next node runs, since a retained graph does not free what it has saved."""

    def sweep(grads: object) -> None:
        for hook in hooks:
            hook.remove()
        residence._sweep()

    node: Node | None = running_autograd_node()
    below = [] if node is None else [child for child, _ in node.next_functions if child]
    hooks = [child.register_prehook(sweep) for child in below]
