"""`backend="cudagraphs"`: a whole program as one CUDA graph, with its collectives and random ops.

A graph reads and writes fixed addresses. Inputs that stay where they are, such as parameters, are
used in place. The others are copied in, and results are copied out.
"""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from amonarch.protocol.commands import Parameter, Reduce
from amonarch.protocol.metadata import Meta
from amonarch.protocol.op_commands import unpack_op
from amonarch.torch_compat.graphs import abandon_capture, enlist_generators
from amonarch.torch_compat.private import storage_key
from amonarch.worker import rng
from amonarch.worker.context import Context
from amonarch.worker.nccl import collectives
from amonarch.worker.nccl.communicators import Communicator
from amonarch.worker.nccl.reductions import enqueue, raw
from amonarch.worker.ops import copy_as
from amonarch.worker.replay import scalars
from amonarch.worker.replay.codegen import RunStep
from amonarch.worker.replay.draws import SharedDraws, seed_of
from amonarch.worker.replay.program import Instruction, Program
from amonarch.worker.replay.survey import NotCapturable, Survey

Values = dict[int, Any]
Parameters = Sequence[Any]

# A capture costs several replays. One that has been outgrown this often in a row is not worth it.
_MOST_CAPTURES, _REPLAYS_THAT_REPAY = 4, 16
_SEPARATE_COPIES = 2
_one_capture = threading.Lock()


class Graphs:
    """Keeps a program's graph, and captures it again when it no longer fits."""

    def __init__(self, program: Program, context: Context) -> None:
        self._draws = SharedDraws(program.steps, context.rank)
        self._context = context
        self._reduces = [step for step in program.steps if isinstance(step.command, Reduce)]
        self._graph: _Graph | None = None
        self._survey: Survey | None = None
        self._addresses: dict[int, int] = {}
        self._moving: set[int] = set()
        self._communicators: list[Communicator | None] | None = None
        self._captures = 0
        self._is_off = False

    def run(
        self,
        program: Program,
        inputs: Values,
        parameters: Parameters,
        run_step: RunStep,
        is_ready: bool,
    ) -> Values | None:
        """The results. If there are none, nothing has run, and the replay must go op by op."""
        results = self._launch(program, inputs, parameters, run_step, is_ready)
        self._context.draws = {}
        # Ranks of different meshes may have different random ops, and never have a graph.
        if results is None and program.spec.parts == 1 and not program.spec.ranks:
            self._draws.reseed(parameters)
            self._context.draws = self._draws.by_seed(parameters)
        return results

    def _launch(
        self,
        program: Program,
        inputs: Values,
        parameters: Parameters,
        run_step: RunStep,
        is_ready: bool,
    ) -> Values | None:
        if self._is_off:
            return None
        context = self._context
        for slot in program.arguments:
            address = inputs[slot].data_ptr() if isinstance(inputs[slot], torch.Tensor) else 0
            if self._addresses.setdefault(slot, address) != address:
                self._moving.add(slot)
        communicators = [collectives.communicator_for(context, s.command) for s in self._reduces]
        if communicators != self._communicators:  # they connect in a replay without the graph
            self._graph, self._communicators = None, communicators
            return None
        if not is_ready or any(each and each.group.failure for each in communicators):
            return None
        graph = self._graph
        if graph is None or not graph.fits(inputs, parameters):
            if graph is not None and graph.replays >= _REPLAYS_THAT_REPAY:
                self._captures = 0
            graph = self._graph = None  # first, so that its memory is free
            graph = self._graph = self._capture(program, inputs, parameters, run_step)
        self._draws.reseed(parameters)
        steps = list(zip(self._reduces, communicators, strict=True))
        return graph.run(inputs, parameters, steps) if graph else None

    def _capture(
        self, program: Program, inputs: Values, parameters: Parameters, run_step: RunStep
    ) -> _Graph | None:
        context, self._captures = self._context, self._captures + 1
        communicators = {each for each in self._communicators or () if each}
        try:
            self._survey = self._survey or Survey(program, inputs)
            if self._captures > _MOST_CAPTURES:
                raise NotCapturable(
                    "a setting of its optimizer, or where its arguments lie, keeps changing"
                )
            if not context.device.has_own_stream(context.stream):
                raise NotCapturable("the worker has more streams than torch has for a GPU")
            graph = _Graph(context, program, self._survey, self._draws, inputs, self._moving)
            graph.capture(program, inputs, parameters, run_step)
        except Exception as error:
            # A capture that fails leaves its generators unusable.
            self._draws = SharedDraws(program.steps, context.rank)
            if not any(each.group.failure for each in communicators):
                self._is_off = True
                why = error if isinstance(error, NotCapturable) else f"of {error!r:.300}"
                name = program.spec.name
                print(f"amonarch: {name} runs without a CUDA graph because {why}", file=sys.stderr)
            return None
        for communicator in communicators:
            communicator.dependents.add(self)
        return graph

    def let_go(self) -> None:
        """NCCL cannot free a communicator while a graph has its kernels."""
        self._graph = None


