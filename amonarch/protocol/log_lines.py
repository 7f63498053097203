"""A log record as one line of a worker's stderr.

There it keeps its order among other lines, obeys the same limits, and survives a crash.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

_LINE = re.compile(r"\x1e(\d{1,9}):([^:\n]*):(.*)\n?")


class LogLine(NamedTuple):
    level: int
    logger: str
    message: str

    def encode(self) -> str:
        text = f"\x1e{self.level}:{self.logger.replace(':', '.')}:{self.message}"
        return text.replace("\n", "\v").replace("\r", "")

    @classmethod
    def decode(cls, line: str) -> LogLine | None:
        found = _LINE.fullmatch(line)
        return found and cls(int(found[1]), found[2], found[3].replace("\v", "\n"))


def keep_records(text: str, wanted: Callable[[int, str], bool]) -> str:
    """`text` without the records whose level and logger are not `wanted`."""
    return _LINE.sub(lambda found: found[0] if wanted(int(found[1]), found[2]) else "", text)
