"""Whether a silent worker is lost or only busy. No I/O and no clock.

Time is counted in checks, so that a controller which was itself held up blames nobody.
"""

from __future__ import annotations

from amonarch.protocol.supervision import Vitals


def check_interval(lost_after: float) -> float:
    """For heartbeats, and for each look at them."""
    return min(0.25, lost_after / 8)


class Pulse:
    """`relayed` is set when a heartbeat has come through the supervisor, and not over the link."""

    def __init__(self, lost_after: float) -> None:
        self.silence = 0.0
        self.relayed = False
        self._link_silence = 0.0
        self._lost_after = lost_after
        self._interval = check_interval(lost_after)
        # Early, so that survivors can fail what they have queued before `lost_after` is up.
        self._patience = lost_after - max(2 * self._interval, min(1, lost_after / 5))
        self._frames = 0
        self._undelivered = 0.0

    def check(self, frames_received: int, vitals: Vitals | None) -> str | None:
        """Why the worker counts as lost, if it does. `vitals` come from its supervisor."""
        if frames_received != self._frames:
            self._frames, self.relayed = frames_received, False
            self.silence = self._link_silence = self._undelivered = 0.0
            return None
        self._link_silence += self._interval
        # A supervisor holds a heartbeat for up to one interval.
        self.silence = self._interval if self.relayed else self.silence + self._interval
        self.relayed = False
        if vitals is not None and vitals.frames_sent > frames_received:
            self._undelivered += self._interval
        if self._link_silence < self._patience:
            return None
        silent = f"was silent for {self._lost_after:g} s (lost_after)"
        if self.silence >= self._patience:
            if vitals is None:
                return f"{silent}, and so was its supervisor,"
            if vitals.stopped:
                return f"{silent}, being stopped,"
        if self._undelivered >= self._lost_after / 2:
            return f"{silent}, since its messages do not arrive,"
        return None  # it holds Python's lock, or has no processor
