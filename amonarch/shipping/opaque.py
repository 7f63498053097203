"""An object that stays on the worker."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from amonarch.errors import UsageError

T = TypeVar("T")

in_worker = False
#: Set when a worker frees one. Its object may be in a cycle, which only the collector frees.
wants_collection = False


class OpaqueRef(Generic[T]):
    """Wraps a model, a tokenizer or any other object so that a remote function can return it.

    The controller gets a handle, and passes it to later functions.
    """

    def __init__(self, value: T) -> None:
        self._value = value

    @property
    def value(self) -> T:
        """The object itself, which only a remote function can reach."""
        _check_in_worker()
        return self._value

    @value.setter
    def value(self, value: T) -> None:
        _check_in_worker()
        self._value = value

    def __del__(self) -> None:
        global wants_collection
        wants_collection = True

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "this OpaqueRef cannot leave its process. Return it from a remote function to get "
            "a handle, and pass that handle as an argument; to fetch the object, return `.value`"
        )

    if TYPE_CHECKING:  # what the controller's handle adds
        mesh: Any
        stream: Any

        def __await__(self) -> Generator[object, None, OpaqueRef[T]]: ...


def _check_in_worker() -> None:
    if not in_worker:
        raise UsageError(
            "an OpaqueRef's value lives on the workers; pass the OpaqueRef to a remote function "
            "and use `.value` there"
        )
