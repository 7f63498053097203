"""How a worker gets an op that torch does not ship."""

from __future__ import annotations

from amonarch.protocol.torch_private import OpOverload


def source_of(op: OpOverload) -> bytes | None:
    return None
