"""The status as cells of text, which a notebook, a terminal and `print` each draw in their way."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from amonarch.controller.merging import runs_text
from amonarch.debugger.status.facts import RankFacts
from amonarch.protocol.geometry import coords_text
from amonarch.protocol.metadata import bytes_text

#: More ranks than this are drawn as a map, and share a row with those that are like them.
LISTED_RANKS = 16
BARS = "▁▂▃▄▅▆▇█"
#: What needs a person's attention comes first.
STATES = ("lost", "silent", "paused", "waiting", "busy", "idle")
#: On the map, in place of a bar.
MARKS = {"lost": "X", "silent": "?", "paused": "P", "failed": "!"}

_HISTORY = 20
_ROWS_FOR_A_STATE = 4
_NOTES = 6
_LONGEST_RANKS = 14
_LONGEST_TEXT = 300
_BANDS = 4
_STREAMS = 3


class Sheet(NamedTuple):
    """Plain data, which survives JSON. A tile of the map has a rank, a state and a busy share."""

    summary: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    tiles: Sequence[tuple[int, str, float]]
    notes: Sequence[tuple[str, str]]


def sheet_of(ranks: Sequence[RankFacts], every_rank: bool = False) -> Sheet:
    is_listed = every_rank or len(ranks) <= LISTED_RANKS
    rows = [_row(group) for group in ([[r] for r in ranks] if is_listed else _alike(ranks))]
    header = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    counts = collections.Counter[str](rank.state for rank in ranks)
    tiles = [(r.rank, "failed" if _shows_failure(r) else r.state, r.busy) for r in ranks]
    summary = ", ".join(f"{counts[state]} {state}" for state in STATES if state in counts)
    if capacity := min(filter(None, (rank.device_capacity for rank in ranks)), default=0):
        summary += f", on devices of {bytes_text(capacity)}"
    return Sheet(
        summary,
        header,
        [[_printable(row[name]) for name in header] for row in rows],
        [] if is_listed else tiles,
        _notes(ranks),
    )


def as_text(sheet: Sheet) -> str:
    rows = [sheet.header, *sheet.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    for start in range(0, len(sheet.tiles), 64):
        tiles = sheet.tiles[start : start + 64]
        lines.append(f"{tiles[0][0]:>4} " + "".join(mark(state, busy) for _, state, busy in tiles))
    return "\n".join(lines + [f"{who}: {what}" for who, what in sheet.notes])


def mark(state: str, busy: float) -> str:
    return MARKS.get(state) or _bar(busy)


def _bar(share: float) -> str:
    return BARS[round(share * (len(BARS) - 1))]


def _shows_failure(rank: RankFacts) -> bool:
    return rank.failure is not None and rank.state not in MARKS


def _alike(ranks: Sequence[RankFacts]) -> list[list[RankFacts]]:
    """Ranks that stand still are told apart by their line, and working ones by their load."""
    groups: dict[str, dict[object, list[RankFacts]]] = {state: {} for state in STATES}
    for rank in ranks:
        key = min(int(rank.busy * _BANDS), _BANDS - 1) if rank.state == "busy" else rank.line
        groups[rank.state].setdefault(key, []).append(rank)
    rows = []
    for by_key in groups.values():
        kinds = sorted(by_key.values(), key=len)  # the odd ones keep their own rows
        rows += kinds[: _ROWS_FOR_A_STATE - 1]
        if rest := [rank for kind in kinds[_ROWS_FOR_A_STATE - 1 :] for rank in kind]:
            rows.append(sorted(rest, key=lambda rank: rank.rank))
    return rows


def _row(group: Sequence[RankFacts]) -> dict[str, str]:
    first, is_one = group[0], len(group) == 1
    live = [rank for rank in group if rank.state not in ("lost", "silent")]

    def span(values: Sequence[float | None], text: Callable[[float], str]) -> str:
        if not (known := [value for value in values if value is not None]):
            return ""
        low, high = text(min(known)), text(max(known))
        if low == high:
            return high
        unit = high.lstrip("0123456789.")
        return f"{low.removesuffix(unit)}-{high}"

    recent = zip(*(rank.history[: -_HISTORY - 1 : -1] for rank in live), strict=False)
    doing = collections.Counter(map(_doing, live)).most_common(2)
    return {
        "rank": _ranks_text(group),
        "coords": coords_text(first.coords) if is_one else f"{len(group)} ranks",
        "state": first.state,
        "busy": span([rank.busy for rank in live], "{:.0%}".format),
        "history": "".join(_bar(statistics.fmean(second)) for second in recent)[::-1],
        "cmd/s": span([rank.commands_per_second for rank in live], _count),
        "queued": span([rank.queued for rank in live], _count),
        "memory": span([rank.process_bytes or None for rank in live], bytes_text),
        "device": span([rank.device_bytes for rank in live], bytes_text),
        "tensors": span([rank.tensor_bytes for rank in live], bytes_text),
        "process": f"{first.host} {first.pid}" if is_one and live else "",
        "running": doing[0][0] + " and others" * (len(doing) > 1 and bool(doing[0][0]))
        if doing
        else "",
    }


def _doing(rank: RankFacts) -> str:
    """A stream such as `main.gather` works for `main`, and adds little while that is running."""
    own = [stream for stream in rank.running if stream.rpartition(".")[0] not in rank.running]
    names = [f"{stream}: {rank.running[stream]}" for stream in own]
    more = [f"{len(names) - _STREAMS} more"] if len(names) > _STREAMS else []
    return " · ".join(filter(None, (rank.line, ", ".join(names[:_STREAMS] + more))))


def _count(number: float) -> str:
    return f"{number:.0f}" if number < 9999.5 else f"{number / 1000:.0f}k"


def _ranks_text(group: Sequence[RankFacts]) -> str:
    text = runs_text(sorted(rank.rank for rank in group))
    return text if len(text) <= _LONGEST_RANKS else text[:_LONGEST_RANKS].rpartition(",")[0] + ",…"


def _notes(ranks: Sequence[RankFacts]) -> list[tuple[str, str]]:
    """Ranks with one cause share a note, which has the age of the first one's."""
    groups: dict[tuple[str, str], list[RankFacts]] = {}
    for kind in ("loss", "failure"):
        for rank in ranks:
            if text := rank[kind]:
                groups.setdefault((kind, text.rpartition(", ")[0]), []).append(rank)
    notes = []
    for (kind, _), group in groups.items():
        who = f"rank{'s' * (len(group) > 1)} {_ranks_text(group)}"
        notes.append(
            (f"{who} {'lost' if kind == 'loss' else 'failed'}", _printable(group[0][kind]))
        )
    if len(notes) > _NOTES:
        notes[_NOTES - 1 :] = [("others", f"{len(notes) - _NOTES + 1} more failures and losses")]
    return notes


def _printable(text: str) -> str:
    """Users' words may hold a terminal's escape codes."""
    text = text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 80]}…{text[-80:]}"
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)
