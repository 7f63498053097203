"""The HTML of a status, for `mesh.status()` and for each picture of `mesh.watch()`."""

from __future__ import annotations

from collections.abc import Sequence

from amonarch.debugger.status.sheet import BARS, MARKS, Sheet, sheet_of
from amonarch.debugger.status.survey import RankStatus
from amonarch.notebook.markup import ALARM, MUTED, Html, card, table, tag

_GREEN = "46,160,67"
_COLOURS = {
    **dict.fromkeys(("lost", "silent", "failed"), "#e5383b"),
    **{"paused": "#a35cf0", "waiting": "#c98500", "busy": f"rgb({_GREEN})", "idle": "#888"},
}
_TILE = "width:15px;height:15px;border-radius:2px;font:bold 10px/15px sans-serif;text-align:center"


def status_view(status: Sequence[RankStatus], caption: str = "") -> str:
    sheet = sheet_of(status)
    # These would crowd out the line, which matters more here.
    spared = {"process", "tensors"} if len(status) > 1 else ()
    names = [name for name in sheet.header if name not in spared]
    rows = ([_cell(name, row[sheet.header.index(name)]) for name in names] for row in sheet.rows)
    notes = [tag("div", tag("span", f"{who}: ", style=ALARM), what) for who, what in sheet.notes]
    subtitle = " · ".join(filter(None, (sheet.summary, caption)))
    return card(
        "Status", subtitle, table(names, rows), *([_map(sheet)] if sheet.tiles else []), *notes
    )


def _cell(name: str, text: str) -> object:
    if name == "history":
        return _bars(text)
    style = f"color:{_COLOURS[text]};font-weight:600" if name == "state" else "white-space:nowrap"
    return tag("span", text, style=style)  # a cell that wrapped would make the rows jump


def _bars(history: str) -> Html:
    """Drawn, since the widths of block characters differ from font to font."""
    heights = (1 + 2 * BARS.index(bar) for bar in history)
    bars = (tag("div", style=f"width:3px;height:{h}px;background:#2f81f7") for h in heights)
    return tag("div", *bars, style="display:flex;align-items:flex-end;gap:1px;height:16px")


def _map(sheet: Sheet) -> Html:
    def tile(rank: int, state: str, busy: float) -> Html:
        colour = f"rgba({_GREEN},{0.2 + 0.8 * busy:.2f})" if state == "busy" else _COLOURS[state]
        colour = "rgba(128,128,128,.25)" if state == "idle" else colour
        words = f"rank {rank}: {state}, {busy:.0%} busy"
        return tag("div", MARKS.get(state, ""), title=words, style=f"{_TILE};background:{colour}")

    grid = "display:grid;grid-template-columns:repeat(32,15px);gap:2px;margin:8px 0 2px;color:#fff"
    legend = tag("div", "One square a rank, 32 to a row. Point at one for its state.", style=MUTED)
    return tag("div", tag("div", *(tile(*each) for each in sheet.tiles), style=grid), legend)
