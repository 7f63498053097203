"""What simulated workers say when they are asked."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import torch

from amonarch.controller.sites import describe
from amonarch.errors import NoValues
from amonarch.protocol.commands import Fetch
from amonarch.protocol.replies import Origin
from amonarch.shipping.objects import lift
from amonarch.simulator.recording.handlers import Returned
from amonarch.simulator.recording.machine import Issued, Machine, Value
from amonarch.torch_compat.task_modes import undisturbed

# It returns nothing, and raises only on bad values.
_CHECK = "aten._linalg_check_errors.default"
#: Each sender's values, by its rank.
Sent = dict[int, Sequence[object]]
#: The number that a line's reads give, if any.
Placeholder = Callable[[Origin], float | None]


def answer_fetch(machine: Machine, issued: Issued[Fetch], read: Placeholder) -> Sent | NoValues:
    if not issued.command.senders:
        return {}
    first = machine.env[issued.command.reads[0]]
    origin = machine.tables.origins.items[issued.origin]
    where, placeholder = describe(origin), read(origin)
    if isinstance(first, Returned):
        if first.name == _CHECK:
            return defaultdict(lambda: [(lift(None, ())[0], [])])
        return _unknown_result(first.name, where)
    if placeholder is None:
        return NoValues(
            f"a simulated mesh computes no values, and one is read at:\n{where}\n"
            "To wait for the work, `await` the tensor instead. If the value is only logged, have "
            "every read give a number with Simulator(placeholder=0)"
        )
    metas = [machine.get(ref, Value).meta for ref in issued.command.reads]

    def filled() -> list[torch.Tensor]:
        with undisturbed():
            return [torch.full(m.shape, placeholder, device="cpu").to(m.dtype) for m in metas]

    return defaultdict(filled)


def _unknown_result(name: str, where: str) -> NoValues:
    if name.startswith("aten."):
        return NoValues(
            f"the result of {name} depends on values, and a simulated mesh computes none:\n"
            f"{where}\nUse an op with fixed shapes, such as torch.where, or move this into a "
            "remote function with a propagator"
        )
    return NoValues(
        f"a simulated mesh runs no remote function, so the result of {name} is unknown:\n{where}\n"
        "Say what it returns with remote(..., propagate=...): a callable, 'mocked', or 'inspect' "
        "for nothing"
    )


def statuses(machine: Machine, ranks: Sequence[int]) -> list[dict[str, object]]:
    """As they will be when all that was issued has run."""
    lanes = machine.tables.lanes.items
    values = [value for value in machine.env.values() if isinstance(value, Value)]
    tensors = Counter(value.lane for value in values)
    held: Counter[int] = Counter()
    for storage, lane in {value.storage: value.lane for value in values}.items():
        held[lane] += storage.nbytes

    def status(rank: int) -> dict[str, object]:
        own = [number for number, lane in enumerate(lanes) if rank in lane.ranks]
        streams = ["main", *(lanes[number].stream for number in own)]
        return {
            "host": "simulated",
            "pid": os.getpid(),
            "tensors": sum(tensors[number] for number in own),
            "tensor_bytes": sum(held[number] for number in own),
            "first_uncompleted_ident": dict.fromkeys(streams, machine.record.task_count),
            "running": {},
        }

    return list(map(status, ranks))
