"""HTML in which any string is text, unless it is marked as `Html`.

Styles are inline and colours translucent, to suit light and dark themes and to touch nothing else.
"""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

MUTED = "opacity:.7"
ALARM = "color:#e5383b;font-weight:600"
BOX = "border:1px solid rgba(128,128,128,.4);border-radius:6px;padding:6px 10px"
_FONT = "font:13px/1.45 system-ui,sans-serif"
_CELL = "padding:2px 14px 2px 0;text-align:left;vertical-align:top;background:none"


class Html(str):
    """Markup that is safe as it stands."""


def tag(name: str, *children: object, **attributes: str) -> Html:
    inside = "".join(c if isinstance(c, Html) else html.escape(str(c)) for c in children)
    written = "".join(f' {key}="{html.escape(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{written}>" + ("" if name == "img" else f"{inside}</{name}>"))


def card(title: str, subtitle: object, *body: object) -> Html:
    heading = tag("div", tag("b", title), " ", tag("span", subtitle, style=MUTED))
    style = f"{BOX};{_FONT};display:inline-block;max-width:100%;box-sizing:border-box;overflow:auto"
    # The classes keep MathJax from reading users' dollar signs as mathematics.
    return tag("div", heading, *body, style=style, **{"class": "tex2jax_ignore mathjax_ignore"})


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    def row(name: str, cells: Sequence[object]) -> Html:
        return tag("tr", *(tag(name, cell, style=_CELL) for cell in cells), style="background:none")

    lines = [row("th", header)] if header else []
    lines += [row("td", cells) for cells in rows]
    return tag("table", *lines, style="border-collapse:collapse;margin:4px 0 0;font:inherit")


def fields(values: dict[str, object]) -> Html:
    return table((), [(tag("span", name, style=MUTED), value) for name, value in values.items()])


def grid(columns: int, items: Iterable[Html]) -> Html:
    layout = f"display:grid;grid-template-columns:repeat({columns},max-content)"
    return tag("div", *items, style=f"{layout};gap:6px;margin:6px 0 4px")
