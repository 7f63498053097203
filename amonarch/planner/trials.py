"""Runs one plan's training step on a simulated mesh, and reads its figures from the timeline."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy
import torch
import torch.nn.functional as F

from amonarch.api.mesh import DeviceMesh
from amonarch.controller.sites import describe
from amonarch.errors import NoValues
from amonarch.handles.mesh import place_on
from amonarch.models.parallelize import place_model
from amonarch.models.placement import Parallelism
from amonarch.models.recipes import Recipe
from amonarch.models.slots import is_blank, slots_of
from amonarch.movement.fetch import ready
from amonarch.planner.blueprints import Blueprint, first_line
from amonarch.planner.jobs import Choices, Figures, Unplannable
from amonarch.protocol.geometry import Layout
from amonarch.protocol.replies import Origin
from amonarch.sharding.placing import assemble
from amonarch.simulator.model.graph import TaskGraph
from amonarch.simulator.model.spec import HardwareSpec
from amonarch.simulator.recording.controller import simulate
from amonarch.simulator.reports.outcome import Outcome, TimeSpent


class Marks(NamedTuple):
    """How many tasks had been issued when each part of the program ended."""

    parameters: int
    optimizer: int
    forwards: list[int]
    backwards: list[int]


#: Bytes of a GPU's nominal memory that tensors cannot have. Of 80 GiB, CUDA offers 79.1.
#: Its context and NCCL's buffers take about 2 more, and the allocator's gaps get the rest.
_RESERVED = 5.5 * 2**30
_HOLDERS = (
    "parameters",
    "optimizer state",
    "activations and gathered weights",
    "gradients and backward's temporaries",
)


def usable_memory(hardware: HardwareSpec) -> float:
    return hardware.memory - _RESERVED


class Trial(NamedTuple):
    """What a plan issued. It can be timed on any hardware."""

    choices: Choices
    seq: int
    graph: TaskGraph
    marks: Marks

    @property
    def tokens(self) -> int:
        return self.choices.batch * self.seq

    @property
    def forward_flops(self) -> float:
        """For each token, on all GPUs together."""
        flops = numpy.array([getattr(work, "flops", 0) for work in self.graph.works], float)
        forward = self.graph.tasks.work[self.marks.optimizer : self.marks.forwards[0]]
        return float(flops[forward].sum()) * self.choices.gpus / (self.choices.rows * self.seq)

    def figures(self, hardware: HardwareSpec) -> Figures:
        outcome, marks = Outcome(self.graph, hardware), self.marks
        step, changes = self.step(outcome), outcome.fullest.changes
        parts = numpy.full(len(self.graph.tasks.work), 3)
        parts[: marks.optimizer], parts[: marks.parameters] = 1, 0
        for start, end in zip([marks.optimizer, *marks.backwards], marks.forwards, strict=False):
            parts[start:end] = 2
        held = changes.held_at_peak(parts)
        return Figures(
            self.choices,
            seconds=step.seconds,
            tokens_per_second=self.tokens / step.seconds,
            ceiling=self.tokens / step.busy,
            exposed=step.exposed,
            peak=changes.peak,
            state=held[0] + held[1],
            fits=changes.peak <= usable_memory(hardware),
            holders={name: held[part] for part, name in enumerate(_HOLDERS)},
            forward_flops=self.forward_flops,
        )

    def step(self, outcome: Outcome) -> TimeSpent:
        """Micro-batches after the second repeat its commands, and so take its time."""
        ends, repeats = self.marks.backwards, self.choices.accumulation - len(self.marks.backwards)
        step = outcome.span(self.marks.optimizer, len(self.graph.tasks.work))
        if not repeats:
            return step
        pairs = zip(step, outcome.span(*ends), strict=True)
        return TimeSpent(*(whole + repeats * second for whole, second in pairs))


class _BatchFacts:
    """Answers what transformers asks about a batch, which here is neither padded nor packed."""

    refused: Origin = ()

    def __call__(self, origin: Origin) -> float | None:
        filename, _, function = origin or ("", 0, "")
        if filename.endswith(os.path.join("transformers", "masking_utils.py")):
            return 1  # "Is every token attended to?", and "Is each row one sequence?"
        if function == "warn_if_padding_and_no_attention_mask":
            return 0
        self.refused = origin
        return None


def run_trial(blueprint: Blueprint, choices: Choices, seq: int, trains: bool = True) -> Trial:
    """Unless it `trains`, it ends after one forward."""
    reads = _BatchFacts()
    controller, mesh = simulate(Layout.of(choices.dims), "cuda", HardwareSpec(), reads)
    try:
        with mesh:
            marks = _train(blueprint, choices, seq, mesh, controller.task_count, trains)
    except NoValues:
        raise Unplannable(
            f"{blueprint.class_name} needs the values of a tensor, and a simulation computes none. "
            f"It reads one at:\n{describe(reads.refused)}\nIf an option in its config.json turns "
            "that code off, plan a copy with that option. Otherwise run your training step on "
            "amonarch.Simulator(..., placeholder=0), which answers reads that decide no shape"
        ) from None
    except Exception as error:
        raise Unplannable(
            f"{blueprint.class_name} failed in its simulated step, with {type(error).__name__}: "
            f"{first_line(error)}\nCheck its config.json, and that it trains on tokens alone"
        ) from error
    return Trial(choices, seq, controller.graph(), marks)


def _train(
    blueprint: Blueprint,
    choices: Choices,
    seq: int,
    mesh: DeviceMesh,
    mark: Callable[[], int],
    trains: bool,
) -> Marks:
    """The program that `script.py` prints, in its second step."""
    model = blueprint.build()
    if choices.recompute:
        getattr(model, blueprint.recomputing)()
    # As with `weights=`, which is one command. Initialising would take a quarter of our time.
    blank = [slot.tensor for slot in slots_of(model) if is_blank(slot.tensor)]
    weights = {id(tensor): Recipe(tuple(tensor.shape), tensor.dtype) for tensor in blank}
    options = Parallelism(dtype=torch.bfloat16, **choices.options)  # type: ignore[arg-type]
    place_model(model, place_on(mesh, "main"), options, weights)
    parameters = mark()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with mesh.activate():
        for parameter in model.parameters():  # the cheapest way to the state of a first step
            if trains and parameter.requires_grad:
                parameter.grad = torch.empty_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        ready(torch.empty(())).result()
    marks, splits = Marks(parameters, mark(), [], []), choices.splits
    for _ in range(min(choices.accumulation, 2)):
        with mesh.activate():
            # Made on the mesh, since the batch of thousands of GPUs may not fit in this process.
            own = torch.empty(2, choices.micro_batch, seq, dtype=torch.int64, device="cuda")
            inputs, targets = assemble(own.unbind(), **splits) if splits else own.unbind()
            logits = model(**dict.fromkeys(blueprint.inputs, inputs), use_cache=False).logits
            losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
            del logits
            loss = losses.float().mean()
            marks.forwards.append(mark())
            if not trains:
                return marks
            (loss / choices.accumulation).backward()
        marks.backwards.append(mark())
    with mesh.activate():
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return marks
