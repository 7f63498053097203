"""A stand-in for `Tensor.data`, whose writes no version counter of torch's sees."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable

import torch

from amonarch.torch_compat.dispatcher import Function


class DataAttribute:
    """`got` takes a tensor and its `.data`, and gives what the reader is to get.

    `setter` takes the earlier setter, a tensor and its new `.data`.
    """

    def __init__(
        self, got: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], setter: Function
    ) -> None:
        self._earlier = inspect.getattr_static(torch.Tensor, "data")
        self._got, self._set = got, functools.partial(setter, self._earlier.__set__)

    def __get__(self, tensor: torch.Tensor | None, owner: type | None = None) -> object:
        data = self._earlier.__get__(tensor, owner)
        # The class still shows torch's own, since `__torch_function__` knows `.data` by that.
        if tensor is None or torch.compiler.is_compiling():
            return data
        return self._got(tensor, data)

    def __set__(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        (self._earlier.__set__ if torch.compiler.is_compiling() else self._set)(tensor, value)
