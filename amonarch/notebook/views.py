"""HTML views of meshes, tensors, futures and status. They use what the controller already knows."""

from __future__ import annotations

import math
import reprlib
from typing import Any

from amonarch.api.mesh import DeviceMesh
from amonarch.api.tensor import Tensor
from amonarch.controller.future import Future, unread_outcome
from amonarch.debugger.status import watch
from amonarch.debugger.status.survey import MeshStatus, RankStatus
from amonarch.errors import AmonarchError
from amonarch.handles.handle import meta_of, ref_of
from amonarch.handles.mesh import controller_of, layout_of
from amonarch.movement.traffic import Traffic, table_of
from amonarch.notebook.markup import ALARM, BOX, MUTED, Html, card, fields, grid, table, tag
from amonarch.notebook.simulation import report_view
from amonarch.notebook.status import status_view
from amonarch.protocol.geometry import coords_text
from amonarch.protocol.metadata import bytes_text
from amonarch.simulator.api import Report
from amonarch.torch_compat.task_modes import local

_DRAWN_RANKS = 64
_COLUMNS = 8
_brief = reprlib.Repr()
_brief.maxother = _brief.maxstring = 300


def attach() -> None:
    """Done from here, so that the engine's classes need know nothing of HTML."""
    views: dict[Any, object] = {
        DeviceMesh: mesh_view,
        Tensor: tensor_view,
        Future: future_view,
        Report: report_view,
        MeshStatus: status_view,
        Traffic: traffic_view,
        RankStatus: lambda rank: status_view([rank]),
    }
    for kind, view in views.items():
        kind._repr_html_ = view
    watch.formats["text/html"] = status_view


def mesh_view(mesh: DeviceMesh) -> str:
    layout, controller = layout_of(mesh), controller_of(mesh)

    def box(rank: int) -> Html:
        lost = [tag("span", " lost", style=ALARM)] if rank in controller.lost_ranks() else []
        where = tag("div", coords_text(layout.coords(rank)), style=MUTED)
        return tag("div", f"rank {rank}", *lost, where, style=BOX)

    count = len(layout.ranks)
    body = [grid(min((1, *layout.sizes)[-1], _COLUMNS), map(box, layout.ranks[:_DRAWN_RANKS]))]
    if count > _DRAWN_RANKS:
        body.append(tag("div", f"and {count - _DRAWN_RANKS} more", style=MUTED))
    if controller.closed is not None:
        body.append(tag("div", tag("span", "Closed: ", style=ALARM), controller.closed))
    ranks = f"{count} rank{'s' * (count != 1)} on {mesh.device}"
    return card("DeviceMesh", " · ".join(filter(None, (str(layout), ranks))), *body)


def tensor_view(tensor: Tensor) -> str:
    meta, storage = meta_of(tensor), ref_of(tensor).storage
    facts: dict[str, object] = {
        "mesh": tensor.mesh,
        "stream": tensor.stream.name,
        "each rank": f"{bytes_text(math.prod(meta.shape) * meta.dtype.itemsize)} on {meta.device}",
    }
    if tensor.sharding:
        facts["sharding"] = ", ".join(f"{name}={how}" for name, how in tensor.sharding.items())
    with local():
        if tensor.requires_grad:
            facts["grad"] = tensor.grad_fn.name() if tensor.grad_fn else "required"
    if storage is not None and storage.dropped:
        values = tag("span", "dropped", style=ALARM)
    elif controller_of(tensor.mesh).closed is not None:
        values = tag("span", "gone with the closed mesh", style=ALARM)
    else:
        values = tag("span", "see ", tag("code", "await amonarch.show(...)"))
    return card("Tensor", f"{tuple(tensor.shape)} {meta.dtype}", fields(facts | {"values": values}))


def future_view(future: Future[object]) -> str:
    # Not `result()`, even when done: that may issue work, and counts a failure as seen.
    if future.cancelled():
        return card("Future", "cancelled")
    if not future.done():
        return card("Future", "pending when shown; await it for the result")
    if (unread := unread_outcome(future)) is not None:
        if isinstance(unread[0], AmonarchError) or getattr(unread[0], "failure", None):
            return card("Future", tag("span", "failed; await it for the error", style=ALARM))
        return card("Future", "finished; await it for the outcome")
    if (error := future.exception()) is not None:
        summary = f"{type(error).__name__}: {error}".partition("\n")[0]
        return card("Future", tag("span", "failed", style=ALARM), tag("div", summary))
    return card("Future", "done", tag("pre", _brief.repr(future.result()), style="margin:4px 0 0"))


def traffic_view(traffic: Traffic) -> str:
    header, *rows = table_of(traffic)
    return card("Traffic", "by source line", table(header, rows))
