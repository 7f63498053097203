"""What is known of a rank at one moment."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

State = Literal["idle", "busy", "waiting", "paused", "silent", "lost"]


@dataclasses.dataclass(frozen=True)
class RankFacts:
    """The fields of `RankStatus`, which adds the way that it prints."""

    rank: int
    coords: dict[str, int]
    host: str = ""
    pid: int = 0
    tensors: int = 0
    tensor_bytes: int = 0
    first_uncompleted_ident: dict[str, int] = dataclasses.field(default_factory=dict)
    running: dict[str, str] = dataclasses.field(default_factory=dict)
    failure: str | None = None
    state: State = "idle"
    busy: float = 0.0
    history: tuple[float, ...] = dataclasses.field(default=(), repr=False)
    commands_per_second: float = 0.0
    queued: int = 0
    process_bytes: int = 0
    device_bytes: int | None = None
    device_capacity: int | None = None
    line: str | None = None
    loss: str | None = None

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]
