"""One call of a function on the workers, and the ways in which its results come back."""

from __future__ import annotations

import itertools
import pickle
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from amonarch.controller.future import Future
from amonarch.controller.ledger import Answers
from amonarch.controller.outbox import Entry
from amonarch.controller.sites import Site, caller
from amonarch.errors import RequiresGrad
from amonarch.functions.packing import Cargo
from amonarch.functions.process_groups import GroupHandle
from amonarch.handles.aliases import respread, respread_ref
from amonarch.handles.caches import remember
from amonarch.handles.capture import Step, open_capture, refuse_read
from amonarch.handles.handle import (
    AnyHandle,
    Handle,
    OpaqueHandle,
    offset_of,
    ref_of,
    spread_of,
    wrap,
)
from amonarch.handles.issue import check_access, forget_constant, submit, tracks_grad
from amonarch.handles.place import Place
from amonarch.handles.refs import Ref, Storage
from amonarch.handles.rng import draw_seed
from amonarch.handles.spread import Copies, Spread, is_global, joined
from amonarch.movement.fetch import disagreement
from amonarch.protocol.commands import (
    NO_SEED,
    Call,
    Fetch,
    FunctionSpec,
    Modes,
    Output,
    Promise,
    Rehearsal,
    Returns,
    Unbundle,
)
from amonarch.protocol.geometry import Layout
from amonarch.protocol.metadata import Meta
from amonarch.protocol.shipments import Shipment
from amonarch.shipping import reloads
from amonarch.shipping.comparing import match
from amonarch.shipping.objects import fill, outline
from amonarch.shipping.reach import Leads
from amonarch.torch_compat.settings import DEFAULT_DTYPE, current_settings
from amonarch.torch_compat.task_modes import DEVICE_TYPES
from amonarch.torch_compat.views import bump_versions

T = TypeVar("T")

_DEFINED_FUNCTIONS = 256
_DEFINED_BYTES = 16 << 20
_BY_VALUE = (
    "Return tensors of one shape on all ranks. For each rank's own result of a remote function, "
    "use its call_on_all_and_fetch or call_on_shard_and_fetch"
)


class _Keepable(NamedTuple):
    """What a call's `OpaqueRef`s may keep. Later calls on them have these groups and this code.

    Those that write to them may write to the `tensors` too.
    """

    groups: tuple[OpaqueHandle, ...]
    leads: Leads
    tensors: tuple[weakref.ref[Storage], ...]


_NOTHING_KEPT = _Keepable((), {}, ())
_kept: weakref.WeakKeyDictionary[Ref, weakref.WeakSet[Storage]] = weakref.WeakKeyDictionary()


def _kept_by(ref: Ref) -> weakref.WeakSet[Storage]:
    """The memory that an `OpaqueRef` may hold. A borrowed one is the same object as its owner's."""
    while ref.storage and ref.storage.loan and ref.storage.loan.owned:
        ref = ref.storage.loan.owned
    return _kept.setdefault(ref, weakref.WeakSet())


