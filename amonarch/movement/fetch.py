"""Waiting for tensors, and bringing their values to the controller."""

from __future__ import annotations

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
from amonarch.handles.handle import AnyHandle, Handle, OpaqueHandle, place_of, ref_of
from amonarch.handles.issue import check_access, submit
from amonarch.handles.place import Place
from amonarch.handles.selections import Rebuild, Selection, by_place, flatten, leaf_names
from amonarch.protocol.commands import Fetch
from amonarch.protocol.geometry import Layout
from amonarch.torch_compat.task_modes import local

T = TypeVar("T")

Coords = Mapping[str, int] | None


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
    """One rank's values, as they are at this point of the program. Omitted coordinates are 0."""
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

    def sender(layout: Layout) -> Sequence[int]:
        own = {name: at for name, at in coords.items() if name in layout.names}
        return (layout.rank_at(own) if own else layout.ranks[0],)

    return _fetch("fetch_shard()", leaves, layouts, sender, 1, lambda rows: rebuild(rows[0]))


def _is_unrestricted(handle: Handle) -> bool:
    storage = ref_of(handle).storage
    return scope.current().capture is None and not (storage and storage.guarded)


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
    """Every rank's values, in rank order."""
    leaves, layouts, rebuild = flatten(tree)
    meshes = [layout for layout in dict.fromkeys(layouts) if layout]
    if len({len(layout.ranks) for layout in meshes}) != 1:
        found = " and ".join(f"({layout})" for layout in meshes) or "no mesh at all"
        raise UsageError(
            f"fetch_all() needs remote tensors with one number of ranks, and these are on {found}; "
            "fetch each mesh's tensors on their own"
        )
    count = len(meshes[0].ranks)
    return _fetch("fetch_all()", leaves, layouts, _ranks, count, _each(rebuild))


def ready(tree: T) -> Future[T]:
    """Waits until the tree's tensors are computed on every rank. No data moves."""
    leaves, layouts, _ = flatten(tree)
    return _fetch("awaiting a tensor", leaves, layouts, _nobody, 0, lambda _: tree)


@overload
def inspect(
    tree: torch.Tensor | Selection[torch.Tensor], shard: Coords = None, **coords: int
) -> torch.Tensor: ...
@overload
def inspect(tree: Selection[T], shard: Coords = None, **coords: int) -> T: ...
@overload
def inspect(tree: T, shard: Coords = None, **coords: int) -> T: ...
def inspect(tree: object, shard: Coords = None, **coords: int) -> object:
    """`fetch_shard(...).result()`. Blocks."""
    return fetch_shard(tree, shard, **coords).result()


def agreed_value(handle: Handle, what: str) -> torch.Tensor:
    """The value that every rank has. Blocks, unless the controller knows it."""
    refuse_read(what)
    storage, place = ref_of(handle).storage, place_of(handle)
    if storage is not None and storage.constant is not None:
        place.controller.check_open()
        check_access([handle], ["the tensor"])
        with local():
            return storage.constant.clone()  # type: ignore[no-any-return]
    first, *others = fetch_all(handle).result()
    with local():
        for rank, other in zip(place.layout.ranks[1:], others, strict=True):
            if not _equal(first, other):
                raise disagreement(place, rank, what, _brief(first, other), _brief(other, first))
    return first


_ONE_BRANCH = (
    "One program cannot take two branches: reduce() the value first, read one rank's with "
    "fetch_shard(), or move this code into a remote function"
)


def disagreement(
    place: Place, rank: int, what: str, first: str, other: str, remedy: str = _ONE_BRANCH
) -> RanksDisagree:
    def name(rank: int) -> str:
        return f"rank {rank} ({place.controller.coords_of(rank)})"

    return RanksDisagree(
        f"{what} needs one answer, but {name(place.layout.ranks[0])} has {first} and {name(rank)} "
        f"has {other}. {remedy}"
    )


def _differences(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a != b) & ~((a != a) & (b != b))


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a, b) or not _differences(a, b).any()


def _brief(value: torch.Tensor, other: torch.Tensor) -> str:
    if value.numel() == 1:
        return repr(value.item())
    index = tuple(_differences(value, other).nonzero()[0].tolist())
    return f"{value[index].item()!r} at index {index}"


def _ranks(layout: Layout) -> Sequence[int]:
    return layout.ranks


def _nobody(layout: Layout) -> Sequence[int]:
    return ()


def _each(rebuild: Rebuild) -> Callable[[list[list[object]]], list[object]]:
    return lambda rows: [rebuild(row) for row in rows]


def _fetch(
    what: str,
    leaves: Sequence[AnyHandle],
    layouts: list[Layout | None],
    senders_in: Callable[[Layout], Sequence[int]],
    count: int,
    finish: Callable[[list[list[object]]], T],
) -> Future[T]:
    """`finish` gets `count` copies of `leaves`, each with one sender's values for the handles."""
    refuse_read(what)
    if count and any(isinstance(leaf, OpaqueHandle) for leaf in leaves):
        raise UsageError(
            "an OpaqueRef cannot be fetched; return its `.value` from a remote function "
            "that you call with call_on_shard_and_fetch()"
        )
    steps: dict[Backend, list[Step]] = {}
    wanted: dict[Backend, list[tuple[list[int], Sequence[int]]]] = {}
    for (place, layout), positions in by_place(leaves, layouts).items():
        handles = [leaves[position] for position in positions]
        check_access(handles, leaf_names(positions, len(leaves)))
        refs, senders = [ref_of(handle) for handle in handles], senders_in(layout)
        command = Fetch(tuple([ref.id for ref in refs]), senders)
        steps.setdefault(place.controller, []).append(Step(place.lane_on(layout), command, refs))
        wanted.setdefault(place.controller, []).append((positions, senders))
    # The rows must not hold the handles, or a pending fetch would keep its tensors alive.
    plain: list[object] = [
        None if layout else leaf for leaf, layout in zip(leaves, layouts, strict=True)
    ]
    rows = [list(plain) for _ in range(count)]

    def filling(
        parts: list[tuple[list[int], Sequence[int]]], last: bool
    ) -> Callable[[Answers], Any]:
        def fill(answers: Answers) -> Any:
            for (positions, senders), answer in zip(parts, answers, strict=True):
                for row, sender in zip(rows, senders, strict=True):
                    for position, value in zip(positions, answer[sender], strict=True):
                        row[position] = value
            return finish(rows) if last else None

        return fill

    futures = []
    for controller, its_steps in steps.items():
        futures.append(controller.future(filling(wanted[controller], len(steps) == 1)))
        submit(controller, its_steps, futures[-1])
    return futures[0] if len(futures) == 1 else combine(futures, lambda _: finish(rows))
