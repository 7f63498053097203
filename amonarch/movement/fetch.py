"""Waiting for tensors, and bringing their values to the controller."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch

from amonarch.controller.backend import Backend
from amonarch.controller.future import Future, combine
from amonarch.controller.ledger import Answers
from amonarch.controller.outbox import Entry
from amonarch.controller.sites import caller
from amonarch.errors import RanksDisagree, UsageError
from amonarch.handles import scope
from amonarch.handles.capture import Step, refuse_read
from amonarch.handles.handle import AnyHandle, Handle, OpaqueHandle, place_of, ref_of, spread_of
from amonarch.handles.issue import check_access, submit
from amonarch.handles.place import Place, Signature
from amonarch.handles.refs import Ref
from amonarch.handles.selections import Selection, by_place, flatten, leaf_names, spans
from amonarch.handles.spread import Copies, Split, Spread, is_folded, part_region
from amonarch.movement.redistribution import plain_splits, redistribute, settled
from amonarch.movement.settling import settle_in_place
from amonarch.protocol.commands import Fetch
from amonarch.protocol.geometry import Layout
from amonarch.torch_compat.task_modes import local

T = TypeVar("T")

Coords = Mapping[str, int] | None
#: One tensor's values, by the rank that sent them.
Received = dict[int, torch.Tensor]


# What is fetched is local, so a handle's own class is not kept.
@overload
def fetch_shard(
    tree: torch.Tensor | Selection[torch.Tensor], shard: Coords = None, **coords: int
) -> Future[torch.Tensor]: ...
@overload
def fetch_shard(tree: Selection[T], shard: Coords = None, **coords: int) -> Future[T]: ...
@overload
def fetch_shard(tree: T, shard: Coords = None, **coords: int) -> Future[T]: ...
def fetch_shard(tree: object, shard: Coords = None, **coords: int) -> Future[Any]:
    """A future of one rank's values, on the CPU, as they are at the call. Omitted coordinates are
    0.

    Of a global tensor, that is the rank's part, with no padding and no reduction pending.
    """
    if isinstance(tree, Handle) and shard is None and _is_unrestricted(tree):
        return _fetch_one(tree, coords)
    leaves, layouts, rebuild = flatten(tree)
    if shard is not None and not isinstance(shard, Mapping):
        raise TypeError(f"a shard is named by its coordinates, as in dp=1, not by {shard!r}")
    coords = {**shard, **coords} if shard else coords
    meshes = [layout for layout in dict.fromkeys(layouts) if layout]
    for name in coords:
        if meshes and not any(name in layout.names for layout in meshes):
            meshes[0].axis(name)

    def sender(layout: Layout, _: Signature) -> Sequence[int]:
        own = {name: at for name, at in coords.items() if name in layout.names}
        return (layout.rank_at(own) if own else layout.ranks[0],)

    return _fetch("fetch_shard()", leaves, layouts, sender, _first_part, rebuild)


def _is_unrestricted(handle: Handle) -> bool:
    ref = ref_of(handle)
    guarded = ref.storage is not None and ref.storage.guarded
    return scope.current().capture is None and not (guarded or ref.signature.sharded)


def _is_equal(handle: Handle) -> bool:
    return spread_of(handle) == place_of(handle).equal


def _fetch_one(handle: Handle, coords: Mapping[str, int]) -> Future[torch.Tensor]:
    """The commonest fetch, where the controller's own time is a good part of the round trip."""
    place = place_of(handle)
    sender = place.layout.rank_at(coords) if coords else place.layout.ranks[0]
    future = place.controller.future(lambda answers: answers[0][sender][0])
    entry = Entry(place.lane, Fetch((ref_of(handle).id,), (sender,)), caller(2))
    place.controller.submit_asking([entry], {0: future})
    return future


@overload
def fetch_all(tree: torch.Tensor | Selection[torch.Tensor]) -> Future[list[torch.Tensor]]: ...
@overload
def fetch_all(tree: Selection[T]) -> Future[list[T]]: ...
@overload
def fetch_all(tree: T) -> Future[list[T]]: ...
def fetch_all(tree: object) -> Future[list[Any]]:
    """A future of a list with every rank's values, in rank order."""
    leaves, layouts, rebuild = flatten(tree)
    meshes = [layout for layout in dict.fromkeys(layouts) if layout]
    if len({len(layout.ranks) for layout in meshes}) != 1:
        found = " and ".join(f"({layout})" for layout in meshes) or "no mesh at all"
        raise UsageError(
            f"fetch_all() needs remote tensors with one number of ranks, and these are on {found}; "
            "fetch each mesh's tensors on their own"
        )
    remote = [layout is not None for layout in layouts]

    def each(columns: Sequence[Any]) -> list[object]:
        return [
            rebuild(
                [c[at] if is_remote else c for c, is_remote in zip(columns, remote, strict=True)]
            )
            for at in range(len(meshes[0].ranks))
        ]

    return _fetch("fetch_all()", leaves, layouts, _ranks, _own_parts, each)