class Invocation:
    """`handles` fill the slots of `arguments`, `names` label them, and `writes` index them."""

    def __init__(
        self,
        place: Place,
        name: str,
        function: bytes,
        arguments: bytes,
        handles: Sequence[AnyHandle],
        names: Sequence[str],
        writes: Collection[int] = (),
        *,
        is_users: bool = True,
        random: bool = True,
        settings: Collection[str] = (),
    ) -> None:
        self.place = place
        self.name = name
        self.function = function
        self.arguments = arguments
        self.handles = handles
        self.names = names
        self.writes = set(writes)
        self.cost: float | Rehearsal | None = None
        self.cargo: Cargo | None = None
        #: The user's line for its fetches, if that may not be on the stack by then.
        self.site: Site | None = None
        #: Positions among the handles, as in `Call`.
        self.gradients: tuple[int, ...] = ()
        self.gradless: tuple[int, ...] = ()
        self.withheld: tuple[int, ...] = ()
        # Autograd and autocast have no part in our own calls, such as an op's or a checkpoint's.
        self.is_users = is_users
        self._random = random
        now = current_settings()
        self._settings = now if is_users else now.only({*settings, DEFAULT_DTYPE})

    def promised(self, promise: Promise) -> Any:
        """Handles at once; or if the promise has none, a future of its value."""
        if not promise.slots:
            return self._ask(promise, self.place.layout, (), lambda *_: fill(promise.skeleton, ()))
        if any(promise.slots):
            _check_no_grad(self._cut_gradient())
        owners = {at: ref_of(handle) for at, handle in enumerate(self.handles)}
        spread = self._spread_of_results()  # but a view of an argument relates as that does
        refs = [
            self.place.new_ref(slot.meta, owner.signature.spread)
            if slot and (owner := owners.get(slot.storage))  # type: ignore[arg-type]
            else self.place.new_ref(slot.meta if slot else None, spread)
            for slot in promise.slots
        ]
        for ref, output in zip(refs, promise.slots, strict=True):
            if output is not None and output.storage is not None:
                owners.setdefault(output.storage, ref).shared_storage().admit(ref)
        sent = promise._replace(slots=tuple(map(self._relative, promise.slots)))
        submit(self.place.controller, [self._step(sent, refs, self.place.layout)])
        outputs = zip(refs, promise.slots, strict=True)
        made = [wrap(ref, output.offset if output else 0) for ref, output in outputs]
        return fill(
            promise.skeleton, made if all(promise.slots) else _holding(self._keepable(), made)
        )

    def _spread_of_results(self) -> Spread:
        """As an op's, they differ where an argument does, unless a group can make them equal."""
        return self._unless_grouped(spread_of(h) for h in self.handles if isinstance(h, Handle))

    def _unless_grouped(self, spreads: Iterable[Spread]) -> Spread:
        place = self.place
        groups = [handle.spec for handle in self.handles if isinstance(handle, GroupHandle)]
        if not self.is_users or any(group.layout != place.layout for group in groups):
            return place.unknown
        given = joined(spreads, place.unknown)
        grouped = {name for group in groups for name in group.dims}
        named = zip(place.layout.names, given, strict=True)
        return place.plain(tuple(Copies.UNKNOWN if n in grouped else r for n, r in named))

    def _relative(self, output: Output | None) -> Output | None:
        """With a view's offset counted from its input's, which a replay may change."""
        if output is None or output.storage is None or output.storage >= len(self.handles):
            return output
        base = self.handles[output.storage]
        assert isinstance(base, Handle)
        start = offset_of(base) * base.dtype.itemsize // output.meta.dtype.itemsize
        return output._replace(offset=output.offset - start)

    def for_effects(self) -> Future[None]:
        return self._ask(Returns.NOTHING, self.place.layout, (), lambda *_: None)

    def by_value(self, layout: Layout) -> Future[list[Any]]:
        """The plain results of the ranks in `layout`, which alone run the function."""
        refuse_read(f"fetching the result of {self.name}")

        def finish(answers: Answers) -> list[object]:
            results = (answers[0][rank][0] for rank in layout.ranks)
            return [
                fill(skeleton, [pickle.loads(v) if isinstance(v, bytes) else v for v in values])
                for skeleton, values in results
            ]

        return self._ask(Returns.VALUE, layout, layout.ranks, finish)

    def learned(
        self, told: Callable[[bytes, list[Meta | None]], None] | None = None
    ) -> Future[Any]:
        """A future of the result, with handles for its tensors. `told` hears what it was."""
        place, name, cut, keepable = self.place, self.name, self._cut_gradient(), self._keepable()
        spreads = itertools.repeat(self._spread_of_results())

        def agreed(skeleton: bytes, metas: list[Meta | None]) -> None:
            if any(metas):
                _check_no_grad(cut)
            if told is not None:
                told(skeleton, metas)

        def finish(answers: Answers) -> object:
            return unbundled(place, name, bundle, answers[0], agreed, keepable, spreads)

        bundle = place.new_ref()
        return self._ask(Returns.BUNDLE, place.layout, place.layout.ranks, finish, bundle)

    def _keepable(self) -> _Keepable:
        groups = tuple(handle for handle in self.handles if isinstance(handle, GroupHandle))
        return _Keepable(groups, self.cargo.leads if self.cargo else {}, self._reachable())

    def _reachable(self) -> tuple[weakref.ref[Storage], ...]:
        """The memory that the function is given, and that its `OpaqueRef`s may hold."""
        found: list[Storage] = []
        for handle in self.handles if self.is_users else ():
            ref = ref_of(handle)
            found += [ref.shared_storage()] if isinstance(handle, Handle) else _kept_by(ref)
        return tuple(map(weakref.ref, found))

    def _ask(
        self,
        returns: Promise | Returns,
        layout: Layout,
        senders: Sequence[int],
        finish: Callable[[Answers], T],
        bundle: Ref | None = None,
    ) -> Future[T]:
        """The workers keep the result for as long as somebody keeps `bundle`."""
        place, bundle = self.place, bundle or self.place.new_ref()
        future = place.controller.future(finish)
        call = self._step(returns, [bundle], layout)
        fetch = Step(call.lane, Fetch((bundle.id,), senders), [bundle])
        submit(place.controller, [call, fetch], future, self.site)
        return future

    def _step(self, returns: Promise | Returns, results: list[Ref], layout: Layout) -> Step:
        check_access(self.handles, self.names, self.writes)
        written = [self.handles[position] for position in sorted(self.writes)]
        tensors = [handle for handle in written if isinstance(handle, Handle)]
        if tensors and self.is_users:
            _check_no_grad(self._cut_gradient())
        if (capture := open_capture()) is not None:
            capture.admit(self.place.controller)
        reads = [
            definition_of(self.place, self.name, self.function, self.cargo),
            *(ref_of(handle) for handle in self.handles),
        ]
        for ref in reads:
            forget_constant(ref)  # the function may keep it, and write to it later
        command = Call(
            reads=tuple(ref.id for ref in reads),
            results=tuple(ref.id for ref in results),
            arguments=self.arguments,
            names=tuple(self.names),
            writes=tuple(sorted(self.writes)),
            returns=returns,
            modes=self._modes(),
            seed=draw_seed(self.cargo.seed_source if self.cargo else None)
            if self._random
            else NO_SEED,
            cost=self.cost,
            gradients=self.gradients,
            gradless=self.gradless,
            withheld=self.withheld,
        )
        if self.is_users:
            bump_versions(tensors)
        if written:
            _holding(self._keepable(), written)
        for handle in written if self.is_users else ():
            if isinstance(handle, OpaqueHandle):
                _forget_relations(handle)
            elif not is_global(spread := spread_of(handle)):  # what differed goes on differing
                respread(handle, self._unless_grouped([spread]))
        writes = [ref_of(handle) for handle in written if not isinstance(handle, GroupHandle)]
        return Step(
            self.place.lane_on(layout), command, reads, writes, results, len(self.arguments)
        )

    def _modes(self) -> Modes:
        enabled = [on for on in DEVICE_TYPES if self.is_users and torch.is_autocast_enabled(on)]
        autocast = tuple((on, torch.get_autocast_dtype(on)) for on in enabled)
        inference = self.is_users and torch.is_inference_mode_enabled()
        return Modes(torch.is_grad_enabled(), autocast, self._settings, inference)

    def _cut_gradient(self) -> str | None:
        """The name of an argument whose gradient a new tensor would cut."""
        named = zip(self.handles, self.names, strict=True)
        return next((name for h, name in named if self.is_users and tracks_grad([h])), None)


