"""Ops travel by name."""

from __future__ import annotations

import pickle
from typing import Any

import torch

from amonarch.protocol.torch_private import OpOverload


def find_op(name: str) -> OpOverload:
    """The op whose `str` is `name`."""
    namespace, packet, overload = name.split(".")
    op: OpOverload = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    return op


def call_op(name: str, source: bytes | None, args: Any, kwargs: dict[str, Any], outs: Any) -> Any:
    """Runs, as a function, an op whose results the controller cannot predict.

    `outs` gives the dtype and device of its `out=` arguments, which are made here.
    """
    fresh = {key: torch.empty(0, dtype=dtype, device=on) for key, (dtype, on) in outs.items()}
    return load_op(name, source)(*args, **kwargs, **fresh)


def load_op(name: str, source: bytes | None) -> OpOverload:
    try:
        return find_op(name)
    except AttributeError:
        if source is None:
            raise
    pickle.loads(source)  # defines it
    return find_op(name)
