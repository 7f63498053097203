"""`mesh.traffic()`: the collectives and sends that a block issues."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from amonarch.controller.backend import Backend
from amonarch.controller.outbox import Entry
from amonarch.controller.sites import Site, caller, origin_of, short_line
from amonarch.handles.capture import open_capture
from amonarch.handles.mesh import Mesh, controller_of, layout_of
from amonarch.protocol.commands import Reduce, Send

_KINDS = {
    (False, False): "all_reduce",
    (False, True): "reduce_scatter",
    (True, False): "all_gather",
    (True, True): "all_to_all",
}


@dataclass(frozen=True)
class Communication:
    """One collective or send.

    Attributes:
        kind: "all_reduce", "all_gather", "reduce_scatter", "all_to_all" or "send".
        dims: The mesh dimensions that a collective spans, or all those of a send's target.
        nbytes: What each rank puts in, padding included.
        filename: The file of your program that issued it.
        lineno: The line in that file.
    """

    kind: str
    dims: tuple[str, ...]
    nbytes: int
    filename: str
    lineno: int


class Traffic(list[Communication]):
    """What `mesh.traffic()` gives: a list of `Communication`, in the order of issue. It prints as a
    table by source line.
    """

    def __repr__(self) -> str:
        rows = table_of(self)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        line = "  ".join(f"{{:{side}{n}}}" for side, n in zip("<<<>>", widths, strict=True))
        return "\n".join(line.format(*row) for row in rows)


def table_of(traffic: Traffic) -> list[tuple[str, ...]]:
    """The table's heading, and a row for each line, kind and dimensions."""
    counts, nbytes = (Counter[tuple[str, int, str, tuple[str, ...]]]() for _ in range(2))
    for item in traffic:
        key = item.filename, item.lineno, item.kind, item.dims
        counts[key] += 1
        nbytes[key] += item.nbytes
    rows: list[tuple[str, ...]] = [("line", "kind", "dims", "count", "bytes")]
    for key in sorted(counts):
        where = short_line(*key[:2])
        rows.append((where, key[2], ",".join(key[3]), f"{counts[key]:,}", f"{nbytes[key]:,}"))
    return [*rows, ("total", "", "", f"{len(traffic):,}", f"{nbytes.total():,}")]


class _TrafficWatch:
    """A child task may inherit it, and outlive its block."""

    def __init__(self, mesh: Mesh) -> None:
        self.controller: Backend | None = controller_of(mesh)
        self.ranks, self.traffic = set(layout_of(mesh).ranks), Traffic()


_watches = ContextVar[tuple[_TrafficWatch, ...]]("amonarch.traffic", default=())


@contextlib.contextmanager
def watching(mesh: Mesh) -> Iterator[Traffic]:
    watch = _TrafficWatch(mesh)
    _watches.set((*_watches.get(), watch))
    try:
        yield watch.traffic
    finally:
        watch.controller = None
        _watches.set(tuple(other for other in _watches.get() if other.controller is not None))


def note_traffic(controller: Backend, command: Reduce | Send) -> None:
    """What is being recorded counts when it is replayed."""
    if _watches.get() and not ((capture := open_capture()) and capture.recording):
        _note(controller, command, caller())


def note_replay(controller: Backend, entries: Iterable[Entry]) -> None:
    for entry in entries if _watches.get() else ():
        if isinstance(entry.command, Reduce | Send):
            _note(controller, entry.command, entry.site)


def _note(controller: Backend, command: Reduce | Send, site: Site) -> None:
    if isinstance(command, Send):
        source, target = command.route.source, command.route.target
        kind, dims, ranks = "send", target.names, [*source.ranks, *target.ranks]
    else:
        kind = _KINDS[command.reduction == "stack", command.scatter]
        dims, ranks = command.dims, [*command.layout.ranks]
    nbytes = sum(meta.nbytes for meta in command.metas)
    for watch in _watches.get():
        if watch.controller is controller and not watch.ranks.isdisjoint(ranks):
            watch.traffic.append(Communication(kind, dims, nbytes, *origin_of(site)[:2]))