def _forget_relations(written: OpaqueHandle) -> None:
    """Each rank's function may write what it likes, and to any tensor that an object has kept."""
    storages = _kept_by(ref_of(written))
    refs = [watcher() for storage in storages for watcher in [*storage.members.values()]]
    for ref in filter(None, refs):
        spread, unknown = ref.signature.spread, ref.signature.place.unknown
        if spread != unknown and not is_global(spread):
            respread_ref(ref, unknown)


def _check_no_grad(name: str | None) -> None:
    if name is not None:
        raise RequiresGrad(
            f"{name} requires grad, and autograd cannot see inside a remote function. Call it "
            "under torch.no_grad(), pass a detach(), or wrap it in a torch.autograd.Function"
        )


def _kind(meta: Meta | None) -> str:
    return "an OpaqueRef" if meta is None else f"a tensor of {meta}"


def definition_of(place: Place, name: str, function: bytes, cargo: Cargo | None = None) -> Ref:
    _, _, bindings, generators, recorded = cargo.shipment if cargo else Cargo.shipment
    shipment = Shipment(function, reloads.so_far(), bindings, generators, recorded)
    key = shipment, place.controller.shortages  # since a worker may have missed the definition
    if (ref := place.functions.get(key)) is None:
        reloads.watch()
        if sum(len(old.signature.payload) for old in place.functions.values()) > _DEFINED_BYTES:
            place.functions.clear()
        path = tuple(entry for entry in sys.path if isinstance(entry, str))
        payload = pickle.dumps(shipment, 5)
        ref = place.define(FunctionSpec(name, payload, path), len(payload))
        remember(place.functions, key, ref, _DEFINED_FUNCTIONS)
    return ref