@overload
def fetch(tree: torch.Tensor | Selection[torch.Tensor]) -> Future[torch.Tensor]: ...
@overload
def fetch(tree: Selection[T]) -> Future[T]: ...
@overload
def fetch(tree: T) -> Future[T]: ...
def fetch(tree: object) -> Future[Any]:
    """A future of the whole values, on the CPU, as they are at the call. It takes modules too.

    Where ranks have values of their own, those must be the same, or it raises `RanksDisagree`.
    """
    if isinstance(tree, Handle) and _is_unrestricted(tree) and _is_equal(tree):
        refuse_read("fetch()")
        return _fetch_one(tree, {})
    leaves, layouts, rebuild = flatten(tree)
    whole = functools.partial(_whole, "fetch()", _ONE_VALUE)
    return _fetch("fetch()", leaves, layouts, _holders, whole, rebuild)


def ready(tree: T) -> Future[T]:
    """A future of the same tree, once its tensors are computed on every rank. No data moves."""
    leaves, layouts, _ = flatten(tree)
    return _fetch("awaiting a tensor", leaves, layouts, _nobody, None, lambda _: tree)


@overload
def inspect(
    tree: torch.Tensor | Selection[torch.Tensor], shard: Coords = None, **coords: int
) -> torch.Tensor: ...
@overload
def inspect(tree: Selection[T], shard: Coords = None, **coords: int) -> T: ...
@overload
def inspect(tree: T, shard: Coords = None, **coords: int) -> T: ...
def inspect(tree: object, shard: Coords = None, **coords: int) -> object:
    """Blocks, and returns what `fetch_shard` gives."""
    return fetch_shard(tree, shard, **coords).result()


def agreed_value(handle: Handle, what: str) -> torch.Tensor:
    """The whole value, which every rank must agree on. Blocks, unless the controller knows it."""
    refuse_read(what)
    storage, place = ref_of(handle).storage, place_of(handle)
    if storage is not None and storage.constant is not None:
        place.controller.check_open()
        check_access([handle], ["the tensor"])
        with local():
            return storage.constant.clone()  # type: ignore[no-any-return]
    whole = functools.partial(_whole, what, _ONE_BRANCH)
    value: torch.Tensor
    (value,) = _fetch(what, [handle], [place.layout], _holders, whole, list).result()
    return value


_ONE_VALUE = (
    "Get each rank's with fetch_all(), or one rank's with fetch_shard(); or make them parts of one "
    "value with assemble()"
)
_ONE_BRANCH = (
    "One program cannot take two branches: reduce() the value first, read one rank's with "
    "fetch_shard(), or move this code into a remote function"
)


def disagreement(
    place: Place,
    rank: int,
    what: str,
    first: str,
    other: str,
    remedy: str = _ONE_BRANCH,
    first_rank: int | None = None,
) -> RanksDisagree:
    def name(rank: int) -> str:
        return f"rank {rank} ({place.controller.coords_of(rank)})"

    first_rank = place.layout.ranks[0] if first_rank is None else first_rank
    return RanksDisagree(
        f"{what} needs one answer, but {name(first_rank)} has {first} and {name(rank)} "
        f"has {other}. {remedy}"
    )


def _differences(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a != b) & ~((a != a) & (b != b))


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.dtype is torch.complex32:  # which torch cannot compare
        a, b = a.to(torch.cfloat), b.to(torch.cfloat)
    return torch.equal(a, b) or not _differences(a, b).any()


def _brief(value: torch.Tensor, other: torch.Tensor) -> str:
    if value.numel() == 1:
        return repr(value.item())
    index = tuple(_differences(value, other).nonzero()[0].tolist())
    return f"{value[index].item()!r} at index {index}"


def _ranks(layout: Layout, _: Signature) -> Sequence[int]:
    return layout.ranks


def _nobody(layout: Layout, _: Signature) -> Sequence[int]:
    return ()


def _holders(layout: Layout, signature: Signature) -> Sequence[int]:
    """One rank for each part. Those that are not known to have the same all send theirs."""
    mesh, alike = signature.place.layout, {}
    for name, relation in zip(mesh.names, signature.spread, strict=True):
        if isinstance(relation, Split) and not spans(mesh, layout, name):
            raise UsageError(
                f"fetch() gives whole values, and this slice of the mesh has only some parts of a "
                f"tensor that is split along {name!r}; get those with fetch_all() or fetch_shard()"
            )
        if relation is Copies.EQUAL and name in layout.names:
            alike[name] = 0
    return layout.slice(alike).ranks if alike else layout.ranks


def region_of(signature: Signature, rank: int) -> tuple[range, ...]:
    """The indices of the whole that a rank holds."""
    layout = signature.place.layout
    coords = [*layout.coords(rank).values()]
    return part_region(signature.whole.shape, signature.spread, layout.sizes, coords)


