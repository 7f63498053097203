"""Python's operators on handles, and their commonest methods.

Torch's operators turn any `TypeError`, and so any `UsageError`, into `NotImplemented`. `a + b`
would then lose its message, and `a == b` would silently be `False`.
"""

from __future__ import annotations

import dis
import numbers
import sys
from types import FrameType

import torch

from amonarch.dispatch.intercept import MESH_MODE, as_method
from amonarch.dispatch.shortcuts.calls import Operator, as_operator
from amonarch.errors import LocalTensor
from amonarch.handles.handle import Handle
from amonarch.torch_compat.dispatcher import Function
from amonarch.torch_compat.tensors import TensorBase

_ARITHMETIC = {
    **{name: name for name in ("add", "sub", "mul", "pow", "matmul")},
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
}
_DIRECT = {
    f"__{prefix}{name}__": _ARITHMETIC[name] + suffix
    for name in ("add", "sub", "mul", "truediv")
    for prefix, suffix in (("", ""), ("i", "_"))
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
#: Those that models and optimizers call most.
_METHODS = (
    *("view", "reshape", "transpose", "permute", "unsqueeze", "expand", "contiguous", "to"),
    *("t", "size", "numel", "neg", "rsqrt", "clone"),
    *("float", "pow", "mean", "sqrt", "mul_", "add_", "lerp_", "addcmul_", "addcdiv_"),
)
_BINARY_OP = dis.opmap["BINARY_OP"]
_IN_PLACE_ARGUMENTS = range(13, 26)


class WithOperators(Handle):
    """On `NotImplemented`, each calls its named function, which raises the real error."""


def _define(name: str, named: Function, reflected: bool = False) -> None:
    inherited = getattr(torch.Tensor, name, None)
    if inherited is None:
        return

    def operator(self: Handle, other: object) -> object:
        if reflected and isinstance(other, torch.Tensor):
            _refuse_in_place(sys._getframe(1))
        result = inherited(self, other)
        if result is NotImplemented and isinstance(other, torch.Tensor | numbers.Number):
            return named(self, other)
        return result

    defined: Operator = operator
    if name in _DIRECT:
        defined = as_operator(getattr(TensorBase, _DIRECT[name]), MESH_MODE, operator)
    defined.__name__ = defined.__qualname__ = name
    setattr(WithOperators, name, defined)


def _refuse_in_place(frame: FrameType) -> None:
    """`local += handle` gets here once torch has swallowed its refusal."""
    opcode, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    if opcode == _BINARY_OP and argument in _IN_PLACE_ARGUMENTS:
        raise LocalTensor(
            "the left side is a local tensor, and a remote value cannot be written into it; "
            "make it inside mesh.activate(), or bring the value here with fetch_shard()"
        )


def _swapped(function: Function) -> Function:
    return lambda self, other: function(other, self)


for _name, _function in _ARITHMETIC.items():
    _define(f"__{_name}__", getattr(torch, _function))
    _define(f"__r{_name}__", _swapped(getattr(torch, _function)), reflected=True)
    if hasattr(torch.Tensor, f"{_function}_"):
        _define(f"__i{_name}__", getattr(torch.Tensor, f"{_function}_"))
for _name in _COMPARISONS:
    _define(f"__{_name}__", getattr(torch, _name))
for _name in _METHODS:
    setattr(WithOperators, _name, as_method(_name))
WithOperators.__neg__ = WithOperators.neg  # type: ignore[method-assign]