def unbundled(
    place: Place,
    name: str,
    bundle: Ref,
    answers: dict[int, Any],
    agreed: Callable[[bytes, list[Meta | None]], None] | None = None,
    keepable: _Keepable = _NOTHING_KEPT,
    spreads: Iterable[Spread] = (),
) -> object:
    """The result that every rank has described, with handles in it."""
    first, *others = place.layout.ranks
    skeleton, metas, *_ = answers[first][0]
    orders = {}
    for rank in others:
        theirs, their_metas, *_ = answers[rank][0]
        order = match(skeleton, theirs, len(metas))
        if order is None:
            ours_shown, theirs_shown = (f"{outline(s)!r:.200}" for s in (skeleton, theirs))
            raise disagreement(place, rank, name, ours_shown, theirs_shown, _BY_VALUE)
        for meta, other in zip(metas, (their_metas[at] for at in order), strict=True):
            if _kind(meta) != _kind(other):
                raise disagreement(place, rank, name, _kind(meta), _kind(other), _BY_VALUE)
        if order != list(range(len(order))):
            orders[rank] = order
    if agreed is not None:
        agreed(skeleton, metas)
    known = iter(spreads)
    refs = [place.new_ref(meta, next(known, None)) for meta in metas]
    if refs and not place.controller.closed:
        # Past any open block, since the future that is being read was made outside it.
        command = Unbundle((bundle.id,), tuple(ref.id for ref in refs), tuple(metas), orders)
        place.controller.submit([Entry(place.lane, command, caller())])
    return fill(skeleton, _holding(keepable, [wrap(ref) for ref in refs]))


def _holding(keepable: _Keepable, handles: list[AnyHandle]) -> list[AnyHandle]:
    for handle in handles:
        if isinstance(handle, OpaqueHandle) and not isinstance(handle, GroupHandle):
            handle.groups = tuple(dict.fromkeys((*handle.groups, *keepable.groups)))
            handle.leads = {**handle.leads, **keepable.leads}
            alive = filter(None, (watcher() for watcher in keepable.tensors))
            _kept_by(ref_of(handle)).update(alive)
    return handles
