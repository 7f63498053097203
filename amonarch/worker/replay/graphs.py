"""`backend="cudagraphs"`: when a recording is captured as a CUDA graph, and when it is not."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence

import torch

from amonarch.protocol.commands import Reduce
from amonarch.worker.context import Context
from amonarch.worker.nccl.collectives import communicator_for
from amonarch.worker.nccl.communicators import Communicator
from amonarch.worker.replay.captured import CapturedGraph, Parameters, Reducing, ReplayPart, Values
from amonarch.worker.replay.codegen import RunStep
from amonarch.worker.replay.draws import SharedDraws
from amonarch.worker.replay.program import Instruction, Program
from amonarch.worker.replay.survey import GraphSurvey, NotCapturable, in_order

# A capture costs several replays. One that has been outgrown this often in a row is not worth it.
_MOST_CAPTURES, _REPLAYS_THAT_REPAY = 4, 16


class _Gathering:
    """The streams of one replay. The first runs the graph, while the others wait."""

    def __init__(self, count: int) -> None:
        self.barrier = threading.Barrier(count)
        self.parts: dict[int, ReplayPart] = {}
        self.results: Values | None = None


class Graphs:
    """Keeps a recording's graph, and captures it again when it no longer fits."""

    def __init__(self, program: Program, context: Context) -> None:
        self._context = context
        self._draws: SharedDraws | None = None
        self._reduces: list[tuple[int, Instruction, Reduce]] = []
        self._graph: CapturedGraph | None = None
        self._survey: GraphSurvey | None = None
        self._addresses: dict[int, int] = {}
        self._moving: set[int] = set()
        self._communicators: list[Communicator | None] | None = None
        self._captures = 0
        self._is_off = False
        #: Whether no rank can capture it. Other obstacles may be this rank's alone.
        self._is_refused = False
        if program.spec.ranks and program.spec.part == 0:
            self._turn_off(program, "it uses several meshes")

    def run(
        self,
        program: Program,
        inputs: Values,
        parameters: Parameters,
        run_step: RunStep,
        is_ready: bool,
    ) -> Values | None:
        """The results. If there are none, nothing has run, and the replay must go op by op."""
        context, spec = self._context, program.spec
        if spec.ranks:
            return None
        part = ReplayPart(context, torch.cuda.current_stream(), program, inputs, run_step, is_ready)
        if spec.parts == 1:
            return self._lead([part], parameters)
        key, meetings = ("graph", context.replay), context.shared.meetings
        gathering: _Gathering = meetings.setdefault(key, _Gathering(spec.parts))
        gathering.parts[spec.part] = part
        gathering.barrier.wait()
        if spec.part == 0:
            del meetings[key]
            parts = [gathering.parts[at] for at in range(spec.parts)]
            gathering.results = self._lead(parts, parameters)
        gathering.barrier.wait()
        return gathering.results

    def _lead(self, parts: Sequence[ReplayPart], parameters: Parameters) -> Values | None:
        results = self._launch(parts, parameters)
        draws = {} if results is not None else self._reseeded(parts, parameters).by_seed(parameters)
        for part in parts:
            part.context.draws = draws
            part.context.graph = None if self._is_refused else part.context.replay
        return results

    def _reseeded(self, parts: Sequence[ReplayPart], parameters: Parameters) -> SharedDraws:
        if self._draws is None:
            steps = in_order([part.program for part in parts])
            self._draws = SharedDraws(steps, self._context.rank)
        self._draws.reseed(parameters)
        return self._draws

    def _launch(self, parts: Sequence[ReplayPart], parameters: Parameters) -> Values | None:
        if self._is_off:
            return None
        if self._communicators is None:
            steps = in_order([part.program for part in parts])
            self._reduces = [(at, s, s.command) for at, s in steps if isinstance(s.command, Reduce)]
        inputs = {slot: value for part in parts for slot, value in part.inputs.items()}
        for slot in (slot for part in parts for slot in part.program.arguments):
            address = inputs[slot].data_ptr() if isinstance(inputs[slot], torch.Tensor) else 0
            if self._addresses.setdefault(slot, address) != address:
                self._moving.add(slot)
        reduces = [
            Reducing(context, step, len(command.metas), communicator_for(context, command))
            for at, step, command in self._reduces
            for context in [parts[at].context]
        ]
        communicators = [each.communicator for each in reduces]
        if communicators != self._communicators:  # they connect in a replay without the graph
            self._graph, self._communicators = None, communicators
            return None
        is_broken = any(each and each.group.failure for each in communicators)
        if is_broken or not all(part.is_ready for part in parts):
            return None
        draws, graph = self._reseeded(parts, parameters), self._graph
        if graph is None or not graph.fits(inputs, parameters):
            if graph is not None and graph.replays >= _REPLAYS_THAT_REPAY:
                self._captures = 0
            graph = self._graph = None  # first, so that its memory is free
            graph = self._graph = self._capture(parts, inputs, parameters, draws)
            self._reseeded(parts, parameters)
        return graph.run(parts, inputs, parameters, reduces) if graph else None

    def _capture(
        self,
        parts: Sequence[ReplayPart],
        inputs: Values,
        parameters: Parameters,
        draws: SharedDraws,
    ) -> CapturedGraph | None:
        context, self._captures = self._context, self._captures + 1
        communicators = {each for each in self._communicators or () if each}
        try:
            self._survey = self._survey or GraphSurvey([part.program for part in parts], inputs)
            if self._captures > _MOST_CAPTURES:
                raise NotCapturable(
                    "a setting of its optimizer, or where its arguments lie, keeps changing"
                )
            if not all(context.device.has_own_stream(part.context.stream) for part in parts):
                raise NotCapturable("the worker has more streams than torch has for a GPU")
            graph = CapturedGraph(context, self._survey, draws, inputs, self._moving)
            graph.capture(parts, inputs, parameters)
        except Exception as error:
            self._is_refused = self._survey is None and isinstance(error, NotCapturable)
            self._draws = None  # a capture that fails leaves its generators unusable
            if not any(each.group.failure for each in communicators):
                why = str(error) if isinstance(error, NotCapturable) else f"of {error!r:.300}"
                self._turn_off(parts[0].program, why)
            return None
        for communicator in communicators:
            communicator.dependents.add(self)
        return graph

    def _turn_off(self, program: Program, why: str) -> None:
        self._is_off = True
        name = program.spec.name
        print(f"amonarch: {name} runs without a CUDA graph because {why}", file=sys.stderr)

    def let_go(self) -> None:
        """NCCL cannot free a communicator while a graph has its kernels."""
        self._graph = None
