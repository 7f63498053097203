"""What every kind of mesh is asked for."""

from __future__ import annotations

import dataclasses
import math

import torch


@dataclasses.dataclass
class Options:
    device: str | torch.device | None
    threads: int | None
    stall_after: float
    lost_after: float
    start_timeout: float

    def __post_init__(self) -> None:
        if self.device is not None and str(self.device) not in ("cpu", "cuda"):
            raise ValueError(
                f"device must be 'cpu' or 'cuda', not {self.device!r}; each rank gets its own GPU"
            )
        self.device = self.device and str(self.device)
        if self.threads is not None and (type(self.threads) is not int or self.threads < 1):
            raise ValueError(f"threads must be a positive integer, not {self.threads!r}")
        for name in ("stall_after", "lost_after", "start_timeout"):
            seconds = getattr(self, name)
            if not isinstance(seconds, int | float) or math.isnan(seconds) or seconds <= 0:
                raise ValueError(f"{name} must be a positive number of seconds, not {seconds!r}")
