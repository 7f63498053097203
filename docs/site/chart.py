"""Draws `docs/benchmarks.svg` from the table of results in `docs/benchmarks.md`.

Given a file with the output of `make bench`, it first puts that run's table on the page.
"""

import math
import re
import sys
from fractions import Fraction
from html import escape
from pathlib import Path

PAGE = Path(__file__).parents[1] / "benchmarks.md"
CHART = PAGE.with_suffix(".svg")
TABLE = re.compile(r"^\| Work \| amonarch \|.*\n(?:\|.*\n)+", re.MULTILINE)
#: The other rows compare amonarch with itself, or with a bound.
PEERS = re.compile("Monarch|local torch|torch RPC|DDP|FSDP2|DTensor|gloo|torchrun")
ROW, LABELS, BARS, MARGIN = 22, 540, 260, 90


def results(page):
    """The work, the peer and amonarch's figure over the peer's, for each row that has both."""
    for row in TABLE.search(page)[0].replace("`", "").splitlines()[2:]:
        work, _, peer, _, ratio = (cell.strip() for cell in row.split("|")[1:6])
        if ratio and PEERS.search(peer):
            yield work, peer, float(Fraction(ratio))


def draw(rows):
    logs = [0, *(math.log(ratio) for *_, ratio in rows)]
    scale = BARS / (max(logs) - min(logs))
    even, width, height = LABELS - min(logs) * scale, LABELS + BARS + MARGIN, ROW * (len(rows) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{even - 6:.0f}" y="16" text-anchor="end">amonarch takes less</text>',
        f'<text x="{even + 6:.0f}" y="16">amonarch takes more</text>',
    ]
    for number, (work, peer, ratio) in enumerate(rows, start=1):
        y, length = ROW * number + 20, math.log(ratio) * scale
        colour = "#2a7ab0" if ratio <= 1 else "#d9822b"
        label = f"{ratio:.3g}" if ratio > 0.1 else f"1/{1 / ratio:.0f}"
        parts += [
            f'<text x="{LABELS - 10}" y="{y}" text-anchor="end">{escape(work)}, against '
            f'<tspan font-weight="bold">{escape(peer)}</tspan></text>',
            f'<rect x="{even + min(length, 0):.1f}" y="{y - 12}" width="{abs(length):.1f}" '
            f'height="15" fill="{colour}"/>',
            f'<text x="{even + max(length, 0) + 6:.0f}" y="{y}">{label}</text>',
        ]
    parts.append(f'<path d="M{even:.1f} 4V{height - 12}" stroke="#555"/>\n</svg>\n')
    return "\n".join(parts)


if __name__ == "__main__":
    page = PAGE.read_text()
    if sys.argv[1:]:
        if not (table := TABLE.search(Path(sys.argv[1]).read_text())):
            sys.exit(f"{sys.argv[1]} has no table from `make bench`")
        page = TABLE.sub(lambda _: table[0], page, count=1)
        PAGE.write_text(page)
    CHART.write_text(draw(list(results(page))))
