"""Random ops of a CUDA graph. Each generator costs two launches a replay, so most share one."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import torch

from amonarch.protocol.commands import Call, Parameter, Seed
from amonarch.protocol.op_commands import unpack_op
from amonarch.worker import rng
from amonarch.worker.replay.program import Instruction


def seed_of(step: Instruction, parameters: Sequence[object] | None = None) -> Seed | None:
    """Without `parameters`, its value may be a `Parameter`."""
    command = step.command if parameters is None else step.bound(parameters)
    if step.op is not None:
        return unpack_op(command, step.op.spec).seed
    return command.seed if isinstance(command, Call) else None


class SharedDraws:
    """A stream's ops whose seeds vary over the same ranks draw in turn, from the first's seed.

    An op whose seed comes again, as under activation checkpointing, draws from that seed alone.
    Replays that run without the graph draw the same, so ranks agree whichever way each runs.
    """

    def __init__(self, steps: Sequence[tuple[int, Instruction]], rank: int) -> None:
        seeded = [(part, step, seed) for part, step in steps if (seed := seed_of(step)) is not None]
        uses = collections.Counter(repr(seed[0]) for *_, seed in seeded)
        firsts: dict[object, Instruction] = {}
        self._rank = rank
        self._sharing: list[Instruction] = []
        self._seeders: list[tuple[Instruction, torch.Generator]] = []
        #: By the number of each step that draws on the device.
        self.generators: dict[int, torch.Generator] = {}
        for part, step, (value, variations) in seeded:
            if step.op is None or step.op.spec.source is not None:
                continue
            if any(output.meta.device == "cpu" for output in step.op.promised[:1]):
                continue
            shares = isinstance(value, Parameter) and uses[repr(value)] == 1
            first = firsts.setdefault((part, variations), step) if shares else step
            if first is step:
                self._seeders.append((step, torch.Generator("cuda")))
                self.generators[step.number] = self._seeders[-1][1]
            self.generators[step.number] = self.generators[first.number]
            self._sharing += [step] * shares

    def distinct(self) -> list[torch.Generator]:
        return [generator for _, generator in self._seeders]

    def reseed(self, parameters: Sequence[object]) -> None:
        for step, generator in self._seeders:
            generator.manual_seed(rng.seed_for(self._rank, self._bound(step, parameters)))

    def by_seed(self, parameters: Sequence[object]) -> dict[int, torch.Generator]:
        """For a replay that runs op by op."""
        return {self._bound(s, parameters)[0]: self.generators[s.number] for s in self._sharing}

    def _bound(self, step: Instruction, parameters: Sequence[object]) -> Seed:
        seed = seed_of(step, parameters)
        assert seed is not None
        return seed
