"""A line editor on a terminal, for any thread, whose prompt can be taken back."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.data_structures import Size
from prompt_toolkit.document import Document
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.input import create_input
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import Output
from prompt_toolkit.output.plain_text import PlainTextOutput
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.shortcuts import CompleteStyle
from prompt_toolkit.utils import is_dumb_terminal

from amonarch.debugger.console import POLL, Complete, Withdrawn

_history = InMemoryHistory()


class _Cleared(Exception):
    """Ctrl-C. A `KeyboardInterrupt` would stop the editor's event loop."""


class _FromFrame(Completer):
    def __init__(self, complete: Complete) -> None:
        self._complete = complete

    def get_completions(self, document: Document, event: CompleteEvent) -> Sequence[Completion]:
        line = document.text_before_cursor
        start = -len(re.split(r"\W", line)[-1])
        return [Completion(word, start) for word in self._complete(line)]


class Editor:
    """While it is entered, keys come here: Ctrl-C is one of them, and is no signal."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> Editor:
        with contextlib.ExitStack() as stack:
            keyboard = stack.enter_context(open(self._descriptor, closefd=False))
            screen = stack.enter_context(_writing_to(self._descriptor))
            self._input = create_input(keyboard)
            stack.enter_context(create_app_session(self._input, self._output(screen)))
            stack.enter_context(self._input.raw_mode())
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def read(self, prompt: str, wanted: Callable[[], bool], complete: Complete) -> str | None:
        """A line, or `None` at the end of input. Raises `Withdrawn` once it is not `wanted`."""
        while True:
            session: PromptSession[str] = PromptSession(
                prompt,
                history=_history,
                completer=_FromFrame(complete),
                complete_style=CompleteStyle.READLINE_LIKE,
                complete_while_typing=False,
                enable_suspend=True,
                interrupt_exception=_Cleared,
            )
            try:
                return asyncio.run(_prompt(session, wanted))
            except _Cleared:
                continue
            except (EOFError, OSError):
                return None

    def interrupted(self) -> bool:
        """Whether Ctrl-C was pressed. Other keys are kept for the next prompt."""
        keys = self._input.read_keys()
        if any(press.key is Keys.ControlC for press in keys):
            return True
        store_typeahead(self._input, keys)
        return False

    def _output(self, screen: TextIO) -> Output:
        if is_dumb_terminal():
            return PlainTextOutput(screen)
        # Asking where the cursor is would put the answer among the keys of whoever reads next.
        return Vt100_Output(screen, self._size, os.environ.get("TERM"), enable_cpr=False)

    def _size(self) -> Size:
        columns, rows = 0, 0
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(self._descriptor)
        return Size(rows or 24, columns or 80)


async def _prompt(session: PromptSession[str], wanted: Callable[[], bool]) -> str:
    # Signals belong to the program, and only its main thread could take them.
    reading = asyncio.create_task(session.prompt_async(handle_sigint=False))
    while not (await asyncio.wait([reading], timeout=POLL))[0]:
        if not wanted():
            raise Withdrawn  # `asyncio.run` cancels the task, which tidies the screen
    return reading.result()


@contextlib.contextmanager
def _writing_to(descriptor: int) -> Iterator[TextIO]:
    """Not through stdout, which may be a file."""
    try:
        writable = os.open(os.ttyname(descriptor), os.O_WRONLY | os.O_NOCTTY)
    except OSError:  # as after `su`, when the terminal is another user's
        writable = os.dup(descriptor)
    with open(writable, "w", errors="replace") as terminal:
        yield terminal


def write(descriptor: int, text: str) -> None:
    with contextlib.suppress(OSError), _writing_to(descriptor) as terminal:
        terminal.write(text)
