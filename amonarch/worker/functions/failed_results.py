"""The results of a function that failed. The controller takes them to alias as was promised.

If a result was to be a view of an argument that the function only reads, the argument stays good.
Overwriting cannot mend that view, and a write to it fails the argument.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from amonarch.protocol.commands import Output
from amonarch.protocol.metadata import Meta
from amonarch.protocol.replies import Failure
from amonarch.worker.poison import Poison, carrier_of


def failed_results(
    poison: Poison,
    outputs: Sequence[Output | None],
    inputs: Sequence[object],
    written: Sequence[object],
    failure: Failure,
) -> list[object]:
    """`written` are the inputs that have failed with it."""
    shared: dict[int, torch.Tensor] = {}

    def result(output: Output | None) -> object:
        if output is None or output.storage is None:
            return poison.filler(output.meta if output else None, failure)
        meta, storage, offset = output.meta, output.storage, output.offset
        if storage >= len(inputs):
            if storage not in shared:
                nbytes = max(_end(other) for other in outputs if other and other.storage == storage)
                whole = Meta.contiguous((nbytes,), torch.uint8, meta.device)
                shared[storage] = poison.filler(whole, failure)
            return poison.mark(meta.view(shared[storage].untyped_storage(), offset), failure)
        base = inputs[storage]
        assert isinstance(base, torch.Tensor)
        memory = base.untyped_storage()
        offset += base.storage_offset() * base.dtype.itemsize // meta.dtype.itemsize
        aliases = [t for t in inputs if isinstance(t, torch.Tensor) and carrier_of(t) is memory]
        if any(carrier_of(value) is memory for value in written):
            fits = _end(Output(meta, storage, offset)) <= memory.nbytes()
            if offset >= 0 and fits:
                return meta.view(memory, offset)
        elif any((Meta.of(alias), alias.storage_offset()) == (meta, offset) for alias in aliases):
            return poison.filler(meta, failure)  # the propagator means "one like it"
        return poison.failed_view(meta, base, failure)

    return [result(output) for output in outputs]


def _end(output: Output) -> int:
    return (output.offset + output.meta.extent) * output.meta.dtype.itemsize
