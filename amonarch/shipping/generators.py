"""Generators of random numbers: torch's, Python's and numpy's.

A function draws from a generator's current state, and the controller's copy then jumps to a state
that follows from the old one. So one seed gives one run, but only the first call's numbers equal
those of a local run. In a replay, the generators of numpy and `random` take their seed from
torch's. A generator in an imported module is a variable like any other: each worker goes on with
its own copy until the controller uses or reseeds it.
"""

from __future__ import annotations

import functools
import hashlib
import random
import struct
from collections.abc import Callable
from typing import Any

import numpy
import numpy.random
import torch

from amonarch.torch_compat.dispatcher import NoDispatchHooks, NoFunctionHooks

AnyGenerator = (
    torch.Generator
    | random.Random
    | numpy.random.Generator
    | numpy.random.RandomState
    | numpy.random.BitGenerator
)

# A CPU generator's state: its seed, a position that is used up, and a Mersenne twister's words.
# Zeros follow, for "no normal sample is left over".
_STATE_HEAD = struct.Struct("QiiQ")
_WORDS = 624
_STATE_BYTES = len(torch.Generator().get_state())


def reseed(generator: torch.Generator, seed: int, shown: int | None = None) -> torch.Generator:
    """With all 64 bits. On the CPU, `manual_seed` keeps 32, which repeat within 100,000 seeds.

    There, `initial_seed()` afterwards gives `shown`, if that is set.
    """
    if generator.device.type != "cpu":
        return generator.manual_seed(seed)
    state = bytearray(_STATE_BYTES)
    _STATE_HEAD.pack_into(state, 0, seed if shown is None else shown, 1, 1, 0)
    words = hashlib.shake_128(seed.to_bytes(8, "little")).digest(4 * _WORDS)
    slots = numpy.frombuffer(state, numpy.uint64, _WORDS, _STATE_HEAD.size)
    slots[:] = numpy.frombuffer(words, "<u4")
    return generator.set_state(torch.frombuffer(state, dtype=torch.uint8))


def jump(generator: AnyGenerator, salt: int = 0) -> None:
    """Moves to a state that follows from this one and `salt`, and is far from any of its draws."""

    def seed_after(draw: object) -> int:
        digest = hashlib.blake2b(repr((draw, salt)).encode(), digest_size=8).digest()
        return int.from_bytes(digest)

    if isinstance(generator, numpy.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, torch.Generator):
        with NoFunctionHooks(), NoDispatchHooks():
            draw = torch.empty(2, dtype=torch.int64, device=generator.device)
            seed = seed_after(draw.random_(generator=generator).tolist())
            reseed(generator, seed, generator.initial_seed())
    elif isinstance(generator, random.Random):
        generator.seed(seed_after(generator.getrandbits(128)))
    elif isinstance(generator, numpy.random.RandomState):
        kind = getattr(numpy.random, generator.get_state(legacy=False)["bit_generator"])
        fresh = numpy.random.RandomState(kind(seed_after(generator.bytes(16))))
        generator.set_state(fresh.get_state(legacy=False))
    else:
        # Through pickle's protocol, which also replaces the sequence that `spawn()` reads.
        bits = type(generator)(seed_after(generator.random_raw(4).tolist()))
        generator.__setstate__(bits.__reduce__()[2])  # type: ignore[attr-defined]


def restorer(value: object) -> Callable[[], None] | None:
    """What takes back the later draws of one of Python's or numpy's generators."""
    if isinstance(value, numpy.random.Generator):
        value = value.bit_generator
    if isinstance(value, numpy.random.BitGenerator):
        return functools.partial(setattr, value, "state", value.state)
    if isinstance(value, numpy.random.RandomState):
        return functools.partial(value.set_state, value.get_state(legacy=False))
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    return None


def _processes_own() -> tuple[AnyGenerator, ...]:
    draws: Any = (random.random, numpy.random.random)
    return torch.default_generator, draws[0].__self__, draws[1].__self__


def _own_generator(position: int) -> AnyGenerator:
    return _processes_own()[position]


def reduce_shared(generator: object) -> tuple[object, ...] | None:
    """For a generator that each process has for itself, as behind `from random import randint`."""
    if type(generator) is random.SystemRandom:
        return random.SystemRandom, ()
    owns = enumerate(_processes_own())
    return next(((_own_generator, (at,)) for at, own in owns if generator is own), None)


def reduce_torchs(generator: torch.Generator) -> tuple[object, ...]:
    """Torch's own pickle has an address in it, so equal states would not give equal bytes."""
    with NoFunctionHooks(), NoDispatchHooks():
        state = generator.get_state().numpy().tobytes()
    return _torch_generator, (generator.device, state)


def _torch_generator(device: torch.device, state: bytes) -> torch.Generator:
    with NoFunctionHooks(), NoDispatchHooks():
        tensor = torch.frombuffer(bytearray(state), dtype=torch.uint8)
        return torch.Generator(device).set_state(tensor)