class _Graph:
    def __init__(
        self,
        context: Context,
        program: Program,
        survey: Survey,
        draws: SharedDraws,
        inputs: Values,
        moving: set[int],
    ) -> None:
        self.replays = 0
        self._context, self._survey, self._draws = context, survey, draws
        self._graph = torch.cuda.CUDAGraph()
        users = collections.Counter(map(storage_key, inputs.values()))
        written = {storage_key(inputs[slot]) for slot in survey.written & inputs.keys()}
        #: Stand-ins for the inputs that move. A copy would not see a write through an alias.
        self._copies = {
            slot: Meta.of(inputs[slot]).empty()
            for slot in moving - survey.addressed
            if users[key := storage_key(inputs[slot])] == 1 or key not in written
        }
        self._addresses = {s: t.data_ptr() for s, t in inputs.items() if s not in self._copies}
        #: The parameters that its kernels hold by value, and those that they read from `_rates`.
        self._frozen: dict[int, object] = {}
        self._places: dict[int, int] = {}
        self._rates = torch.empty(len(program.steps), dtype=torch.float32, device="cuda")
        self._sent_rates: list[float] = []
        self._constants: Values = {}
        #: Each result's root, its layout and its offset in bytes; and the roots that it made.
        self._results: dict[int, tuple[int, Meta, int]] = {}
        self._made: dict[int, torch.Tensor] = {}

    def fits(self, inputs: Values, parameters: Parameters) -> bool:
        return all(inputs[slot].data_ptr() == at for slot, at in self._addresses.items()) and all(
            parameters[position] == value for position, value in self._frozen.items()
        )

    def capture(
        self, program: Program, inputs: Values, parameters: Parameters, run_step: RunStep
    ) -> None:
        context, survey = self._context, self._survey
        constants = dict(program.fixed)
        for step in program.steps:
            if step.number in survey.constant_steps:
                run_step(step, constants)
        if context.poison.first(constants.values()):
            raise NotCapturable("one of its constants could not be made")
        self._constants, given = constants, inputs | self._copies
        values = given | program.fixed
        with _capturing(self._graph, context, self._draws.distinct()):
            for step, deaths in zip(program.steps, program.deaths, strict=True):
                self._enqueue(step, values, parameters)
                for slot in deaths:
                    values.pop(slot, None)
        for slot in values.keys() & program.spec.results:
            tensor, root = values[slot], survey.root[slot]
            if root not in given:
                self._made[root] = _whole(tensor)
            offset = _offset(tensor) - (_offset(given[root]) if root in given else 0)
            self._results[slot] = root, Meta.of(tensor), offset

    def _enqueue(self, step: Instruction, values: Values, parameters: Parameters) -> None:
        context, command = self._context, step.command
        reads = [values[slot] for slot in step.reads]
        if step.number in self._survey.constant_steps:
            for slot in step.results:
                value, is_written = self._constants[slot], slot in self._survey.written
                values[slot] = copy_as(value, Meta.of(value)) if is_written else value
        elif isinstance(command, Reduce):
            communicator, count = collectives.communicator_for(context, command), len(command.metas)
            with communicator.launching() if communicator else contextlib.nullcontext() as nccl:
                made = enqueue(nccl, command, reads[:count], reads[count:])
            values.update(zip(step.results, made, strict=False))
        elif step.op is not None and not self._enqueue_with_rate(step, reads, parameters):
            if step.number in self._draws.generators and (seed := seed_of(step, parameters)):
                context.draws = {seed[0]: self._draws.generators[step.number]}
            step.op.run(values, step.bound(parameters))

    def _enqueue_with_rate(
        self, step: Instruction, reads: Sequence[torch.Tensor], parameters: Parameters
    ) -> bool:
        """False if the op has no parameter that a tensor can stand for. Others are frozen."""
        assert step.op is not None
        spec = step.op.spec
        given = list(unpack_op(step.command, spec).scalars)
        varying = {at: s.position for at, s in enumerate(given) if isinstance(s, Parameter)}
        movable = scalars.movable_scalar(spec, reads) if varying else None
        for at, position in varying.items():
            if at == movable:
                given[at] = self._rates[self._places.setdefault(position, len(self._places))]
            else:
                given[at] = self._frozen[position] = parameters[position]
        if movable in varying:
            scalars.run_with_tensor(spec, reads, given)
        return movable in varying

    def run(
        self,
        inputs: Values,
        parameters: Parameters,
        reduces: Sequence[tuple[Instruction, Communicator | None]],
    ) -> Values | None:
        context, turnstile = self._context, self._context.shared.turnstile
        tickets = [("replay", context.replay or 0, step.number) for step, _ in reduces]
        with contextlib.ExitStack() as launching:
            try:
                fresh = {root: torch.empty_like(made) for root, made in self._made.items()}
                self._send_rates([parameters[position] for position in self._places])
                _copy_all([(copy, inputs[slot]) for slot, copy in self._copies.items()])
                for ticket in tickets[:1]:
                    turnstile.wait(ticket)
                for communicator in {each for _, each in reduces if each}:
                    launching.enter_context(communicator.launching())
            except Exception:  # op by op, it will come up again where it can be blamed
                return None
            self._graph.replay()
        for (step, communicator), ticket in zip(reduces, tickets, strict=True):
            context.step, context.origin = step.number, step.origin
            if communicator is not None:
                self._expect(communicator, len(step.command.metas))
            turnstile.leave(ticket)
        self.replays += 1
        changed = self._copies.keys() & self._survey.written
        _copy_all([(fresh[root], made) for root, made in self._made.items()])
        _copy_all([(inputs[slot], self._copies[slot]) for slot in changed])
        return self._views_of(fresh | inputs)

    def _expect(self, communicator: Communicator, count: int) -> None:
        """One launch for each `Reduce`, since a peer may be running them one by one."""
        context = self._context
        try:
            collectives.expect(context, communicator, [(None, context.doubts)] * count)
        except Exception as error:
            context.first_failure = communicator.give_up(error, context.fail)

    def _send_rates(self, rates: list[float]) -> None:
        if rates != self._sent_rates:
            staged = torch.tensor(rates, dtype=torch.float32, device="cpu").pin_memory()
            self._rates[: len(rates)].copy_(staged, non_blocking=True)
            self._sent_rates = rates

    def _views_of(self, roots: Mapping[int, torch.Tensor]) -> Values:
        return {
            slot: meta.view(
                roots[root].untyped_storage(), (_offset(roots[root]) + at) // meta.dtype.itemsize
            )
            for slot, (root, meta, at) in self._results.items()
        }


