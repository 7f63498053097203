"""Calls a function before each instruction of chosen frames.

Python 3.11 offers that only as an event of a frame's trace function. Later versions keep the
event, but turn it off for all frames of a code object when one of them, in any thread, does not
want it. So they use `sys.monitoring`.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

Step = Callable[[FrameType], None]

_NAME = "amonarch.compile"
_SPARE_TOOLS = (4, 3)  # Python reserves no use for these


class _ByTraceEvents:
    """The frame's trace function must pass each "opcode" event to `step`."""

    def open(self) -> bool:
        return True

    def close(self) -> None:
        pass

    def start(self, frame: FrameType, step: Step) -> None:
        frame.f_trace_opcodes = True

    def stop(self, frame: FrameType) -> None:
        frame.f_trace_opcodes = False


class _ByMonitoring:
    """Holds a tool's id for as long as any thread is recording."""

    def __init__(self, monitoring: Any) -> None:
        self._monitoring = monitoring
        self._lock = threading.Lock()
        self._users = 0
        self._tool: int | None = None
        self._codes: dict[int, CodeType] = {}
        self._steps: dict[FrameType, Step] = {}

    def open(self) -> bool:
        monitoring = self._monitoring
        with self._lock:
            if not self._users:
                self._tool = next((t for t in _SPARE_TOOLS if not monitoring.get_tool(t)), None)
                if self._tool is None:
                    return False
                monitoring.use_tool_id(self._tool, _NAME)
                monitoring.register_callback(self._tool, monitoring.events.INSTRUCTION, self._event)
            self._users += 1
            return True

    def close(self) -> None:
        monitoring = self._monitoring
        with self._lock:
            self._users -= 1
            if not self._users:
                while self._codes:
                    monitoring.set_local_events(self._tool, self._codes.popitem()[1], 0)
                monitoring.register_callback(self._tool, monitoring.events.INSTRUCTION, None)
                monitoring.free_tool_id(self._tool)

    def start(self, frame: FrameType, step: Step) -> None:
        code, monitoring = frame.f_code, self._monitoring
        self._steps[frame] = step
        if id(code) not in self._codes:
            monitoring.set_local_events(self._tool, code, monitoring.events.INSTRUCTION)
            self._codes[id(code)] = code

    def stop(self, frame: FrameType) -> None:
        self._steps.pop(frame, None)

    def _event(self, code: CodeType, offset: int) -> None:
        frame = sys._getframe(1)
        if (step := self._steps.get(frame)) is not None:
            step(frame)


HAS_MONITORING = hasattr(sys, "monitoring")
stepper = _ByMonitoring(vars(sys)["monitoring"]) if HAS_MONITORING else _ByTraceEvents()
