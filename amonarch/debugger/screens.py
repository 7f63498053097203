"""The controller's own terminal and notebook, as places to prompt in.

Neither uses `input()`: a prompt must be taken back when the rank resumes or the cell ends, or it
would swallow a line that was meant for something else.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import os
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from amonarch.controller.sites import name_cells
from amonarch.debugger import attention
from amonarch.debugger.console import POLL, Complete, Withdrawn
from amonarch.torch_compat.patches import Patch

if TYPE_CHECKING:
    from amonarch.debugger.editor import Editor

_PATIENCE = 2.0
#: Held during a conversation. With two meshes paused, one has the keyboard until it is done.
_open = threading.Lock()
#: The threads that have asked for a line of the terminal while it was ours.
_rivals: set[int] = set()


def await_no_prompt() -> None:
    """For whoever has just taken away the reason for one, and will use the screen next."""
    if _open.acquire(timeout=_PATIENCE):
        _open.release()


class Terminal:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._held: Editor | None = None
        self._holding = contextlib.ExitStack()

    @classmethod
    def find(cls) -> Terminal | None:
        with contextlib.suppress(Exception):
            descriptor = sys.stdin.fileno()
            if os.isatty(descriptor) and not _in_background(descriptor):
                return cls(descriptor)
        return None

    def is_free(self) -> bool:
        """False while another line editor has it, such as that of the controller's own pdb."""
        try:
            by_lines = termios.tcgetattr(self._descriptor)[3] & termios.ICANON
        except termios.error:
            return True  # it has hung up, which reading will show
        return bool(by_lines or self._held) and not self._is_needed()

    def write(self, text: str) -> None:
        from amonarch.debugger import editor  # its library takes long to import

        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        editor.write(self._descriptor, name_cells(text))

    def read(self, prompt: str, wanted: Callable[[], bool], complete: Complete) -> str | None:
        from amonarch.debugger.editor import Editor

        if not self.is_free():
            raise Withdrawn
        self._held = self._held or self._holding.enter_context(Editor(self._descriptor))
        line = self._held.read(prompt, lambda: wanted() and not self._is_needed(), complete)
        if attention.cell is None and attention.is_interactive():
            self._let_go()  # Python's own prompt may come back at any moment, with no warning
        return line

    def _let_go(self) -> None:
        self._held = None
        self._holding.close()

    def wait(self, done: Callable[[], bool], interrupt: Callable[[], None]) -> None:
        while not done():
            if self._is_needed():
                raise Withdrawn
            if self._held and self._held.interrupted():
                interrupt()

    def _is_needed(self) -> bool:
        return bool(_rivals) or _in_background(self._descriptor)

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """For a whole conversation, so that no Ctrl-C between two prompts reaches the program."""
        with _open:
            Patch.INPUT.wrap(builtins, "input", _after_the_editor)
            # The editor's library replaces the usual hook, with one that would hold this thread.
            Patch.INPUT.set(sys, "breakpointhook", functools.partial(sys.breakpointhook))
            try:
                yield
            finally:
                self._let_go()
                Patch.INPUT.undo()


def _after_the_editor(read: Callable[..., str], *prompt: object) -> str:
    """Two readers would split the keys, and each would put back the other's terminal modes."""
    _rivals.add(threading.get_ident())
    try:
        await_no_prompt()
        return read(*prompt)
    finally:
        _rivals.discard(threading.get_ident())


def _in_background(descriptor: int) -> bool:
    try:
        return os.tcgetpgrp(descriptor) != os.getpgrp()
    except OSError:  # not the controlling terminal, so there is no job control
        return False


# No message of Jupyter's closes an input box, and JupyterLab runs no cell while one is open.
_PRESS_ENTER = """
setTimeout(() => {  // by when this output has its place in the cell
  const outputs = element.closest(".jp-OutputArea");
  for (const box of outputs?.querySelectorAll(".jp-Stdin-input") ?? []) {
    if (box.parentElement.textContent.includes("[rank ")) {
      box.value = "";
      box.dispatchEvent(new KeyboardEvent("keydown", {key: "Enter", keyCode: 13}));
    }
  }
});
"""


class Notebook:
    """The input box of the latest Jupyter cell."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    @classmethod
    def find(cls) -> Notebook | None:
        kernel = getattr(attention.running_shell(), "kernel", None)
        usable = getattr(kernel, "_allow_stdin", False) and getattr(kernel, "stdin_socket", None)
        return cls(kernel) if usable and attention.cell else None

    def is_free(self) -> bool:
        return True

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        with _open:
            yield

    def write(self, text: str) -> None:
        self._publish(self._request()[0], "stream", name="stdout", text=name_cells(text))

    def read(self, prompt: str, wanted: Callable[[], bool], complete: Complete) -> str | None:
        socket, session = self._kernel.stdin_socket, self._kernel.session
        if not wanted():
            raise Withdrawn
        while socket.poll(0):  # answers to prompts that were taken back
            socket.recv_multipart()
        parent, ident = self._request()
        request = {"prompt": prompt, "password": False}
        time.sleep(POLL)  # output goes another way, and must not arrive after its prompt
        session.send(socket, "input_request", request, parent, ident)
        while wanted():
            if socket.poll(1000 * POLL) and (reply := session.recv(socket)[1]) is not None:
                line = str(reply["content"].get("value", ""))
                return None if line == "\x04" else line
        self._close_box(parent)
        raise Withdrawn

    def wait(self, done: Callable[[], bool], interrupt: Callable[[], None]) -> None:
        while not done():  # an interrupt is for the cell
            pass

    def _close_box(self, parent: object) -> None:
        script, note = {"application/javascript": _PRESS_ENTER}, {"text/plain": "(closed)"}
        shown = {"metadata": {}, "transient": {"display_id": f"amonarch-{time.time_ns()}"}}
        self._publish(parent, "display_data", data=script | note, **shown)
        if self._kernel.stdin_socket.poll(500 * _PATIENCE):
            self._kernel.stdin_socket.recv_multipart()
            # So that the script is not saved with the notebook.
            self._publish(parent, "update_display_data", data={}, **shown)

    def _request(self) -> tuple[object, object]:
        """The message that started the cell, and who sent it."""
        assert attention.cell is not None
        kernel = self._kernel
        return attention.cell.context.copy().run(
            lambda: (kernel.get_parent("shell"), kernel._parent_ident["shell"])
        )

    def _publish(self, parent: object, kind: str, **content: object) -> None:
        sys.stdout.flush()
        self._kernel.session.send(self._kernel.iopub_socket, kind, content, parent)
