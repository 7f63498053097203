"""`show`: each rank's shard of a tensor, side by side."""

from __future__ import annotations

import cmd
import shutil
import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from amonarch.api.stream import Stream
from amonarch.controller.future import Future, combine
from amonarch.debugger.attention import running_shell
from amonarch.functions.remote import prepare_call
from amonarch.handles.handle import Handle, place_of, ref_of
from amonarch.handles.issue import check_access
from amonarch.handles.selections import Selection, flatten
from amonarch.handles.spread import Split
from amonarch.movement.fetch import presentable, region_of
from amonarch.movement.parts import coordinate, part_of, spread_text
from amonarch.notebook import heatmap
from amonarch.notebook.markup import ALARM, BOX, MUTED, Html, card, fields, grid, tag
from amonarch.notebook.statistics import Shard, measure, measure_part
from amonarch.notebook.tiling import Tiling, region_text
from amonarch.protocol.geometry import coords_text

_DRAWN = 32
_COLUMNS = 4
_STATISTICS = ("min", "max", "mean", "std")
_FACTS = len(_STATISTICS) + 2
_PIXELS = "image-rendering:pixelated;margin:0"


def show(
    tensor: torch.Tensor | Selection,
    shard: Mapping[str, int | slice] | None = None,
    /,
    **coords: int | slice,
) -> Future[Shards]:
    """When awaited, displays each rank's statistics and heat map, and returns them. At a debugger's
    prompt, it displays at once. Coordinates narrow the mesh.

    At most 32 ranks are drawn, those with NaN or infinity first, on one colour scale. Complex
    numbers count by their magnitude. Of a global tensor, it also draws how the parts tile the
    whole.
    """
    leaves, layouts, _ = flatten(tensor) if isinstance(tensor, Handle | Selection) else ([], [], 0)
    if len(leaves) != 1 or layouts[0] is None or not isinstance(leaves[0], Handle):
        raise TypeError(
            f"show() takes one remote tensor, not {type(tensor).__module__}."
            f"{type(tensor).__name__}; await a Future first, and upload a local tensor with "
            "distribute()"
        )
    handle, layout = leaves[0], layouts[0].slice({**(shard or {}), **coords})
    place, title = place_of(handle), f"{tuple(handle.shape)} {handle.dtype}"
    # Looking at a tensor must not change the random numbers that the program goes on to draw.
    with Stream(place.stream_name).activate(), torch.no_grad(), torch.random.fork_rng(devices=()):
        check_access([handle], ["the tensor"])
        (handle,) = presentable([handle])
        signature, regions, tiling = ref_of(handle).signature, {}, None
        if any(isinstance(relation, Split) for relation in signature.spread):
            regions = {rank: region_of(signature, rank) for rank in place.layout.ranks}
            shapes = {at: [*map(len, region)] for at, region in enumerate(regions.values())}
            shapes = {at: s for at, s in shapes.items() if tuple(s) != signature.meta.shape}
            rank = coordinate(place, place.layout, place.layout.names)
            call = prepare_call(measure_part, part_of(handle), shapes, rank)
            title, tiling = f"{title} {spread_text(signature)},", Tiling(signature)
        else:
            call = prepare_call(measure, handle)
        measured = call.by_value(layout)

    def finish(_: object) -> Shards:
        ranks = zip(layout.ranks, measured.result(), strict=True)
        found = [Shard(r, place.layout.coords(r), **m, region=regions.get(r)) for r, m in ranks]
        shards = Shards(title, found, tiling)
        shards._display()
        return shards

    shown = combine([measured], finish)
    if _at_a_debuggers_prompt():
        shown.result()
    return shown


def _at_a_debuggers_prompt() -> bool:
    """That of pdb or one built on it, or an editor's debug console."""
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(
        frame.f_code is cmd.Cmd.cmdloop.__code__
        or frame.f_code.co_filename.endswith("pydevd_vars.py")
        for frame in callers
    )


