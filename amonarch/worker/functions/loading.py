"""A user's function as a worker keeps it, and loads it for each call."""

from __future__ import annotations

import contextlib
import functools
import pickle
import pkgutil
import types
from collections.abc import Callable, Iterator, MutableSet

from amonarch.protocol.commands import (
    FunctionSpec,
    Seed,
)
from amonarch.protocol.shipments import Shipment
from amonarch.shipping.generators import AnyGenerator, jump
from amonarch.shipping.objects import fill
from amonarch.shipping.op_names import extend_path
from amonarch.worker import rng
from amonarch.worker.functions import variables


class Function:
    """Loaded by each call, so that an import error is that call's, and no state is left over."""

    def __init__(self, spec: FunctionSpec) -> None:
        self.name = spec.name
        self.spec = spec
        self._is_new = True

    @functools.cached_property
    def shipment(self) -> Shipment:
        shipment: Shipment = pickle.loads(self.spec.payload)
        return shipment

    @functools.cached_property
    def copies(self) -> MutableSet[types.FunctionType] | None:
        """Where to note the code that comes by value, if later calls may update its variables."""
        kept = any(binding.holder.copied for binding in self.shipment.bindings)
        return variables.copies if kept else None

    @contextlib.contextmanager
    def loaded(self, patience: float) -> Iterator[Callable[..., object]]:
        """The function, with the user's modules as they were on the controller."""
        shipment = self.shipment
        if self._is_new:
            extend_path(self.spec.path)
        variables.catch_up(shipment.reloads)
        variables.check_reloaded(change.holder.module for change in shipment.bindings)
        with variables.in_force(shipment.bindings, patience):
            if self.copies is None:
                loaded = pickle.loads(shipment.function)
            else:
                loaded = fill(shipment.function, (), self.copies)
            function = pkgutil.resolve_name(loaded) if isinstance(loaded, str) else loaded
            variables.check_reloaded([getattr(function, "__module__", "")])
            self._is_new = False
            yield function

    def load(self) -> Callable[..., object]:
        """For a process that runs nothing else."""
        with self.loaded(0) as function:
            return function

    def generators(self, rank: int, seed: Seed) -> list[AnyGenerator]:
        """In the order of their slots."""
        generators = [pickle.loads(state) for state in reversed(self.shipment.generators)]
        value, variations = seed
        if generators and (self.shipment.recorded or variations):
            salt = rng.seed_for(rank, (value if self.shipment.recorded else 0, variations))
            for position, generator in enumerate(generators):
                jump(generator, salt + position)
        return generators
