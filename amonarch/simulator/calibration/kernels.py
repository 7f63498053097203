"""Times ops on a worker, and estimates others of their name from those."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence

import torch

from amonarch.protocol.commands import Parameter
from amonarch.protocol.metadata import Meta
from amonarch.shipping.op_names import find_op
from amonarch.simulator.model.costs import flop_rate, op_seconds
from amonarch.simulator.model.record import OpArguments
from amonarch.simulator.model.spec import HardwareSpec
from amonarch.simulator.model.work import OpWork
from amonarch.simulator.recording.counting import metas_in
from amonarch.torch_compat.operators import kernel_of

# A GPU needs many, or the wait for it at the end would count as the op's time.
_REPEATS = {"cpu": 3, "cuda": 20}
_ENOUGH_SECONDS = 0.005
# These take zeros for their integers. On a GPU, an op that does not would end the whole process.
_TAKE_ZEROS = (
    *("_scaled_dot_product", "_to_copy", "cat", "clone", "copy_", "embedding", "fill_", "gather"),
    *("index", "masked_fill", "max_pool", "native_dropout", "nll_loss", "scatter", "sum", "zero"),
    "cudnn_batch_norm",
)


def can_time(name: str, given: OpArguments) -> bool:
    """Whether made-up arguments are safe to give it."""
    if not name.startswith("aten.") or "assert" in name:
        return False
    if name.removeprefix("aten.").startswith(_TAKE_ZEROS):
        return True
    dtypes = [meta.dtype for meta in metas_in([*given[0], *given[1].values()])]
    return torch.Tag.pointwise in find_op(name).tags or all(d.is_floating_point for d in dtypes)


def time_ops(calls: Sequence[tuple[str, OpArguments]], device: str) -> list[float | None]:
    """Runs on the workers. `None` for an op that refuses made-up arguments."""
    return [_time_op(*call, device) for call in calls]


def _time_op(name: str, given: OpArguments, device: str) -> float | None:
    def now() -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def mean_of(repeats: int) -> float:
        start = now()
        for _ in range(repeats):
            kernel(*args, **kwargs)
        return (now() - start) / repeats

    try:
        kernel, args = kernel_of(find_op(name)), list(map(_made_up, given[0]))
        kwargs = {key: _made_up(value) for key, value in given[1].items()}
        once = mean_of(1)
        if device == "cuda":  # the first call loads the kernel
            once = mean_of(1)
        return mean_of(min(_REPEATS[device], math.ceil(_ENOUGH_SECONDS / once)))
    except Exception:
        return None


def _made_up(value: object) -> object:
    if isinstance(value, Meta):
        # Zero is a valid index, and other floats than these can be slow.
        memory = torch.zeros(value.extent, dtype=value.dtype, device=value.device)
        if value.dtype.is_floating_point:
            memory.uniform_(0.5, 1)
        return value.view(memory.untyped_storage(), 0)
    if isinstance(value, Parameter):
        return 0.5
    return [_made_up(item) for item in value] if isinstance(value, list | tuple) else value


def device_memory(device: str) -> float:
    """Runs on the workers."""
    if device == "cuda":
        return int(torch.cuda.get_device_properties().total_memory)
    return math.inf


@dataclasses.dataclass(frozen=True)
class MeasuredOp:
    """An entry of `op_costs`: it corrects `plain`'s estimate as the nearest `samples` would."""

    plain: HardwareSpec
    samples: Mapping[OpWork, float]

    def __call__(self, op: OpWork) -> float:
        if op in self.samples:
            return self.samples[op]
        alike = [sample for sample in self.samples if sample.dtype == op.dtype]
        if not alike:
            return op_seconds(self.plain, op)
        distances = [math.dist(_position(op), _position(sample)) ** 2 for sample in alike]
        weights = [math.exp(min(distances) - distance) for distance in distances]
        errors = [math.log(self.samples[sample] / self._rough(sample)) for sample in alike]
        error = sum(w * e for w, e in zip(weights, errors, strict=True)) / sum(weights)
        return self._rough(op) * math.exp(error)

    def _rough(self, op: OpWork) -> float:
        """Smooth in the op's size, unlike the longer of two times."""
        plain = self.plain
        moving = (op.nbytes + op.host_bytes) / plain.memory_bandwidth
        calling = plain.launch_overhead * max(1, len(op.shapes))
        return calling + moving + op.flops / flop_rate(plain, op.dtype)


def _position(op: OpWork) -> list[float]:
    return [math.log1p(size) for size in (op.flops, op.nbytes + op.host_bytes, len(op.shapes))]