@contextlib.contextmanager
def _capturing(
    graph: torch.cuda.CUDAGraph, context: Context, generators: Sequence[torch.Generator]
) -> Iterator[None]:
    with _one_capture:
        torch.cuda.empty_cache()  # what replays without the graph have used is of no use to it
        # A stream's graphs run in turn and leave nothing behind, so they share their memory.
        sibling = next(iter(context.graphs), None)
        pool = torch.cuda.graph_pool_handle() if sibling is None else sibling.pool()
        enlist_generators(graph, generators)
        # Torch may claim the default generator for the capture, which other streams are using.
        with rng.as_default(generators[0] if generators else torch.Generator("cuda")):
            graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
            graph.capture_end()
        except BaseException:
            abandon_capture(graph, pool)
            raise
        context.graphs.add(graph)


def _offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.untyped_storage()
    return Meta.contiguous((storage.nbytes(),), torch.uint8, "cuda").view(storage, 0)


def _copy_all(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Each pair has one layout. Dense ones share a launch, unless they are few."""
    dense = []
    for target, source in pairs:
        if Meta.of(target).is_dense and not (target.is_conj() or target.is_neg()):
            dense += [(raw(target), raw(source))] if target.numel() else []
        else:
            once = tuple(slice(None if step else 1) for step in target.stride())
            target[once].copy_(source[once])
    if len(dense) > _SEPARATE_COPIES:
        torch.ops.aten._foreach_copy_(*map(list, zip(*dense, strict=True)))
    else:
        for target, source in dense:
            target.copy_(source)
