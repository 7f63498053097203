"""What amonarch does before and after each cell of a running IPython."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import signal
import threading
from types import FrameType
from typing import TYPE_CHECKING

from amonarch.api.mesh import DeviceMesh
from amonarch.controller import output
from amonarch.debugger import attention
from amonarch.debugger.screens import await_no_prompt
from amonarch.notebook.errors import follow_errors
from amonarch.notebook.replacement import Meshes
from amonarch.shipping import reloads

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell


def follow() -> Cells | None:
    """Starts following the cells of this process's IPython, if it has one."""
    shell = attention.running_shell()
    return None if shell is None else _cells_of(shell)


def opened(mesh: DeviceMesh) -> None:
    if (cells := follow()) is not None:
        cells.meshes.started(mesh)


def variables_of(shell: InteractiveShell) -> dict[str, object]:
    """The user's own, without IPython's `Out`, `_` and the like."""
    hidden, absent = shell.user_ns_hidden, object()
    return {
        name: value
        for name, value in list(shell.user_ns.items())
        if hidden.get(name, absent) is not value and not _is_history(name)
    }


def _is_history(name: str) -> bool:
    return name.startswith("_") and not name.strip("_0123456789")


class Cells:
    def __init__(self, shell: InteractiveShell) -> None:
        self.meshes = Meshes()
        self._shell = shell
        self._info: ExecutionInfo | None = None
        self._autoreloaded: dict[str, float] = {}
        shell.events.register("pre_run_cell", self._before)
        shell.events.register("post_run_cell", self._after)
        follow_errors(shell)
        self._before(None)  # the cell that starts the first mesh has already begun

    def _before(self, info: ExecutionInfo | None) -> None:
        self._info = info
        attention.cell = attention.Cell()
        output.context = contextvars.copy_context()
        _let_interrupts_end_waits()
        self._follow_autoreload()

    def _after(self, result: ExecutionResult | None) -> None:
        if attention.cell is not None:
            attention.cell.running = False
        await_no_prompt()
        info = result.info if result else self._info  # an interrupted cell may have no result
        cell = {getattr(info, name, None) for name in ("raw_cell", "cell_id")}
        self.meshes.cell_ended(set(filter(None, cell)), variables_of(self._shell))
        self._follow_autoreload()
        # Registered anew, so that it runs after autoreload's callback even if that came later.
        self._shell.events.unregister("pre_run_cell", self._before)
        self._shell.events.register("pre_run_cell", self._before)

    def _follow_autoreload(self) -> None:
        """`%autoreload` patches edited functions in place, where `reloads` cannot see it."""
        magics = self._shell.magics_manager.registry.get("AutoreloadMagics")
        times = dict(getattr(getattr(magics, "_reloader", None), "modules_mtimes", {}))
        for module, time in times.items():
            if self._autoreloaded.get(module, time) != time:
                reloads.note(module)
        self._autoreloaded = times


_cells_of = functools.cache(Cells)


def _let_interrupts_end_waits() -> None:
    """In a cell that awaits, ipykernel leaves an interrupt to the loop, which `.item()` blocks."""
    handler = signal.getsignal(signal.SIGINT)
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not (on_main_thread and "_cancel_on_sigint" in getattr(handler, "__qualname__", "")):
        return
    loop, cell = asyncio.get_running_loop(), asyncio.current_task()

    def interrupt(number: int, frame: FrameType | None) -> None:
        if asyncio.current_task(loop) is cell:
            raise KeyboardInterrupt
        # At once: were it queued, the cell might first wake up and block.
        if not (cell and cell.cancel()) and callable(handler):  # a child task started the mesh
            handler(number, frame)
        loop.call_soon_threadsafe(lambda: None)  # a signal does not wake an idle loop

    signal.signal(signal.SIGINT, interrupt)  # ipykernel restores the usual one after the cell
