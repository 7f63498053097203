"""A whole recording as one CUDA graph, with its collectives and draws.

A graph reads and writes fixed addresses. Inputs that stay where they are, such as parameters, are
used in place. The others are copied in, and results are copied out. Each stream is a branch of it.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from amonarch.protocol.commands import Attach, Lend, Parameter, Reclaim, Reduce, Restride
from amonarch.protocol.lending import Lending, LoanCommand
from amonarch.protocol.metadata import Meta
from amonarch.protocol.op_commands import unpack_op
from amonarch.torch_compat.graphs import abandon_capture, enlist_generators
from amonarch.torch_compat.tensors import storage_key
from amonarch.worker import rng
from amonarch.worker.context import Context
from amonarch.worker.devices import DeviceEvent
from amonarch.worker.doubts import NO_DOUBTS
from amonarch.worker.nccl.collectives import communicator_for, expect
from amonarch.worker.nccl.communicators import Communicator
from amonarch.worker.nccl.reductions import enqueue, raw
from amonarch.worker.ops import copy_as
from amonarch.worker.replay import scalars
from amonarch.worker.replay.codegen import RunStep
from amonarch.worker.replay.draws import SharedDraws, seed_of
from amonarch.worker.replay.program import Instruction, Program
from amonarch.worker.replay.survey import GraphSurvey, NotCapturable

Values = dict[int, Any]
Parameters = Sequence[Any]
_SEPARATE_COPIES = 2
_one_capture = threading.Lock()


class ReplayPart(NamedTuple):
    """One stream's share of a replay."""

    context: Context
    stream: torch.cuda.Stream
    program: Program
    inputs: Values
    run_step: RunStep
    is_ready: bool


class Reducing(NamedTuple):
    context: Context
    step: Instruction
    tensors: int
    communicator: Communicator | None


class CapturedGraph:
    def __init__(
        self,
        context: Context,
        survey: GraphSurvey,
        draws: SharedDraws,
        inputs: Values,
        moving: set[int],
    ) -> None:
        self.replays = 0
        self._context, self._survey, self._draws = context, survey, draws
        self._graph = torch.cuda.CUDAGraph()
        inputs = {slot: each for slot, each in inputs.items() if slot not in survey.counters}
        self._counting = [each for each in survey.steps if each[1].number in survey.counting_steps]
        users = collections.Counter(map(storage_key, inputs.values()))
        written = {storage_key(inputs[slot]) for slot in survey.written & inputs.keys()}
        #: Stand-ins for the inputs that move. A copy would not see a write through an alias.
        self._copies = {
            slot: Meta.of(inputs[slot]).empty()
            for slot in moving - survey.addressed - survey.counters
            if users[key := storage_key(inputs[slot])] == 1 or key not in written
        }
        self._addresses = {s: t.data_ptr() for s, t in inputs.items() if s not in self._copies}
        #: The parameters that its kernels hold by value, and those that they read from `_rates`.
        self._frozen: dict[int, object] = {}
        self._places: dict[int, int] = {}
        most = sum(step.op.spec.scalars for _, step in survey.steps if step.op and step.varies)
        self._rates = torch.empty(most, dtype=torch.float32, device="cuda")
        self._sent_rates: list[float] = []
        self._constants: Values = {}
        #: Each result's root, its layout and its offset in bytes; and the roots that it made.
        self._results: dict[int, tuple[int, Meta, int]] = {}
        self._made: dict[int, torch.Tensor] = {}

    def fits(self, inputs: Values, parameters: Parameters) -> bool:
        return all(inputs[slot].data_ptr() == at for slot, at in self._addresses.items()) and all(
            parameters[position] == value for position, value in self._frozen.items()
        )

    def capture(self, parts: Sequence[ReplayPart], inputs: Values, parameters: Parameters) -> None:
        context, survey = self._context, self._survey
        constants = dict(survey.fixed)
        for at, step in survey.steps:
            if step.number in survey.constant_steps:
                parts[at].run_step(step, constants)
        if context.poison.first(constants.values()):
            raise NotCapturable("one of its constants could not be made")
        self._constants, given = constants, inputs | self._copies
        values: Values = given | survey.fixed
        loans = _Loans()
        with _capturing(self._graph, context, self._draws.distinct()), _branching(parts):
            for (at, step), deaths in zip(survey.steps, survey.deaths, strict=True):
                with torch.cuda.stream(parts[at].stream):
                    if isinstance(step.command, Attach | LoanCommand):
                        loans.run(parts[at].context, step.command, values)
                    elif step.number not in survey.counting_steps:
                        self._enqueue(parts[at].context, step, values, parameters)
                for slot in deaths:
                    values.pop(slot, None)
        for slot in values.keys() & survey.results:
            tensor, root = values[slot], survey.root[slot]
            if root not in given:
                self._made[root] = _whole(tensor)
            offset = _offset(tensor) - (_offset(given[root]) if root in given else 0)
            self._results[slot] = root, Meta.of(tensor), offset

    def _enqueue(
        self, context: Context, step: Instruction, values: Values, parameters: Parameters
    ) -> None:
        command = step.command
        reads = [values[slot] for slot in step.reads]
        if step.number in self._survey.constant_steps:
            for slot in step.results:
                value, is_written = self._constants[slot], slot in self._survey.written
                values[slot] = copy_as(value, Meta.of(value)) if is_written else value
        elif isinstance(command, Restride):
            values[step.results[0]] = command.meta.view(reads[0].untyped_storage(), command.offset)
        elif isinstance(command, Reduce):
            communicator, count = communicator_for(context, command), len(command.metas)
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
        movable = scalars.movable_scalars(spec, reads) if varying else set()
        moves = bool(movable) and movable <= varying.keys()
        for at, position in varying.items():
            if moves and at in movable:
                given[at] = self._rates[self._places.setdefault(position, len(self._places))]
            else:
                given[at] = self._frozen[position] = parameters[position]
        if moves:
            scalars.run_with_tensors(spec, reads, given)
        return moves

    def run(
        self,
        parts: Sequence[ReplayPart],
        inputs: Values,
        parameters: Parameters,
        reduces: Sequence[Reducing],
    ) -> Values | None:
        serial, turnstile = self._context.replay or 0, self._context.shared.turnstile
        home, tickets = parts[0].stream, [("replay", serial, each.step.number) for each in reduces]
        with contextlib.ExitStack() as launching:
            try:
                fresh = {root: self._room_for(root, parts) for root in self._made}
                for part in parts[1:]:
                    home.wait_stream(part.stream)
                self._send_rates([parameters[position] for position in self._places])
                _copy_all([(copy, inputs[slot]) for slot, copy in self._copies.items()])
                for ticket in tickets[:1]:
                    turnstile.wait(ticket)
                for communicator in {each.communicator for each in reduces if each.communicator}:
                    launching.enter_context(communicator.launching())
            except Exception:  # op by op, it will come up again where it can be blamed
                return None
            self._graph.replay()
        for reducing, ticket in zip(reduces, tickets, strict=True):
            _expect(reducing, parts)
            turnstile.leave(ticket)
        self.replays += 1
        changed = self._copies.keys() & self._survey.written
        _copy_all([(fresh[root], made) for root, made in self._made.items()])
        _copy_all([(inputs[slot], self._copies[slot]) for slot in changed])
        for part in parts[1:]:
            part.stream.wait_stream(home)
        if self._counting:
            values = self._constants | inputs
            for at, step in self._counting:
                parts[at].run_step(step, values)
        return self._views_of(fresh | inputs)

    def _room_for(self, root: int, parts: Sequence[ReplayPart]) -> torch.Tensor:
        """From the stream that owns the result, since that one reuses the memory unordered."""
        if (maker := self._survey.maker[root]) == 0:
            return torch.empty_like(self._made[root])
        with torch.cuda.stream(parts[maker].stream):
            return torch.empty_like(self._made[root])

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


