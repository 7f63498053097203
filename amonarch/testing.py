"""A pytest fixture for a mesh that tests share, since each start imports torch again.

In `conftest.py`::

    from amonarch.testing import mesh_fixture

    mesh = mesh_fixture(dp=2, tp=2)

This is the only module that needs pytest, and `import amonarch` does not load it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import pytest

from amonarch.api.mesh import DeviceMesh, stop_workers
from amonarch.api.stream import Stream
from amonarch.dispatch.activation import no_mesh
from amonarch.handles.mesh import controller_of
from amonarch.launch.local import local_mesh
from amonarch.launch.opening import Opening
from amonarch.movement.fetch import ready

__all__ = ["mesh_fixture"]


def mesh_fixture(
    sizes: Mapping[str, int] | None = None,
    /,
    *,
    scope: Literal["function", "class", "module", "package", "session"] = "function",
    finish_timeout: float = 60.0,
    **options: Any,
) -> Any:
    """Makes a pytest fixture for a `local_mesh(sizes, **options)` that tests share, whether or not
    they are async. After a test that breaks the mesh, the next one gets working workers.

    Args:
        scope: For a module-scoped fixture of yours to use the mesh, pass "module".
        finish_timeout: At the end of each `scope`, queued work has this many seconds to finish. If
            it does not, or has a failure that nothing awaited, the test has an error.
    """
    if not isinstance(finish_timeout, int | float) or not 0 < finish_timeout < math.inf:
        raise ValueError(f"finish_timeout must be a positive number, not {finish_timeout!r}")
    shared = _SharedMesh(functools.partial(local_mesh, sizes, **options))

    @pytest.fixture(scope=scope)
    def mesh(pytestconfig: pytest.Config) -> Iterator[DeviceMesh]:
        """A mesh whose workers are shared with other tests."""
        pytestconfig.add_cleanup(shared.stop)
        yield shared.get()
        shared.hand_back(finish_timeout)

    return mesh


class _SharedMesh:
    def __init__(self, opening: Callable[[], Opening]) -> None:
        self._opening = opening
        self._mesh: DeviceMesh | None = None

    def get(self) -> DeviceMesh:
        if self._mesh is None:
            self._mesh = self._opening().__enter__()
        return self._mesh

    def hand_back(self, timeout: float) -> None:
        """Keeps the mesh only if it is open and idle, and nothing went wrong unseen."""
        assert self._mesh is not None
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(self.stop)
            if controller_of(self._mesh).closed is None:
                finish_work(self._mesh, timeout)
                self._mesh.debugger.mode = "auto"
                unless_kept.pop_all()

    def stop(self) -> None:
        mesh, self._mesh = self._mesh, None
        if mesh is not None:
            stop_workers(mesh, drain=False).result()


def finish_work(mesh: DeviceMesh, timeout: float) -> None:
    """Waits for all that was issued, and raises a failure that nothing awaited."""
    controller = controller_of(mesh)
    controller.raise_unseen()  # first, since a restart counts as seeing a loss
    mesh.restart().result()
    deadline = time.monotonic() + timeout
    for name in {lane.stream for lane in controller.lanes()}:
        with no_mesh.activate(), Stream(name).activate():
            last = ready(mesh.rank())
        try:
            last.exception(deadline - time.monotonic())
        except TimeoutError:
            pytest.fail(
                f"work on stream {name!r} was still running {timeout:g} s after the test; await "
                f"it, or raise finish_timeout\n{mesh.stacks().result(timeout)}",
                pytrace=False,
            )
        last.result()
    controller.raise_unseen()
