"""`mock_cuda`: a mesh of one rank that nobody runs, which takes the tensors that ask for a GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from amonarch.api.mesh import DeviceMesh
from amonarch.api.worlds import whole_mesh
from amonarch.dispatch.activation import activated
from amonarch.fake_cuda.mock import Discarding
from amonarch.fake_cuda.support import CudaStandIns, supported
from amonarch.handles.fakes import in_fake_mode


@contextlib.contextmanager
def mock_cuda() -> Iterator[None]:
    """Inside, `cuda` tensors have shapes and no values, and need no GPU. CPU tensors stay real."""
    if in_fake_mode():  # in a propagator, where that holds already
        yield
        return
    with supported(), activated(None, mock=_mesh()):
        yield


@functools.cache
def _mesh() -> DeviceMesh:
    """One for all blocks, so that their tensors mix."""
    return whole_mesh(Discarding(), "cuda", CudaStandIns())
