"""Draws how the parts of a split tensor tile the whole."""

from __future__ import annotations

import itertools

from amonarch.handles.place import Signature
from amonarch.handles.spread import Split
from amonarch.movement.fetch import region_of
from amonarch.notebook.markup import MUTED, Html, tag
from amonarch.protocol.geometry import coords_text

#: Of more rows or columns than this, the middle is left out.
_MOST = 8
_TILE = "border:1px solid rgba(128,128,128,.6);padding:8px 12px;text-align:center"
_EDGE = f"{MUTED};padding:2px 8px;text-align:center;background:none;font-weight:400"

Box = tuple[range, ...]


def region_text(region: Box) -> str:
    return f"[{', '.join(f'{rows.start}:{rows.stop}' for rows in region)}]"


class Tiling:
    """A grid with the last split dimension across and the others down. Dimension 0 is always down.

    Each tile names the coordinates of the ranks that hold it.
    """

    def __init__(self, signature: Signature) -> None:
        layout = signature.place.layout
        pairs = zip(layout.names, signature.spread, strict=True)
        splits = {name: r.dim for name, r in pairs if isinstance(r, Split)}
        dims = sorted(set(splits.values()))
        self._down, self._across = (dims, []) if dims == [0] else (dims[:-1], dims[-1:])
        self._tiles: dict[tuple[Box, Box], str] = {}
        for rank in layout.slice({name: 0 for name in layout.names if name not in splits}).ranks:
            region, coords = region_of(signature, rank), layout.coords(rank)
            row, column = (tuple(region[d] for d in side) for side in (self._down, self._across))
            if all((*row, *column)):
                self._tiles[row, column] = coords_text({name: coords[name] for name in splits})

    def _grid(self) -> list[list[str]]:
        """With a heading for each row and column."""
        rows, columns = (_abridged({key[side] for key in self._tiles}) for side in (0, 1))
        lines = [["", *(_heading(self._across, column) for column in columns)]]
        for row in rows:
            tiles = ("…" if row is None or c is None else self._tiles[row, c] for c in columns)
            lines.append([_heading(self._down, row), *tiles])
        return lines

    def text(self) -> list[str]:
        if not self._tiles:
            return []
        top, *rows = grid = self._grid()
        side, *widths = (max(map(len, column)) + 2 for column in zip(*grid, strict=True))
        side -= 1 + (not self._down)

        def rule(left: str, middle: str, right: str) -> str:
            return " " * side + left + middle.join("─" * width for width in widths) + right

        def line(cells: list[str], wall: str) -> str:
            tiles = itertools.starmap(str.center, zip(cells[1:], widths, strict=True))
            return f"{cells[0]:<{side}}{wall}{wall.join(tiles)}{wall}".rstrip()

        lines = [line(top, " ")] if self._across else []
        for at, row in enumerate(rows):
            lines += [rule(*("├┼┤" if at else "┌┬┐")), line(row, "│")]
        return [*lines, rule(*"└┴┘")]

    def html(self) -> Html:
        top, *rows = self._grid()
        lines = [[tag("th", text, style=_EDGE) for text in top]] if self._across else []
        for at, (heading, *tiles) in enumerate(rows):
            cells = [tag("th", heading, style=_EDGE)]
            for number, text in enumerate(tiles, at * len(tiles)):
                hue = 90 + (120 + 73 * number) % 190  # no red, which means NaN
                colour = "none" if text == "…" else f"hsla({hue},60%,55%,.25)"
                cells.append(tag("td", text, style=f"{_TILE};background:{colour}"))
            lines.append(cells)
        table = (tag("tr", *cells, style="background:none") for cells in lines)
        return tag("table", *table, style="border-collapse:collapse;margin:6px 0;font:inherit")


def _abridged(boxes: set[Box]) -> list[Box | None]:
    ordered: list[Box | None] = [*sorted(boxes, key=lambda box: [rows.start for rows in box])]
    return ordered if len(ordered) <= _MOST else [*ordered[: _MOST - 2], None, ordered[-1]]


def _heading(dims: list[int], box: Box | None) -> str:
    """As an index of the tensor."""
    if box is None or not dims:
        return ""
    spans = {dim: f"{rows.start}:{rows.stop}" for dim, rows in zip(dims, box, strict=True)}
    return f"[{', '.join(spans.get(dim, ':') for dim in range(dims[-1] + 1))}]"
