"""Random numbers. Each random command brings its own seed, so streams share no state."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from amonarch.protocol.commands import Seed
from amonarch.shipping.generators import reseed
from amonarch.torch_compat.dispatcher import DispatchMode
from amonarch.torch_compat.operators import OpOverload, schema_of

#: Where a function's draws have come to, by type of device.
States = dict[str, torch.Tensor]

_CPU = torch.device("cpu")
# Some kernels, and all users' functions, draw from torch's global generators.
_one_kernel = threading.RLock()
_one_function = threading.Lock()


def seed_for(rank: int, seed: Seed) -> int:
    value, variations = seed
    if not variations:
        return value
    position = [v.layout.position(rank, v.dims) for v in variations if rank in v.layout.ranks]
    return int.from_bytes(hashlib.blake2b(repr((value, position)).encode(), digest_size=8).digest())


@functools.cache
def with_generator(op: OpOverload) -> OpOverload | None:
    """The overload of `op` that takes a `generator`, if there is one."""

    def parameters(overload: OpOverload) -> list[tuple[str, str]]:
        return [(arg.name, str(arg.type)) for arg in schema_of(overload).arguments]

    wanted = [parameter for parameter in parameters(op) if parameter[0] != "generator"]
    for name in op.overloadpacket.overloads():
        overload = getattr(op.overloadpacket, name)
        found = parameters(overload)
        if len(found) > len(wanted) and [p for p in found if p[0] != "generator"] == wanted:
            return overload
    return None


def pass_generator(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], generator: torch.Generator
) -> tuple[Sequence[object], Mapping[str, object]]:
    position = [arg.name for arg in schema_of(op).arguments].index("generator")
    if position < len(args):
        return (*args[:position], generator, *args[position + 1 :]), kwargs
    return args, {**kwargs, "generator": generator}


def _global_generators(device: str) -> list[torch.Generator]:
    if device == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]
    return [torch.default_generator]


@contextlib.contextmanager
def seeded_kernel(seed: int, device: str) -> Iterator[None]:
    """For a kernel that takes no generator."""
    generator = _global_generators(device)[-1]
    with _one_kernel:
        state = generator.get_state()
        reseed(generator, seed)
        try:
            yield
        finally:
            generator.set_state(state)


@contextlib.contextmanager
def as_default(generator: torch.Generator) -> Iterator[None]:
    """The same for a CUDA generator that goes on from its last draw, even in a graph's capture."""
    default = _global_generators("cuda")[-1]
    with _one_kernel:
        state = default.graphsafe_get_state()
        default.graphsafe_set_state(generator)
        try:
            yield
        finally:
            default.graphsafe_set_state(state)


@contextlib.contextmanager
def seeded_function(seed: int, device: str, states: States | None = None) -> Iterator[None]:
    """Seeds the global generators, unless a function on another stream is using them.

    One that runs in several goes keeps its place in `states`.
    """
    used: dict[str, torch.Generator] = {}

    def start(generator: torch.Generator) -> torch.Generator:
        used[on := generator.device.type] = generator
        return (
            generator.set_state(states[on]) if states and on in states else reseed(generator, seed)
        )

    has_globals = _one_function.acquire(blocking=False)
    try:
        if has_globals:
            with _one_kernel:
                for generator in _global_generators(device):
                    start(generator)
            yield
        else:
            with _OwnGenerators(start):
                yield
    finally:
        if states is not None:
            with _one_kernel:
                states.update({on: generator.get_state() for on, generator in used.items()})
        if has_globals:
            _one_function.release()


class _OwnGenerators(DispatchMode):
    """Draws what the global generators would have, from generators of its own."""

    def __init__(self, start: Callable[[torch.Generator], torch.Generator]) -> None:
        super().__init__()
        self._generator = functools.cache(lambda on: start(torch.Generator(on)))

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        given = [*args, *kwargs.values()]
        if torch.Tag.nondeterministic_seeded not in op.tags or any(
            isinstance(arg, torch.Generator) for arg in given
        ):
            return op(*args, **kwargs)
        devices = (arg.device for arg in given if isinstance(arg, torch.Tensor))
        named = kwargs.get("device")
        device = (named if isinstance(named, torch.device) else next(devices, _CPU)).type
        overload = with_generator(op)
        if overload is not None and device != "meta":
            args, kwargs = pass_generator(overload, args, kwargs, self._generator(device))
            return overload(*args, **kwargs)
        seed = torch.empty((), dtype=torch.int64).random_(generator=self._generator("cpu"))
        with seeded_kernel(int(seed), device):
            return op(*args, **kwargs)
