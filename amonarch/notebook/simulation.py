"""A simulator's report: its table, a timeline and a plot of memory."""

from __future__ import annotations

import math

import numpy

from amonarch.notebook.heatmap import Colour, png_uri
from amonarch.notebook.markup import ALARM, MUTED, Html, card, table, tag
from amonarch.simulator.api import Report, outcome_of
from amonarch.simulator.model.timing import Track
from amonarch.simulator.reports import table as words
from amonarch.simulator.reports.outcome import Cohort

_WIDTH = 560
_PLOT_HEIGHT = 36
_DRAWN_COHORTS = 8
_COLOURS = {"compute": (38, 104, 160), "communication": (240, 160, 50), "idle": (226, 229, 234)}
_MEMORY: Colour = (60, 170, 160)
_TOO_MUCH: Colour = (229, 56, 59)


def report_view(report: Report) -> str:
    outcome = outcome_of(report)
    cohorts = words.shown(outcome, _DRAWN_COHORTS)
    body: list[object] = [table(words.HEADER, words.rows(outcome))]
    # One table for all pictures, so that they share an axis of time.
    pictures: list[tuple[str, Html]] = []
    legend: list[object] = [f"0 to {words.seconds_text(report.time)}: "]
    if report.time:
        pictures += [
            (f"{cohort.label} · {stream}", _strip(cohort, track, report.time))
            for cohort in cohorts
            for stream, track in cohort.tracks.items()
        ]
        legend += [part for name, hue in _COLOURS.items() for part in (_swatch(hue), f" {name} ")]
    if report.peak_memory:
        pictures += [(f"{cohort.label} · memory", _plot(cohort, report)) for cohort in cohorts]
        legend += [_swatch(_MEMORY), f" memory, 0 to {words.bytes_text(report.peak_memory)} "]
        legend += [] if report.fits else [_swatch(_TOO_MUCH), " too much"]
    if pictures:
        body += [_heading("Timeline", *legend), table((), pictures)]
    if report.peak_memory:
        fullest = outcome.fullest
        body.append(_heading("At the peak", fullest.label))
        lines = [(size, where, tag("code", line)) for size, where, line in words.holders(fullest)]
        body.append(table((), lines))
    body += [tag("div", note, style=MUTED) for note in words.notes(outcome)]
    summary = words.summary(outcome)
    return card("Simulation", summary if report.fits else tag("span", summary, style=ALARM), *body)


def _heading(title: str, *note: object) -> Html:
    return tag("div", tag("b", title), " ", tag("span", *note, style=MUTED), style="margin-top:8px")


def _swatch(colour: Colour) -> Html:
    return tag("span", "■", style=f"color:rgb{colour}")


def _picture(pixels: list[list[Colour]], height: int, alt: str) -> Html:
    size = f"width:{_WIDTH}px;max-width:none;height:{height}px"
    return tag("img", src=png_uri(pixels), alt=alt, style=f"{size};display:block;margin:0")


def _strip(cohort: Cohort, track: Track, time: float) -> Html:
    """Each pixel mixes the colours of what the stream did in its share of the time."""
    edges, talks = numpy.linspace(0, time, _WIDTH + 1), cohort.communicates(track)
    corners = numpy.append(0.0, numpy.stack([track.start, track.end], 1))
    shares = []
    for chosen in (~talks, talks):
        seconds = (track.end - track.start) * chosen
        spent = numpy.append(0.0, numpy.stack([numpy.zeros_like(seconds), seconds], 1)).cumsum()
        shares.append(numpy.diff(numpy.interp(edges, corners, spent)) / numpy.diff(edges))
    shares.append(1 - sum(shares))
    mixed = numpy.stack(shares, 1) @ numpy.array(list(_COLOURS.values()))
    return _picture([mixed.round().clip(0, 255).astype(int).tolist()], 14, "timeline")


def _plot(cohort: Cohort, report: Report) -> Html:
    """Each column has the most that was held in its time, so no brief peak is lost."""
    changes = cohort.changes
    levels = numpy.append(0, changes.levels)
    # Where nothing takes time, the changes are spaced evenly.
    when = changes.time / report.time if report.time else numpy.linspace(0, 1, len(changes.time))
    column = numpy.minimum((when * _WIDTH).astype(int), _WIDTH - 1)
    most = levels[numpy.searchsorted(column, numpy.arange(_WIDTH))]
    numpy.maximum.at(most, column, levels[1:])
    peak, capacity = report.peak_memory, report.hardware.memory
    bars = [
        (math.ceil(level / peak * _PLOT_HEIGHT), _TOO_MUCH if level > capacity else _MEMORY)
        for level in most.tolist()
    ]
    pixels = [
        [colour if height > row else _COLOURS["idle"] for height, colour in bars]
        for row in reversed(range(_PLOT_HEIGHT))
    ]
    return _picture(pixels, _PLOT_HEIGHT, "memory over time")
