"""The controller's own terminal and notebook, as places to prompt in.

Neither uses `input()`: a prompt must be taken back when the rank resumes or the cell ends, or it
would swallow a line that was meant for something else.
"""

from __future__ import annotations

import builtins
import contextlib
import os
import select
import sys
import termios
from collections.abc import Callable
from typing import Any

from amonarch.debugger.console import POLL, Withdrawn


class Terminal:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @classmethod
    def find(cls) -> Terminal | None:
        with contextlib.suppress(Exception):
            descriptor = sys.stdin.fileno()
            if os.isatty(descriptor) and not _in_background(descriptor):
                return cls(descriptor)
        return None

    def is_free(self) -> bool:
        """False while a line editor has it: that of IPython, or of the controller's own pdb."""
        try:
            editing = not termios.tcgetattr(self._descriptor)[3] & termios.ICANON
        except termios.error:
            return True  # it has hung up, which reading will show
        return not (editing or _in_background(self._descriptor))

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        # Not through stdout, which may be a file.
        with contextlib.suppress(OSError):
            descriptor = os.open(os.ttyname(self._descriptor), os.O_WRONLY | os.O_NOCTTY)
            with open(descriptor, "w", errors="replace") as terminal:
                terminal.write(text)

    def read(self, prompt: str, wanted: Callable[[], bool]) -> str | None:
        self.write(prompt)
        poller = select.poll()  # `select.select` takes no descriptor above 1,023
        poller.register(self._descriptor, select.POLLIN)
        while wanted() and self.is_free():
            try:
                if not poller.poll(1000 * POLL) or not self.is_free():
                    continue
                line = os.read(self._descriptor, 1 << 16)
            except OSError:
                line = b""
            if not line:
                self.write("\n")
            return line.decode(errors="replace").rstrip("\n") if line else None
        raise Withdrawn


def _in_background(descriptor: int) -> bool:
    try:
        return os.tcgetpgrp(descriptor) != os.getpgrp()
    except OSError:  # not the controlling terminal, so there is no job control
        return False


class Notebook:
    """The input box of a Jupyter cell that is waiting for the mesh."""

    def __init__(self, kernel: Any, awaited: Callable[[], bool]) -> None:
        self._kernel = kernel
        self._awaited = awaited

    @classmethod
    def find(cls, awaited: Callable[[], bool]) -> Notebook | None:
        shell = sys.modules["IPython"].get_ipython() if "ipykernel" in sys.modules else None
        kernel = getattr(shell, "kernel", None)
        usable = getattr(kernel, "_allow_stdin", False) and getattr(kernel, "stdin_socket", None)
        return cls(kernel, awaited) if usable else None

    def is_free(self) -> bool:
        return self._cell() is not None and self._awaited()

    def write(self, text: str) -> None:
        if text != "\n":
            print(text, end="", flush=True)

    def read(self, prompt: str, wanted: Callable[[], bool]) -> str | None:
        kernel, cell = self._kernel, self._cell()
        socket, session = kernel.stdin_socket, kernel.session
        if cell is None:
            raise Withdrawn
        while socket.poll(0):  # answers to prompts that were taken back
            socket.recv_multipart()
        request, parent = {"prompt": prompt, "password": False}, kernel.get_parent("shell")
        session.send(socket, "input_request", request, parent, kernel._parent_ident["shell"])
        while wanted() and self._cell() == cell:
            if socket.poll(1000 * POLL) and self._cell() == cell:
                _, reply = session.recv(socket)
                if reply is not None:
                    line = str(reply["content"].get("value", ""))
                    return None if line == "\x04" else line
        raise Withdrawn

    def _cell(self) -> str | None:
        """The id of the running cell's request. The kernel replaces `input` while one runs."""
        kernel = self._kernel
        if not kernel._allow_stdin or builtins.input != kernel.raw_input:
            return None
        return str(kernel.get_parent("shell").get("header", {}).get("msg_id"))
