"""`Replay`. Generated code runs while all is well; the eager path takes over at any failure."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import torch

from amonarch.protocol.commands import Command, Replay
from amonarch.protocol.op_commands import OpCommand
from amonarch.torch_compat.views import bump_versions
from amonarch.worker.comms.collectives import give_up
from amonarch.worker.context import Context
from amonarch.worker.doubts import NO_DOUBTS
from amonarch.worker.nccl.collectives import expect
from amonarch.worker.nccl.verdicts import Standing, earliest
from amonarch.worker.poison import carrier_of
from amonarch.worker.replay.codegen import WITH_A_NUMBER, Generated, RunStep
from amonarch.worker.replay.graphs import Graphs
from amonarch.worker.replay.program import Instruction, Program
from amonarch.worker.replay.pruning import pruned

# Ops are checked in full on their first calls, and code is generated from what those showed.
_INTERPRETED_REPLAYS = 2

Execute = Callable[[Context, dict[int, object], Command | OpCommand], None]


def replay(context: Context, env: dict[int, object], command: Replay, execute: Execute) -> None:
    program = env[command.recording]
    assert isinstance(program, Program)
    spec, poison, parameters = program.spec, context.poison, command.parameters
    values = {slot: env[ref] for slot, ref in program.captures.items()}
    for slot, position in program.arguments.items():
        values[slot] = env[command.arguments[position]]
    inputs = list(values.values())
    written = [values[slot] for slot in spec.writes if slot in values] if spec.writes else []

    def run_step(step: Instruction, values: dict[int, object]) -> None:
        context.step, context.origin = step.number, step.origin
        execute(context, values, step.bound(parameters))

    if spec.backend:
        # Fused code rounds otherwise, so all ranks interpret again while a new worker must.
        era = context.shared.groups.era(range(context.shared.size), context.epoch)
        if era != program.era:
            program.era, program.replays = era, 0
    elif not program.is_pruned:
        program.steps = pruned(program, {} if poison.first(inputs) else values)
        program.is_pruned = True
    context.replay, context.first_failure = command.serial, None
    try:
        start = 0
        doubts = poison.doubts.about(inputs)
        is_ready = program.replays >= _INTERPRETED_REPLAYS and not poison.first(inputs)
        if is_ready:
            context.doubts, context.lumps = doubts, True
        graphed = None
        if spec.backend == "cudagraphs":
            program.graphs = program.graphs or Graphs(program, context)
            graphed = program.graphs.run(program, values, parameters, run_step, is_ready)
            if program.replays < _INTERPRETED_REPLAYS:  # no peer has a graph yet
                context.graph = None
        if graphed is not None:
            start, values = len(program.steps), graphed
        elif is_ready:
            program.generated = program.generated or Generated(program, context)
            start, values = program.generated.run(values, parameters, run_step)
            bump_versions([value for value in written if isinstance(value, torch.Tensor)])
        if start < len(program.steps):
            _interpret(program, start, values, run_step)
        program.replays += 1
        results = {
            ref: values[slot]
            for ref, slot in zip(command.results, spec.results, strict=True)
            if slot in values
        }
        touched = [*results.values(), *written]
        failure = context.first_failure
        doubts = context.doubts_about(touched)
        if poison.marks:
            failure = min(filter(None, (failure, poison.first(touched))), default=None)
        if spec.parts > 1 or spec.ranks:
            failure, doubts = _agree(context, program, (failure, doubts))
        if failure is not None or doubts:
            # A result may be a view of an input that was only read, and that input is still good.
            spared = {*map(id, map(carrier_of, inputs))} - {*map(id, map(carrier_of, written))}
            touched = [value for value in touched if id(carrier_of(value)) not in spared]
            poison.doubts.cast(doubts, touched)
            for value in touched:
                if failure is not None and not poison.is_failed_view(value):
                    poison.mark(value, failure)
        env.update(results)
    finally:
        context.replay, context.step, context.origin = None, 0, ()
        context.doubts, context.lumps = NO_DOUBTS, False
        context.draws, context.graph = {}, None


def _interpret(
    program: Program,
    start: int,
    values: dict[int, object],
    run_step: RunStep,
) -> None:
    steps, deaths = program.steps, program.deaths
    values.update(program.fixed)
    for index in range(start, len(steps)):
        step = steps[index]
        if (
            program.spec.backend == "inductor"
            and step.op
            and any(map(_is_exact, (values[s] for s in step.reads)))
        ):
            program.integer_steps.add(index)
        if step.op and step.op.spec.name in WITH_A_NUMBER and _is_host_float(values[step.reads[0]]):
            program.float_steps.add(index)
        run_step(step, values)
        for slot in deaths[index]:
            values.pop(slot, None)


def _is_host_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.dtype is torch.float32


def _is_exact(value: object) -> bool:
    assert isinstance(value, torch.Tensor)
    return not (value.is_floating_point() or value.dtype is torch.bool)


class _Meeting:
    def __init__(self, parts: int) -> None:
        self.barrier = threading.Barrier(parts)
        self.standings: list[Standing] = []


def _agree(context: Context, program: Program, ours: Standing) -> Standing:
    """The first failure on any stream or mesh of the replay, so that all its results fail."""
    spec, meetings = program.spec, context.shared.meetings
    key = ("replay", context.replay)
    meeting: _Meeting = meetings.setdefault(key, _Meeting(spec.parts))
    meeting.standings.append(ours)
    meeting.barrier.wait()
    if spec.part == 0:
        del meetings[key]
        if spec.ranks:
            ask = _ask_later if context.device.asynchronous else _ask_other_ranks
            meeting.standings.append(ask(context, spec.ranks, _together(meeting.standings)))
    meeting.barrier.wait()
    return _together(meeting.standings)


def _together(standings: Sequence[Standing]) -> Standing:
    failures, doubts = zip(*standings, strict=True)
    return earliest(*failures), NO_DOUBTS.union(*doubts)


def _ask_later(context: Context, ranks: Sequence[int], ours: Standing) -> Standing:
    """A verdict with no launch before it, so that the stream goes on."""
    stream, communicators = context.stream, context.shared.communicators
    communicator = communicators.get(f"replays {stream}", ranks, context.epoch, [stream])
    try:
        return None, frozenset(expect(context, communicator, [ours]))
    except Exception as error:
        return communicator.give_up(error, context.fail), NO_DOUBTS


def _ask_other_ranks(context: Context, ranks: Sequence[int], ours: Standing) -> Standing:
    stream = context.stream
    group = context.shared.groups.get(f"replays {stream}", ranks, context.epoch, [stream])
    try:
        if group.gather(torch.tensor([int(ours[0] is not None)])).any():
            return earliest(*(theirs for (theirs,) in group.gather_failures(ours[:1]))), NO_DOUBTS
    except Exception as error:
        return give_up(context, group, error), NO_DOUBTS
    return ours
