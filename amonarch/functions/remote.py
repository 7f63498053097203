"""A user's function that runs on the workers, and the checks that each call of it passes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import numbers
import operator
import pickle
import pkgutil
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeGuard, overload

import torch
from typing_extensions import TypeVar

from amonarch.controller.future import Future, combine
from amonarch.errors import LocalTensor, UsageError
from amonarch.functions.calls import Invocation
from amonarch.functions.gradients import claim_before_call, expect_gradients, out_of_reach
from amonarch.functions.iteration import iterate
from amonarch.functions.packing import SLOT_TYPES, Cargo, Packer, bare_skeleton, pickled
from amonarch.functions.process_groups import ProcessGroup
from amonarch.functions.propagation import propagate
from amonarch.handles import scope
from amonarch.handles.caches import remember
from amonarch.handles.capture import open_capture, refuse_read
from amonarch.handles.handle import AnyHandle, Handle, OpaqueHandle, ref_of
from amonarch.handles.issue import check_access, common_place
from amonarch.handles.mesh import Mesh, place_on
from amonarch.handles.place import Place
from amonarch.movement.resharding import make_whole
from amonarch.protocol.commands import Output, Promise
from amonarch.protocol.geometry import Layout
from amonarch.protocol.metadata import Meta, check_plain
from amonarch.shipping import opaque, trees
from amonarch.shipping.plain_values import ATOMS
from amonarch.shipping.user_code import parameters_of
from amonarch.torch_compat.settings import current_settings

P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T")
Item = TypeVar("Item")
Called = TypeVar("Called", default=Any)

Propagate = Callable[..., object] | str | None

_MODES = ("cached", "inspect", "mocked")
_CACHED_SIGNATURES = 1024
_ONLY_PARTS = (
    "A remote function runs on each rank, and would take that rank's part for the whole. Pass the "
    "parts with local(tensor), and join its results with assemble(); or give every rank the whole "
    "with shard(tensor, mesh)"
)
_LEAVES = (torch.Tensor, OpaqueHandle, ProcessGroup)


# The type parameters are the function's arguments, its result, and what a call gives.
class Remote(Generic[P, T, Called]):
    """A function that runs once on each rank. Make one with `remote`."""

    def __init__(
        self,
        fn: Callable[P, T] | str,
        propagate: Propagate,
        mutates: Iterable[str],
        cost: float | None,
    ) -> None:
        if not (callable(fn) or isinstance(fn, str)):
            raise TypeError(f"remote() takes a callable or a dotted path, not {fn!r}")
        if inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
            raise TypeError("a remote function runs on a stream, in order; define it without async")
        if not (propagate is None or callable(propagate) or propagate in _MODES):
            raise ValueError(
                f"propagate must be None, a callable or one of {_MODES}: {propagate!r}"
            )
        if cost is not None and not (isinstance(cost, numbers.Real) and 0 <= cost < math.inf):
            raise ValueError(f"cost must be a number of seconds, not {cost!r}")
        if callable(fn):
            functools.update_wrapper(self, fn, updated=())
        self.fn = fn
        self.name = fn if isinstance(fn, str) else getattr(fn, "__name__", type(fn).__name__)
        self.propagate = propagate
        self.mutates = (mutates,) if isinstance(mutates, str) else tuple(mutates)
        self.cost = cost
        self._promises: dict[object, Promise] = {}
        self._signature = _signature_of(fn, resolve=bool(self.mutates))
        if self._signature is not None and not _takes_any_keyword(self._signature):
            for name in set(self.mutates) - self._signature.parameters.keys():
                raise ValueError(
                    f"`mutates` names {name!r}, but the parameters of {self.name} are "
                    f"{list(self._signature.parameters)}"
                )

    def __repr__(self) -> str:
        return f"<remote function {self.name}>"

    def __reduce__(self) -> tuple[object, ...]:
        # On a worker, one remote function calls another as the plain function that it is.
        return _plain, (self.fn,)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @overload
    def __get__(self, instance: None, owner: object = None) -> Self: ...
    @overload
    def __get__(
        self: Remote[Concatenate[Any, Q], T, Called], instance: object, owner: object = None
    ) -> Callable[Q, Called]: ...
    def __get__(self, instance: Any, owner: object = None) -> object:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Called:
        if opaque.in_worker:
            return _plain(self.fn)(*args, **kwargs)  # type: ignore[return-value]
        if inspect.isgeneratorfunction(self.fn):
            raise TypeError(
                f"{self.name} yields, so use `async for item in {self.name}.iterate(...)`, or "
                "give it to create_pipe()"
            )
        call, captures = self._invocation(args, kwargs)
        if self.propagate == "inspect":
            return call.for_effects()  # type: ignore[return-value]
        if self.propagate is None:
            if (capture := open_capture()) is not None and capture.recording:
                raise UsageError(
                    f"{self.name} has no propagator, so its results are unknown until it has run, "
                    "and it cannot be recorded; give it one with remote(..., propagate=...)"
                )
            return call.learned()  # type: ignore[return-value]
        if self.propagate == "cached":
            return self._call_cached(call)
        run = _plain(self.fn) if self.propagate == "mocked" else self.propagate
        assert callable(run)
        if captures:  # the function itself comes first among the arguments
            run = operator.call if self.propagate == "mocked" else _without_first(run)
        device = call.place.mesh.device.type
        watched = self.propagate == "mocked" and self.cost is None
        audience = call.place.controller.spectator() if watched else None
        if audience is not None:
            run = functools.partial(audience.run, run)
        heard: list[tuple[int, str, int]] = []
        assert call.cargo is not None
        generators = call.cargo.shipment.generators
        promise, writes = propagate(
            self.name, run, call.arguments, call.handles, device, heard, generators
        )
        if audience is not None:
            call.cost = audience.rehearsal._replace(collectives=tuple(heard))
        call.writes |= writes.difference(call.withheld)
        expect_gradients(call)
        return call.promised(promise)

    def call_on_shard_and_fetch(
        self, *args: object, shard: Mapping[str, int] | None = None, **kwargs: object
    ) -> Future[T]:
        """Runs on one rank only, and gives its plain result. Omitted coordinates are 0."""
        call, _ = self._invocation(args, kwargs, on_all=False)
        return combine([call.by_value(_one_rank(call, shard))], lambda results: results[0][0])

    def iterate(
        self: Remote[P, Iterator[Item], Called],
        *args: object,
        shard: Mapping[str, int] | None = None,
        **kwargs: object,
    ) -> AsyncGenerator[Item, None]:
        """Runs a generator function on one rank, and gives its plain items to `async for`.

        The generator stays one item ahead of the loop, and other work of its stream runs between
        items. Leaving the loop, or cancelling, closes it. Omitted coordinates are 0.
        """
        call, _ = self._invocation(args, kwargs, on_all=False)
        return iterate(call, _one_rank(call, shard))

    def call_on_all_and_fetch(self, *args: P.args, **kwargs: P.kwargs) -> Future[list[T]]:
        """Runs on every rank, and gives their plain results in rank order."""
        call, _ = self._invocation(args, kwargs)
        return call.by_value(call.place.layout)

    def _call_cached(self, call: Invocation) -> Any:
        # Not their spreads: how ranks relate does not change the shapes that a function returns.
        metas = tuple(ref_of(handle).signature.meta for handle in call.handles)
        modes = (current_settings(), torch.is_autocast_enabled(call.place.mesh.device.type))
        key = (call.place.mesh, call.arguments, metas, modes)
        promise = self._promises.get(key)
        if promise is not None:
            return call.promised(promise) if promise.slots else call.learned()
        refuse_read(f"the first call of {self.name} with these shapes")

        def learn(skeleton: bytes, metas: list[Meta | None]) -> None:
            nonlocal promise
            promise = Promise(skeleton, tuple(Output(meta) if meta else None for meta in metas))
            remember(self._promises, key, promise, _CACHED_SIGNATURES)

        future = call.learned(learn)
        result = future.result()
        return result if promise and promise.slots else future

    def _invocation(
        self, args: tuple[object, ...], kwargs: dict[str, object], on_all: bool = True
    ) -> tuple[Invocation, bool]:
        """Pickled anew for each call, so that the function sees its globals as they are now."""
        named = self._bind(args, kwargs)
        packers = [Packer(SLOT_TYPES)]
        function, captured = pickled(f"the function {self.name}", self.fn, packers[0])
        if captures := bool(captured or packers[0].generators):
            function, args = pickle.dumps(operator.call), (self.fn, *args)
            del packers[0]
        if not kwargs and (arguments := bare_skeleton(args)):
            handles: list[Any] = list(args)
            gradients = {}
        else:
            packers.append(packer := Packer(SLOT_TYPES))
            arguments, handles = pickled(f"the arguments of {self.name}", (args, kwargs), packer)
            gradients = packer.gradients
        if claim_before_call(handles):
            return self._invocation(args, kwargs, on_all)
        names = self._names_of(handles, named, gradients)
        declared = [named.get(name) for name in self.mutates]
        mutated = pickled(self.name, declared, Packer(SLOT_TYPES))[1] if declared else []
        written = {id(handle) for handle in mutated if not isinstance(handle, ProcessGroup)}
        writes = [at for at, handle in enumerate(handles) if id(handle) in written]
        away = out_of_reach(handles, gradients) if gradients else {}
        withheld = tuple(at for at in away if at not in writes)
        for at in withheld:  # the function may never look at it
            handles[at] = away[at]
        place = self._place_of(handles, names)
        make_whole(handles, names, writes, _ONLY_PARTS)
        groups = [handle for handle in handles if isinstance(handle, ProcessGroup)]
        if groups and not on_all:
            raise UsageError(
                f"{self.name} was given a process group, so it must run on all the group's "
                "ranks; use call_on_all_and_fetch()"
            )
        handles = [h._handle_at(place) if isinstance(h, ProcessGroup) else h for h in handles]
        if on_all:
            held = [g for h in handles if isinstance(h, OpaqueHandle) for g in h.groups]
            handles, names = handles + held, names + ["a process group"] * len(held)
        place.controller.check_open()
        check_access(handles, names, writes)
        call = Invocation(place, self.name, function, arguments, handles, names, writes)
        call.cost = self.cost
        call.gradients = tuple(at for at, handle in enumerate(handles) if id(handle) in gradients)
        call.withheld = withheld
        expect_gradients(call)
        opaques = [handle for handle in handles if isinstance(handle, OpaqueHandle)]
        kept = {key: lead for handle in opaques for key, lead in handle.leads.items()}
        call.cargo = Cargo(self.fn, packers, kept, any(id(h) in written for h in opaques))
        return call, captures

    def _names_of(
        self, handles: Sequence[object], named: dict[str, object], gradients: dict[int, int]
    ) -> list[str]:
        """What errors call each handle. Refuses a local tensor where a remote one was meant."""
        among_tensors = any(isinstance(handle, Handle) for handle in handles)
        labels: dict[int, str] = {}
        for name, value in named.items():
            label, written = f"argument {name!r} of {self.name}", name in self.mutates
            leaves = _leaves_of(value, objects=written)
            for leaf in leaves:
                labels.setdefault(id(leaf), label)
            if (written or among_tensors) and any(map(_is_local, leaves)):
                _refuse_local(leaves if written else _loose_arrays(value), label)
            if isinstance(value, torch.nn.Module):
                labels = dict.fromkeys(map(id, value.parameters()), label) | labels
        for grad, tensor in gradients.items():
            labels.setdefault(grad, f"the .grad of {labels.get(tensor, 'a tensor')}")
        return [labels.get(id(handle), f"a handle passed to {self.name}") for handle in handles]

    def _bind(self, args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, object]:
        if self._signature is None:
            return {str(position): value for position, value in enumerate(args)} | kwargs
        try:
            return kwargs | self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            hint = ". To choose a rank, call_on_shard_and_fetch takes shard={'dp': 1}"
            is_stray = "unexpected keyword" in str(error)
            raise TypeError(f"{self.name}(): {error}{hint * is_stray}") from None

    def _place_of(self, handles: Sequence[AnyHandle | ProcessGroup], names: list[str]) -> Place:
        placed = {at: handle for at, handle in enumerate(handles) if isinstance(handle, AnyHandle)}
        if placed:
            return common_place(list(placed.values()), [names[at] for at in placed])
        return active_place(
            self.name, next((h.mesh for h in handles if isinstance(h, ProcessGroup)), None)
        )


def prepare_call(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Invocation:
    """A call that has not been issued. Its `by_value` can run it on a part of its mesh."""
    return Remote(fn, None, (), None)._invocation(args, kwargs)[0]


def active_place(name: str, fallback: Mesh | None = None) -> Place:
    mesh = scope.active_mesh() or fallback
    if mesh is None:
        raise UsageError(
            f"{name} has no remote argument and no mesh is active, so it has nowhere to run; "
            "call it inside mesh.activate()"
        )
    return place_on(mesh, scope.current().stream)


def _one_rank(call: Invocation, shard: Mapping[str, int] | None) -> Layout:
    layout = call.place.layout
    return layout.slice(layout.coords(layout.rank_at(shard or {})))


def _leaves_of(value: object, objects: bool) -> Sequence[object]:
    if isinstance(value, _LEAVES):
        return [value]
    return [] if type(value) in ATOMS else trees.find(value, _LEAVES, objects=objects)


def _is_local(leaf: object) -> TypeGuard[torch.Tensor]:
    return isinstance(leaf, torch.Tensor) and not isinstance(leaf, Handle)


def _loose_arrays(value: object) -> list[torch.Tensor]:
    """The tensors that do not go by value, as a scalar does, or one that is part of an object."""
    tensors, skeleton = trees.extract(value, torch.Tensor, objects=False, apart=True)
    return [tensors[number] for number in skeleton.apart if tensors[number].dim()]


def _refuse_local(leaves: Iterable[object], label: str) -> None:
    for tensor in filter(_is_local, leaves):
        check_plain(tensor)
        raise LocalTensor(f"{label} is a local tensor; upload it with distribute(tensor, mesh)")


def _plain(fn: Callable[..., T] | str) -> Callable[..., T]:
    return pkgutil.resolve_name(fn) if isinstance(fn, str) else fn


def _without_first(run: Callable[..., T]) -> Callable[..., T]:
    return lambda _, /, *args, **kwargs: run(*args, **kwargs)


def _signature_of(fn: Callable[..., object] | str, resolve: bool) -> inspect.Signature | None:
    if resolve or not isinstance(fn, str):
        with contextlib.suppress(ValueError, TypeError, ImportError, AttributeError):
            return parameters_of(_plain(fn), unwrap=resolve)
    return None


def _takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
