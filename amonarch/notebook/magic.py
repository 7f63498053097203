"""The `%%remote` magic."""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING

from amonarch.api.mesh import DeviceMesh, get_active_mesh
from amonarch.handles.mesh import layout_of
from amonarch.notebook import cells
from amonarch.notebook.remote_cells import RemoteCell

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_COORDINATE = re.compile(r"([^=]+)=(?:(-?\d+)|(-?\d+)?:(-?\d+)?)")


def load_ipython_extension(shell: InteractiveShell) -> None:
    """Called by `%load_ext amonarch`."""

    @functools.wraps(_remote)
    def remote(line: str, cell: str) -> None:
        _remote(shell, line, cell)

    cells.follow()
    shell.register_magic_function(remote, "cell", "remote")


def _remote(shell: InteractiveShell, line: str, source: str) -> None:
    """Runs the cell on workers: `%%remote [mesh] [dp=0] [tp=0:2]`.

    The cell can read the notebook's variables; of a remote tensor, each rank gets its own shard.
    What it assigns stays on the workers, for later `%%remote` cells. Its last value is printed.
    """
    variables = cells.variables_of(shell)
    words = re.sub(r"\s*([=:])\s*(?=-?\d|:)", r"\1", line).replace(",", " ").split()
    named = words.pop(0) if words and words[0].isidentifier() else None
    selection = dict(map(_coordinate, words))
    cell = RemoteCell(source, variables)
    mesh = variables.get(named) if named else cell.mesh_of_inputs() or _default_mesh()
    if not isinstance(mesh, DeviceMesh):
        raise _usage(f"{named!r} is not a variable that holds a mesh")
    try:
        layout = layout_of(mesh).slice(selection)
    except (ValueError, IndexError) as error:
        raise _usage(str(error)) from None
    cell.ran(mesh, layout, cell.run(mesh, layout).result())


def _coordinate(word: str) -> tuple[str, int | slice]:
    found = _COORDINATE.fullmatch(word)
    if found is None:
        raise _usage(f"cannot read {word!r}")
    at, start, stop = (None if text is None else int(text) for text in found.groups()[1:])
    return found[1], slice(start, stop) if at is None else at


def _default_mesh() -> DeviceMesh:
    if (active := get_active_mesh()) is not None:
        return active
    followed = cells.follow()
    meshes = followed.meshes.open() if followed else []
    if len(meshes) != 1:
        raise _usage(f"{len(meshes)} meshes are open; name one, or call set_default_mesh()")
    return meshes[0]


def _usage(problem: str) -> Exception:
    """IPython's own error, which it prints without a traceback."""
    from IPython.core.error import UsageError

    usage = "%%remote [mesh] [dim=index] [dim=start:stop] ..."
    return UsageError(f"{problem}. Usage: {usage}")
