"""The command line's side of a conversation with a controller."""

from __future__ import annotations

import contextlib
import os
import select
from typing import Any

from amonarch.debugger.console import POLL, Withdrawn
from amonarch.debugger.rendezvous import JsonSocket


class AttachedPrompt:
    def __init__(self, wire: JsonSocket) -> None:
        self._wire = wire
        self._piped = _PipedLines()
        self._early: list[dict[str, Any]] = []

    def hold(self) -> str | None:
        """Until the controller is done. Gives its error, if it has one."""
        busy = False
        while True:
            try:
                message = self._early.pop(0) if self._early else self._wire.receive() or {}
                if "error" in message:
                    return str(message["error"])
                print(message.get("text", ""), end="", flush=True)
                if "done" in message or ("idle" in message and self._piped.are_spent()):
                    return None
                busy = (busy or "prompt" in message) and "idle" not in message
                if "prompt" in message:
                    with contextlib.suppress(Withdrawn):
                        self._wire.send(line=self._read(message["prompt"]))
            except KeyboardInterrupt:
                if not (busy and os.isatty(0)):
                    raise
                self._wire.send(interrupt=True)

    def _read(self, prompt: str) -> str | None:
        if os.isatty(0):
            from amonarch.debugger.editor import Editor  # its library takes long to import

            with Editor(0) as editor:
                return editor.read(prompt, lambda: self._is_wanted(0), self._complete)
        print(prompt, end="", flush=True)
        while not self._piped.has_line():
            if not self._is_wanted(POLL):
                print()
                raise Withdrawn
        return self._piped.take()

    def _is_wanted(self, patience: float) -> bool:
        if not self._early and (message := self._wire.receive(patience)) is not None:
            self._early.append(message)
        return not self._early

    def _complete(self, line: str) -> list[str]:
        with contextlib.suppress(OSError):  # which the next look at the wire shows again
            self._wire.send(complete=line)
            if "words" in (message := self._wire.receive() or {}):
                return list(message["words"])
            self._early.append(message)
        return []


class _PipedLines:
    """Lines from stdin, without blocking, since the controller may take a prompt back."""

    def __init__(self) -> None:
        self._unread = b""
        self._ended = False

    def has_line(self) -> bool:
        if b"\n" not in self._unread and select.select([0], [], [], 0)[0]:
            data = os.read(0, 1 << 16)
            self._unread += data
            self._ended = not data
        return self._ended or b"\n" in self._unread

    def take(self) -> str | None:
        """`None` at the end of input."""
        line, newline, self._unread = self._unread.partition(b"\n")
        print(text := line.decode(errors="replace"))  # no terminal has echoed it
        return text if line or newline else None

    def are_spent(self) -> bool:
        return not os.isatty(0) and self.has_line() and not self._unread