class Shards(Sequence[Shard]):
    """What `show` found, in rank order."""

    def __init__(self, title: str, shards: list[Shard], tiling: Tiling | None = None) -> None:
        self._tiling = tiling
        self._title = title
        self._shards = shards
        # When there are too many to draw, those with NaNs or infinities go first.
        chosen = sorted(range(len(shards)), key=lambda at: not (shards[at].nans or shards[at].infs))
        self._drawn = [shards[at] for at in sorted(chosen[:_DRAWN])]
        self._scale = heatmap.Scale(shard.cells for shard in self._drawn)
        self._shown_in_cell: int | None = None

    def __len__(self) -> int:
        return len(self._shards)

    def __getitem__(self, index: Any) -> Any:
        return self._shards[index]

    def _display(self) -> None:
        if (shell := running_shell()) is None:
            print(self)
            return
        self._shown_in_cell = shell.execution_count
        shell.display_pub.publish({"text/plain": repr(self), "text/html": self._repr_html_()})

    def _ipython_display_(self) -> None:
        # As the value of the cell that has just displayed it, it would appear twice.
        if (shell := running_shell()) is None or shell.execution_count != self._shown_in_cell:
            self._display()

    def _summary(self) -> str:
        parts = [f"{self._title} on {len(self)} rank{'s' * (len(self) != 1)}"]
        if bad := sum(bool(shard.nans or shard.infs) for shard in self):
            parts.append(f"{bad} with NaN or infinite values")
        if len(self._drawn) < len(self):
            parts.append(f"{len(self._drawn)} drawn (give coordinates to see others)")
        return ", ".join(parts)

    def __repr__(self) -> str:
        panels = [self._text_panel(shard) for shard in self._drawn]
        width = max(len(line) for panel in panels for line in panel) + 3
        across = max(1, shutil.get_terminal_size().columns // width)
        lines = [self._summary(), *(["", *self._tiling.text()] if self._tiling else [])]
        height = max(map(len, panels))  # an uneven split's pictures differ in size
        panels = [[*p[:-_FACTS], *[""] * (height - len(p)), *p[-_FACTS:]] for p in panels]
        for start in range(0, len(panels), across):
            rows = zip(*panels[start : start + across], strict=True)
            lines += ["", *("".join(text.ljust(width) for text in row).rstrip() for row in rows)]
        lines += ["", self._scale.text_legend()]
        for shard in filter(lambda shard: shard.values, self._drawn):
            lines.append(
                f"{_name(shard)}: {shard.values}".replace("\n", "\n  " + " " * len(_name(shard)))
            )
        return "\n".join(lines)

    def _text_panel(self, shard: Shard) -> list[str]:
        numbers = _numbers(shard) | {"NaN": f"{shard.nans:,}", "inf": f"{shard.infs:,}"}
        facts = [f"{name:<5}{text}" for name, text in numbers.items()]
        where = [] if shard.region is None else [region_text(shard.region)]
        return [_name(shard), *where, *self._scale.text(shard.cells), *facts]

    def _repr_html_(self) -> str:
        panels = grid(min(_COLUMNS, len(self)), map(self._html_panel, self._drawn))
        legend = tag(
            "div",
            *(f"{self._scale.low:.4g}", _swatch(heatmap.ramp_picture(), 96)),
            f"{self._scale.high:.4g} (block means) ",
            *(_swatch(heatmap.png_uri([[heatmap.NAN]]), 10), "NaN "),
            *(_swatch(heatmap.png_uri([[heatmap.INF]]), 10), "infinite"),
        )
        tiling = [self._tiling.html()] if self._tiling else []
        return card("Shards", self._summary(), *tiling, panels, legend)

    def _html_panel(self, shard: Shard) -> Html:
        counts = {
            name: tag("span", f"{count:,}", style=ALARM if count else MUTED)
            for name, count in (("NaN", shard.nans), ("inf", shard.infs))
        }
        parts = [tag("b", _name(shard))]
        if shard.region is not None:
            parts.append(tag("div", region_text(shard.region), style=MUTED))
        if shard.cells:
            height = min(128, max(24, 128 * len(shard.cells) // len(shard.cells[0])))
            style = f"{_PIXELS};display:block;margin-top:4px;width:128px;height:{height}px"
            parts.append(tag("img", src=self._scale.picture(shard.cells), alt="", style=style))
        if shard.values:
            parts.append(tag("pre", shard.values, style="margin:4px 0 0"))
        border = ";border-color:#e5383b" if shard.nans or shard.infs else ""
        return tag("div", *parts, fields({**_numbers(shard), **counts}), style=BOX + border)


def _name(shard: Shard) -> str:
    return coords_text(shard.coords) or f"rank {shard.rank}"


def _numbers(shard: Shard) -> dict[str, str]:
    values = {name: getattr(shard, name) for name in _STATISTICS}
    return {name: "-" if value is None else f"{value:.4g}" for name, value in values.items()}


def _swatch(picture: str, width: int) -> Html:
    style = f"display:inline;width:{width}px;height:10px;margin:0 5px;vertical-align:baseline"
    return tag("img", src=picture, alt="", style=style)
