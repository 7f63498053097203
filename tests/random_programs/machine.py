"""The Hypothesis state machine: it chooses the steps, and the writer words them."""

import random
from typing import NamedTuple
from unittest import mock

import hypothesis
from hypothesis import stateful, strategies
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants

from random_programs.writer import INNER_STEPS, Writer

STEPS = (*INNER_STEPS, "forget", "fetch", "wait", "cancel", "task", "coalesce", "contend", "define")
_SEEDS = strategies.integers(0, 2**32)
_SHORTEST, _LONGEST = 8, 30


class Program(NamedTuple):
    source: str
    kinds: list[str]


class Machine(stateful.RuleBasedStateMachine):
    """A step draws one seed for all its choices, since a draw costs more than most steps do."""

    def __init__(self, found, salt):
        super().__init__()
        self.found, self.writer = found, Writer()
        self.writer.random = random.Random(salt)

    def take(self, kind, seed):
        writer = self.writer
        # Hypothesis repeats numbers and whole openings, and programs should differ all the same.
        writer.random = random.Random(seed + writer.random.getrandbits(32))
        if len(writer.lines) < _LONGEST:
            writer.step(kind)

    @stateful.initialize(seed=_SEEDS)
    def start(self, seed):
        for kind in ("make", "view"):
            self.take(kind, seed)

    def teardown(self):
        if not self.writer.functions:  # or the compiled run would have nothing to replay
            self.take("define", 0)
        if len(self.writer.lines) >= _SHORTEST:
            source = "\n".join(self.writer.lines)
            self.found[source] = Program(source, self.writer.kinds)


def _rule(kind):
    def take(self, seed):
        self.take(kind, seed)

    take.__name__ = kind
    return stateful.rule(seed=_SEEDS)(take)


for _kind in STEPS:
    setattr(Machine, _kind, _rule(_kind))


def programs(count, seed):
    """`count` different programs, the same ones for the same seed."""
    seen = set()
    settings = hypothesis.settings(
        max_examples=min(count, 25),
        stateful_step_count=7,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        database=None,
        deadline=None,
    )
    seeds = random.Random(seed)
    while True:
        found = {}
        factory = hypothesis.seed(seeds.random())(
            lambda found=found: Machine(found, seeds.random())
        )
        # Hypothesis also draws the numbers in our source, so any edit would change the programs.
        with mock.patch.multiple(providers, _get_local_constants=Constants, CONSTANTS_CACHE={}):
            stateful.run_state_machine_as_test(factory, settings=settings)
        for source, program in found.items():
            if hash(source) not in seen:
                seen.add(hash(source))
                yield program
                if len(seen) == count:
                    return
