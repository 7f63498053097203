"""The module that `compile` returns."""

from __future__ import annotations

import types
from typing import TypeVar

from torch import nn

from amonarch.recording.modules.passes import ForwardPass

Model = TypeVar("Model", bound=nn.Module)


def compile_module(module: Model, verify: bool, warmup: int, backend: str | None) -> Model:
    """A twin that shares the module's `__dict__`, and so all its state. Only `forward` differs.

    The module's own hooks therefore run at each call, around the replay.
    """
    kind, options = type(module), (verify, warmup, backend)
    members = {
        # Libraries look a model up by its class's name.
        **{name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")},
        "__slots__": ("_replayed_forward",),
        "__reduce_ex__": lambda *_: (compile_module, (module, *options)),
    }
    twins = types.new_class(kind.__name__, (kind,), exec_body=lambda body: body.update(members))
    type.__setattr__(twins, "forward", _TwinForward())  # or `__init_subclass__` may wrap it
    twin: Model = object.__new__(twins)
    object.__setattr__(twin, "__dict__", vars(module))
    object.__setattr__(twin, "_replayed_forward", ForwardPass(module, *options))
    return twin


class _TwinForward:
    """Finds a twin's `forward`, which the shared `__dict__` must not hold.

    Lightning and accelerate assign a wrapper of it, and that goes beside it too.
    """

    def __get__(self, twin: nn.Module | None, owner: type[nn.Module]) -> object:
        return owner.__mro__[1].forward if twin is None else twin._replayed_forward  # type: ignore[attr-defined]

    def __set__(self, twin: nn.Module, forward: object) -> None:
        object.__setattr__(twin, "_replayed_forward", forward)
