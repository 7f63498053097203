"""`remote`, with the type that a call has under each `propagate`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal, Protocol, TypeVar, overload

from amonarch.controller.future import Future
from amonarch.functions.remote import P, Propagate, Remote, T

Plain = TypeVar("Plain", bound=complex | float | int | str | bytes | None)
_Promises = Callable[..., object] | Literal["cached", "mocked"]


# A call's type follows `propagate`. One that yields no handle gives a future of its result.


class _Promising(Protocol):
    @overload
    def __call__(self, fn: Callable[P, Plain], /) -> Remote[P, Plain, Future[Plain]]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, fn: Callable[P, T], /) -> Remote[P, T, T]: ...


@overload
def remote(
    fn: Callable[P, T],
    *,
    propagate: None = None,
    mutates: Iterable[str] = (),
    cost: float | None = None,
) -> Remote[P, T, Future[T]]: ...
@overload
def remote(
    fn: Callable[P, T],
    *,
    propagate: Literal["inspect"],
    mutates: Iterable[str] = (),
    cost: float | None = None,
) -> Remote[P, T, Future[None]]: ...
@overload
def remote(  # type: ignore[overload-overlap]
    fn: Callable[P, Plain],
    *,
    propagate: _Promises,
    mutates: Iterable[str] = (),
    cost: float | None = None,
) -> Remote[P, Plain, Future[Plain]]: ...
@overload
def remote(
    fn: Callable[P, T],
    *,
    propagate: _Promises,
    mutates: Iterable[str] = (),
    cost: float | None = None,
) -> Remote[P, T, T]: ...
@overload
def remote(
    fn: str, *, propagate: Propagate = None, mutates: Iterable[str] = (), cost: float | None = None
) -> Remote[..., Any]: ...
@overload
def remote(
    fn: Callable[P, T],
    *,
    propagate: str,
    mutates: Iterable[str] = (),
    cost: float | None = None,
) -> Remote[P, T]: ...
@overload
def remote(
    *, propagate: None = None, mutates: Iterable[str] = (), cost: float | None = None
) -> Callable[[Callable[P, T]], Remote[P, T, Future[T]]]: ...
@overload
def remote(
    *, propagate: Literal["inspect"], mutates: Iterable[str] = (), cost: float | None = None
) -> Callable[[Callable[P, T]], Remote[P, T, Future[None]]]: ...
@overload
def remote(
    *, propagate: _Promises, mutates: Iterable[str] = (), cost: float | None = None
) -> _Promising: ...
@overload
def remote(
    *, propagate: str, mutates: Iterable[str] = (), cost: float | None = None
) -> Callable[[Callable[P, T]], Remote[P, T]]: ...
def remote(
    fn: Callable[..., object] | str | None = None,
    *,
    propagate: Propagate = None,
    mutates: Iterable[str] = (),
    cost: float | None = None,
) -> object:
    """Makes a function, or the dotted path of one, run on the workers. Also a decorator.

    `propagate` says how the controller learns the result: `None` for a `Future` of it; a callable
    that computes it on shape-only tensors; "mocked", for the function itself as that callable;
    "cached", to learn it from the first call; or "inspect", for no result.
    `mutates` names the parameters that the function writes to. `cost` is the seconds that a call
    takes in the simulator; without it, a "mocked" function is charged for the ops that it runs.
    """
    if fn is None:
        return functools.partial(remote, propagate=propagate, mutates=mutates, cost=cost)
    return Remote(fn.fn if isinstance(fn, Remote) else fn, propagate, mutates, cost)
