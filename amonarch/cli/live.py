"""Draws `amonarch status --watch`."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from amonarch.debugger.rendezvous import JsonSocket
from amonarch.debugger.status.sheet import Sheet, as_text, mark

_STYLES = {
    **dict.fromkeys(("lost", "silent", "failed"), "bold red"),
    **{"paused": "bold magenta", "waiting": "yellow", "busy": "green", "idle": "dim"},
}
#: A narrow terminal does without these, from first to last.
_OPTIONAL = ("process", "tensors", "coords")
_SHORT_HISTORY = 8
#: With less, what a rank is running gets a line of its own.
_LEAST_ROOM = 20


def follow(title: str, wire: JsonSocket) -> None:
    """Until the mesh closes. A file or a pipe gets one plain table after another."""
    console = Console()
    if not console.is_terminal:
        for sheet in _sheets(wire):
            print(f"{title}: {sheet.summary}\n{as_text(sheet)}\n", flush=True)
        return
    with Live(console=console, auto_refresh=False, vertical_overflow="ellipsis") as live:
        for sheet in _sheets(wire):
            live.update(draw(title, sheet, console.width), refresh=True)


def _sheets(wire: JsonSocket) -> Iterator[Sheet]:
    while "sheet" in (message := wire.receive() or {}):
        yield Sheet(*message["sheet"])


def draw(title: str, sheet: Sheet, width: int) -> RenderableType:
    """Every string goes in as a `Text`, since rich would read markup in a plain one."""
    columns = {name: [name, *(r[at] for r in sheet.rows)] for at, name in enumerate(sheet.header)}
    running = columns.pop("running", [""] * (1 + len(sheet.rows)))

    def room() -> int:
        return width - sum(max(map(len, cells)) + 2 for cells in columns.values())

    for name in _OPTIONAL:
        if room() < max(map(len, running)):
            columns.pop(name, None)
    if "history" in columns and room() < max(map(len, running)):
        columns["history"] = [cell[-_SHORT_HISTORY:] for cell in columns["history"]]
    if room() < -2:
        columns.pop("history", None)
    rows, spare = [], room()
    widths = {name: max(map(len, cells)) for name, cells in columns.items()}
    for at, doing in enumerate(running):
        styles = {"state": _STYLES[columns["state"][at]], "history": "cyan"} if at else {}
        row = Text(style="" if at else "bold", no_wrap=True, overflow="ellipsis")
        for name, cells in columns.items():
            row.append(cells[at].ljust(widths[name] + 2), styles.get(name))
        if spare >= min(_LEAST_ROOM, max(map(len, running))):
            rows.append(row.append(doing))
        else:
            row.rstrip()
            rows += [row, Text(f"  {doing}", "dim")] if at and doing else [row]
    heading = Text.assemble((sheet.summary, "bold"), "  ", (title, "dim"), no_wrap=True)
    notes = [Text.assemble((f"{who}: ", _STYLES["failed"]), what) for who, what in sheet.notes]
    return Group(heading, *rows, *_map(sheet, 64 if width >= 70 else 32), *notes)


def _map(sheet: Sheet, across: int) -> Iterator[Text]:
    for start in range(0, len(sheet.tiles), across):
        tiles = sheet.tiles[start : start + across]
        marks = ((mark(state, busy), _STYLES[state]) for _, state, busy in tiles)
        yield Text.assemble((f"{tiles[0][0]:>4} ", "dim"), *marks)
