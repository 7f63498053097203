"""`mesh.watch()`: a notebook's output that a thread keeps up to date."""

from __future__ import annotations

import logging
import os
import secrets
import threading
from collections.abc import Callable
from typing import Any, Self

from amonarch.debugger.attention import running_shell
from amonarch.debugger.status.survey import Chronicle, MeshStatus, Poller
from amonarch.errors import MeshClosed
from amonarch.protocol.geometry import Layout

#: By MIME type, what draws a status with a caption. `notebook/` adds HTML.
formats: dict[str, Callable[[MeshStatus, str], str]] = {}
_watches: dict[tuple[Chronicle, Layout], Watch] = {}


class Watch:
    """A mesh's live view. It lasts until `stop()`, the end of `with`, or the mesh's close."""

    def __init__(self, chronicle: Chronicle, layout: Layout) -> None:
        self._key = chronicle, layout
        self._display_id = secrets.token_hex()
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._shown_by: int | None = None
        self._status = MeshStatus()

    def __repr__(self) -> str:
        """Where nothing can be redrawn, it is the status at this moment."""
        try:
            return repr(Poller(*self._key).look())
        except MeshClosed:
            return "<Watch of a closed mesh>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Ends the updates, and keeps the last picture."""
        self._stopped.set()
        if _watches.get(self._key) is self:
            del _watches[self._key]

    def _ipython_display_(self) -> None:
        if (shell := _kernel_shell()) is None:
            print(self)
        elif self._shown_by != _cell_of(shell):  # `watch()` has drawn it in its own cell
            self._show(shell)

    def _show(self, shell: Any) -> None:
        self._shown_by = _cell_of(shell)
        if self._thread is None:
            self._status = Poller(*self._key).look()
        self._publish(shell, "stopped" if self._stopped.is_set() else "live", update=False)
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._follow, args=[shell], name="amonarch-watch", daemon=True
            )
            self._thread.start()

    def _follow(self, shell: Any) -> None:
        poller, ending = Poller(*self._key), "stopped"
        try:
            while True:
                self._status = poller.look()
                self._publish(shell, "live")
                if self._stopped.wait(poller.interval()):
                    break
        except MeshClosed:
            ending = "the mesh has closed"
        finally:
            self.stop()
            self._publish(shell, ending)

    def _publish(self, shell: Any, caption: str, update: bool = True) -> None:
        data = {"text/plain": repr(self._status)}
        data |= {kind: draw(self._status, caption) for kind, draw in formats.items()}
        shell.display_pub.publish(data, transient={"display_id": self._display_id}, update=update)


def watch(chronicle: Chronicle, layout: Layout) -> Watch:
    """All views of one mesh share a thread, so running a cell again costs nothing more."""
    chronicle.controller.check_open()
    if (shell := _kernel_shell()) is None:
        logging.getLogger("amonarch").warning(
            "amonarch: watch() needs a notebook. In a terminal, run `amonarch status --watch %d`.",
            os.getpid(),
        )
        return Watch(chronicle, layout)
    found = _watches.setdefault((chronicle, layout), Watch(chronicle, layout))
    found._show(shell)
    return found


def _kernel_shell() -> Any:
    shell = running_shell()
    return shell if hasattr(shell, "kernel") else None


def _cell_of(shell: Any) -> int:
    return int(shell.execution_count)