class _Loans:
    """Those of a capture, whose events become edges. They keep tensors as `LentTensor` does."""

    def __init__(self) -> None:
        self._ends: dict[int, Lending[torch.Tensor, DeviceEvent]] = {}
        self._kept: dict[tuple[str, Lending[torch.Tensor, DeviceEvent]], list[torch.Tensor]] = {}

    def run(self, context: Context, command: Attach | LoanCommand, values: Values) -> None:
        device, ends = context.device, self._ends
        if isinstance(command, Attach):
            ends[command.results[0]] = ends[command.loan]
        elif isinstance(command, Lend):
            loan = ends[command.results[0]] = Lending()
            offered = self._kept[context.stream, loan] = [values[slot] for slot in command.reads]
            loan.run(command, device.record, device.wait, offered)
        else:
            released = (loan := ends[command.reads[0]]).run(command, device.record, device.wait)
            values.update(zip(command.results, released, strict=False))
            if isinstance(command, Reclaim):
                self._kept.pop((context.stream, loan), None)


def _expect(reducing: Reducing, parts: Sequence[ReplayPart]) -> None:
    """One launch for each `Reduce`, since a peer may be running them one by one."""
    context, step, count, communicator = reducing
    if communicator is not None:
        context.step, context.origin = step.number, step.origin
        doubts = NO_DOUBTS.union(*(part.context.doubts for part in parts))
        try:
            expect(context, communicator, [(None, doubts)] * count)
        except Exception as error:
            context.first_failure = communicator.give_up(error, context.fail)


@contextlib.contextmanager
def _branching(parts: Sequence[ReplayPart]) -> Iterator[None]:
    """The other streams join the first one's capture."""
    home, *others = (part.stream for part in parts)
    for stream in others:
        stream.wait_stream(home)
    try:
        yield
    finally:
        for stream in others:
            home.wait_stream(stream)


@contextlib.contextmanager
def _capturing(
    graph: torch.cuda.CUDAGraph, context: Context, generators: Sequence[torch.Generator]
) -> Iterator[None]:
    with _one_capture:
        # Freeing these records an event on the stream that filled them, and no later fetch could
        # query one that was recorded in a capture. Any thread may be their last user.
        staging = context.device.staging()
        # Freeing would wait for the device with the allocator's lock, which an abort needs.
        torch.cuda.synchronize()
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
        finally:
            staging.clear()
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
