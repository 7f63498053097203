"""A process group for propagators: its collectives move nothing, and say how much they would."""

from __future__ import annotations

from collections.abc import Callable

import torch

from amonarch.errors import UsageError
from amonarch.shipping import trees
from amonarch.torch_compat.views import bump_versions

#: Hears of each collective: its pattern, and its bytes.
Listener = Callable[[str, int], None]

_PATTERNS = {
    "all-reduce": ("allreduce", "allreduce_coalesced"),
    "all-gather": ("allgather", "all_gather_single", "_allgather_base"),
    "reduce-scatter": ("reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base"),
    "all-to-all": ("alltoall", "all_to_all_single", "alltoall_base"),
}
_PATTERN_OF = {method: pattern for pattern, methods in _PATTERNS.items() for method in methods}


class _Done:
    def wait(self, *_: object) -> bool:
        return True


class MockGroup:
    def __init__(self, size: int, listener: Listener) -> None:
        self._size = size
        self._listener = listener

    def size(self) -> int:
        return self._size

    def rank(self) -> int:
        return 0

    def __getattr__(self, method: str) -> Callable[..., _Done]:
        if method not in _PATTERN_OF:
            raise _Unsupported(
                f"a propagator's process group has no {method!r}, only its size, all-reduce, "
                "all-gather, reduce-scatter and all-to-all; give the function a propagator of its "
                "own, with remote(..., propagate=callable)"
            )

        def collective(outputs: object, inputs: object = None, *_: object) -> _Done:
            written, read = trees.find(outputs, torch.Tensor), trees.find(inputs, torch.Tensor)
            bump_versions(written)
            nbytes = max(sum(t.nbytes for t in side) for side in (written, read))
            self._listener(_PATTERN_OF[method], nbytes)
            return _Done()

        return collective


class _Unsupported(UsageError, AttributeError):
    """`hasattr` must still work."""