def _parts(signature: Signature, values: Received) -> list[torch.Tensor]:
    if not signature.sharded:
        return [*values.values()]
    parts = []
    with local():
        for rank, value in values.items():
            part = value[tuple(slice(len(rows)) for rows in region_of(signature, rank))]
            parts.append(value if part.shape == value.shape else part.clone())
    return parts


def _own_parts(signature: Signature, values: Received) -> list[torch.Tensor]:
    """Ranks that sent the same bytes may share one tensor, and the program may write each part."""
    parts, seen = _parts(signature, values), set()
    with local():
        for at, part in enumerate(parts):
            if id(part) in seen:
                parts[at] = part.clone()
            seen.add(id(part))
    return parts


def _first_part(signature: Signature, values: Received) -> torch.Tensor:
    return _parts(signature, values)[0]


def _whole(what: str, remedy: str, signature: Signature, values: Received) -> torch.Tensor:
    parts: dict[tuple[range, ...], tuple[int, torch.Tensor]] = {}
    with local():
        for rank, part in zip(values, _parts(signature, values), strict=True):
            region = region_of(signature, rank) if signature.sharded else ()
            first_rank, first = parts.setdefault(region, (rank, part))
            if first is not part and not _equal(first, part):
                briefs = _brief(first, part), _brief(part, first)
                raise disagreement(signature.place, rank, what, *briefs, remedy, first_rank)
        if first.shape == signature.whole.shape:
            return first
        whole = signature.whole.dense().empty("cpu")
        for region, (_, part) in parts.items():
            if part.numel():
                whole[tuple(slice(rows.start, rows.stop) for rows in region)] = part
    return whole


def presentable(handles: Sequence[Handle]) -> list[Handle]:
    """With no reduction pending, and with parts that are boxes of the whole. They share a place."""
    spreads = [settled(spread_of(handle)) for handle in handles]
    spreads = [plain_splits(spread) if is_folded(spread) else spread for spread in spreads]
    with scope.changed(stream=place_of(handles[0]).stream_name):
        settle_in_place(handles, spreads)
        return redistribute(handles, spreads)


def _fetch(
    what: str,
    leaves: Sequence[AnyHandle],
    layouts: Sequence[Layout | None],
    senders_in: Callable[[Layout, Signature], Sequence[int]],
    combined: Callable[[Signature, Received], object] | None,
    finish: Callable[[list[Any]], T],
) -> Future[T]:
    """`finish` gets `leaves`, with what `combined` makes of the senders' values for each handle."""
    refuse_read(what)
    if combined and any(isinstance(leaf, OpaqueHandle) for leaf in leaves):
        raise UsageError(
            "an OpaqueRef cannot be fetched; return its `.value` from a remote function "
            "that you call with call_on_shard_and_fetch()"
        )
    steps: dict[Backend, list[Step]] = {}
    wanted: dict[Backend, list[tuple[dict[int, Signature], Sequence[int]]]] = {}
    for (place, layout), positions in by_place(leaves, layouts).items():
        handles: list[Any] = [leaves[position] for position in positions]
        check_access(handles, leaf_names(positions, len(leaves)))
        if combined and any(ref_of(handle).signature.sharded for handle in handles):
            handles = presentable(handles)
        by_spread: dict[Spread, dict[int, Ref]] = {}
        for position, ref in zip(positions, map(ref_of, handles), strict=True):
            by_spread.setdefault(ref.signature.spread, {})[position] = ref
        by_senders: dict[Sequence[int], dict[int, Ref]] = {}
        for refs in by_spread.values():
            senders = senders_in(layout, next(iter(refs.values())).signature)
            by_senders.setdefault(senders, {}).update(refs)
        for senders, refs in by_senders.items():
            command = Fetch(tuple([ref.id for ref in refs.values()]), senders)
            step = Step(place.lane_on(layout), command, [*refs.values()])
            steps.setdefault(place.controller, []).append(step)
            signatures = {position: ref.signature for position, ref in refs.items()}
            wanted.setdefault(place.controller, []).append((signatures, senders))
    # This must not hold the handles, or a pending fetch would keep its tensors alive.
    row: list[object] = [
        None if layout else leaf for leaf, layout in zip(leaves, layouts, strict=True)
    ]

    def filling(
        groups: list[tuple[dict[int, Signature], Sequence[int]]], last: bool
    ) -> Callable[[Answers], Any]:
        def fill(answers: Answers) -> Any:
            for (signatures, senders), answer in zip(groups, answers, strict=True):
                for at, (position, signature) in enumerate(signatures.items()):
                    values = {sender: answer[sender][at] for sender in senders}
                    row[position] = combined and combined(signature, values)
            return finish(row) if last else None

        return fill

    futures = []
    for controller, its_steps in steps.items():
        futures.append(controller.future(filling(wanted[controller], len(steps) == 1)))
        submit(controller, its_steps, futures[-1])
    return futures[0] if len(futures) == 1 else combine(futures, lambda _: finish(row))
