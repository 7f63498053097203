"""Draws a grid of numbers, as a picture or as text."""

from __future__ import annotations

import base64
import math
import struct
import zlib
from collections.abc import Iterable

Cells = list[list[float]]
Colour = tuple[int, ...]

NAN: Colour = (229, 56, 59)
INF: Colour = (255, 122, 245)
_RAMP = ((24, 32, 84), (38, 104, 160), (60, 170, 160), (170, 220, 130), (250, 246, 190))
_SHADES = ".:-=+*#%@"
_TEXT_ROWS = 8


class Scale:
    """One range of colours for several grids, so that they can be compared."""

    def __init__(self, grids: Iterable[Cells]) -> None:
        finite = [x for cells in grids for row in cells for x in row if math.isfinite(x)]
        self.low, self.high = min(finite, default=0.0), max(finite, default=0.0)

    def picture(self, cells: Cells) -> str:
        return png_uri([[self._colour(value) for value in row] for row in cells])

    def text(self, cells: Cells) -> list[str]:
        """Rows are folded together, without hiding a NaN or an infinity."""
        step = max(1, math.ceil(len(cells) / _TEXT_ROWS))
        bands = [cells[start : start + step] for start in range(0, len(cells), step)]
        return [
            "".join(self._shade(sum(x / len(band) for x in xs)) for xs in zip(*band, strict=True))
            for band in bands
        ]

    def _fraction(self, value: float) -> float:
        span = self.high / 2 - self.low / 2  # halved, so that it cannot overflow
        return min(1, max(0, (value / 2 - self.low / 2) / span)) if span else 0.5

    def _colour(self, value: float) -> Colour:
        if not math.isfinite(value):
            return NAN if math.isnan(value) else INF
        return _ramp(self._fraction(value))

    def _shade(self, value: float) -> str:
        if not math.isfinite(value):
            return "N" if math.isnan(value) else "I"
        return _SHADES[round(self._fraction(value) * (len(_SHADES) - 1))]

    def text_legend(self) -> str:
        return f"{self.low:.4g} {_SHADES} {self.high:.4g}, N is NaN, I is infinite"


def ramp_picture() -> str:
    return png_uri([[_ramp(step / 31) for step in range(32)]])


def _ramp(fraction: float) -> Colour:
    position = fraction * (len(_RAMP) - 1)
    below = min(int(position), len(_RAMP) - 2)
    pairs = zip(_RAMP[below], _RAMP[below + 1], strict=True)
    return tuple(round(low + (high - low) * (position - below)) for low, high in pairs)


def png_uri(pixels: list[list[Colour]]) -> str:
    """A picture rather than a table or SVG: it is small, and notebooks' sanitisers let it pass."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        body = kind + data
        return struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", len(pixels[0]), len(pixels), 8, 2, 0, 0, 0)
    lines = b"".join(b"\0" + b"".join(map(bytes, row)) for row in pixels)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + chunks).decode()
