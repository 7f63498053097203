"""From a request to its answer, in words and as JSON."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator

import torch

from amonarch.planner.blueprints import Blueprint
from amonarch.planner.jobs import Choices, Figures, Request, Unplannable
from amonarch.planner.script import script_for
from amonarch.planner.search import Limits, Search, fewest_gpus, tp_degrees
from amonarch.planner.trials import run_trial, usable_memory
from amonarch.simulator.model.costs import flop_rate
from amonarch.simulator.model.spec import HardwareSpec
from amonarch.simulator.reports.table import aligned

_HEADER = (
    *("dp", "fsdp", "tp", "micro-batch", "accumulation", "recompute", "keep gathered"),
    *("tokens/s", "MFU", "peak GB", "exposed comm.", "fits"),
)


class Advice:
    """`starting` hears of each plan as its simulation starts, with the share of the work done."""

    def __init__(
        self,
        blueprint: Blueprint,
        request: Request,
        hardware: HardwareSpec,
        starting: Callable[[Choices, float], object] = lambda *_: None,
    ) -> None:
        self._blueprint, self._request, self._hardware = blueprint, request, hardware
        self._starting = starting
        self._limits = limits = _limits(blueprint, request, hardware)
        self.plans = Search(request, limits, self._simulate).run()
        self.best = best = self.plans[0]
        self.enough = None if best.fits else fewest_gpus(request, limits, best, self._simulate)
        # Under `tp`, ranks may repeat each other's products, and those are no work of the model's.
        whole = [plan for plan in self.plans if plan.choices.tp == 1]
        alone = Choices(1, 1, 1, 1, 1, False, False)
        forward = whole[0].forward_flops if whole else self._forward_flops(alone)
        self._flops_per_token = 3 * forward

    def _simulate(self, choices: Choices, done: float) -> Figures:
        self._starting(choices, done)
        return run_trial(self._blueprint, choices, self._request.seq).figures(self._hardware)

    def _forward_flops(self, choices: Choices) -> float:
        return run_trial(self._blueprint, choices, self._request.seq, trains=False).forward_flops

    def _mfu(self, plan: Figures) -> float:
        peak = plan.choices.gpus * flop_rate(self._hardware, torch.bfloat16)
        return plan.tokens_per_second * self._flops_per_token / peak

    def text(self) -> str:
        blueprint, request, best = self._blueprint, self._request, self.best
        count = blueprint.parameters
        size = f"{count / 1e9:.1f} billion" if count >= 1e9 else f"{count:,}"
        parts = [
            f"{blueprint.class_name} with {size} parameters, in sequences of {request.seq:,} "
            f"tokens, on {request.gpus} x {self._hardware.name}.\n"
            f"Each GPU has {self._limits.memory / 1e9:.1f} GB for tensors.",
            aligned([_HEADER, *map(self._row, self.plans)], right=range(len(_HEADER))),
        ]
        if not blueprint.ships_plan and request.tp is None and request.gpus > 1:
            parts.append(f"{blueprint.class_name} ships no plan for tp, so none was tried.")
        if not best.fits:
            return "\n\n".join([*parts, *self._shortage()])
        parts.append(
            f"The best plan takes {best.seconds:.3g} s for a step of {best.choices.batch:,} "
            "sequences. This runs it:"
        )
        script = script_for(blueprint, best.choices, request.seq, self._limits.per_host)
        return "\n\n".join([*parts, script.rstrip()])

    def _row(self, plan: Figures) -> list[str]:
        return [
            *(_cell(value) for value in plan.choices),
            f"{plan.tokens_per_second:,.0f}",
            f"{self._mfu(plan):.1%}",
            f"{plan.peak / 1e9:.1f}",
            f"{plan.exposed / plan.seconds:.1%}",
            "yes" if plan.fits else "NO",
        ]

    def _shortage(self) -> Iterator[str]:
        held = sorted(self.best.holders.items(), key=lambda pair: -pair[1])
        yield (f"No plan fits. The smallest needs {self.best.peak / 1e9:.1f} GB, which hold:")
        yield aligned([(f"{nbytes / 1e9:8.1f} GB", name) for name, nbytes in held], right=[0])
        if self.enough is None:
            yield (
                "More GPUs would not help, since each keeps its own activations and gathered "
                "weights. Lower --seq, or leave more of the choices to the search."
            )
            return
        choices = self.enough.choices
        yield (
            f"The fewest GPUs that would do are {choices.gpus}. This plan takes "
            f"{self.enough.peak / 1e9:.1f} GB of each:\n  --gpus {choices.gpus} {choices.flags}"
        )

    def json(self) -> str:
        """The best plan, with all of them under `plans`."""
        found = self._entry(self.best) | {"plans": [*map(self._entry, self.plans)]}
        if not self.best.fits:
            found["fewest_gpus"] = self.enough and self.enough.choices.gpus
        return json.dumps(found)

    def _entry(self, plan: Figures) -> dict[str, object]:
        return {
            "tokens_per_second": plan.tokens_per_second,
            "step_ms": 1e3 * plan.seconds,
            "peak_gb": plan.peak / 1e9,
            "fits": plan.fits,
            "mfu": self._mfu(plan),
            "exposed_ms": 1e3 * plan.exposed,
            **plan.choices._asdict(),
            "batch": plan.choices.batch,
            "memory_gb": {name: nbytes / 1e9 for name, nbytes in plan.holders.items()},
        }


def _cell(value: int) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


def _limits(blueprint: Blueprint, request: Request, hardware: HardwareSpec) -> Limits:
    """Refuses what the model cannot do."""
    name, per_host = blueprint.class_name, hardware.devices_per_host or request.gpus
    if blueprint.longest is not None and request.seq > blueprint.longest:
        raise Unplannable(
            f"{name} has learned positions for {blueprint.longest} tokens, fewer than --seq "
            f"{request.seq}. Lower --seq, or raise the number of positions in its config.json"
        )
    if (request.tp or 1) > 1 and not blueprint.ships_plan:
        raise Unplannable(f"{name} ships no plan for tensor parallelism; leave out --tp")
    if request.recompute and not blueprint.recomputing:
        raise Unplannable(f"{name} has no activation checkpointing; leave out --recompute")
    most = per_host if blueprint.ships_plan else 1
    degrees = [tp for tp in range(1, most + 1) if (blueprint.heads or tp) % tp == 0]
    limits = Limits(degrees, bool(blueprint.recomputing), usable_memory(hardware), per_host)
    if not tp_degrees(request, limits):
        raise Unplannable(request.batch_objection())
    return limits
