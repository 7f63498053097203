"""One finished recording: whether it fits a call, and its replay."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from amonarch.controller.outbox import Entry, Lane
from amonarch.controller.sites import caller
from amonarch.handles.aliases import fills_its_memory, respread_ref
from amonarch.handles.capture import Step
from amonarch.handles.handle import AnyHandle, Handle, ref_of
from amonarch.handles.issue import check_storage, submit
from amonarch.handles.place import Signature
from amonarch.handles.refs import Ref, Storage
from amonarch.handles.spread import Spread
from amonarch.movement.traffic import note_replay
from amonarch.protocol.commands import Define, Extend, RecordingSpec, Replay, Upload
from amonarch.recording.guards import is_about_the_model
from amonarch.recording.recorder import Recorder
from amonarch.recording.results import Results
from amonarch.recording.script import Script
from amonarch.recording.signature import offset_in
from amonarch.recording.state.checks import Guard
from amonarch.recording.state.variables import value_of
from amonarch.torch_compat.dispatcher import NoFunctionHooks
from amonarch.torch_compat.views import bump_versions

CHUNK_COMMANDS = 8192
_id_of = operator.attrgetter("id")
_signature_of = operator.attrgetter("signature")

#: Whether each gradient is missing, is one that a recording uses (its id), or is another (0).
GradStates = tuple[int | None, ...]


class _StreamPart(NamedTuple):
    """What one stream does in a replay. The last three are positions."""

    lane: Lane
    definition: Ref
    captures: list[Ref]
    written: list[Ref]
    arguments: list[int]
    written_arguments: list[int]
    results: list[int]

    def step(
        self, arguments: list[Ref], made: list[Ref], parameters: tuple[float, ...], serial: int
    ) -> Step:
        lane, definition, captures, written, given, writes, results = self
        reads, new = [*map(arguments.__getitem__, given)], [*map(made.__getitem__, results)]
        ids = (*map(_id_of, reads),), (*map(_id_of, new),)
        command = Replay(definition.id, *ids, parameters, serial)
        written = [*map(arguments.__getitem__, writes), *written]
        return Step(lane, command, [definition, *reads, *captures], written, new)


class Recording:
    """`verified` has the states of the gradients in which the function was seen to record this.

    For each, it has the gradients that the body then sets.
    """

    def __init__(
        self, recorder: Recorder, returned: object, arguments: Sequence[AnyHandle]
    ) -> None:
        #: A module's, whose backward is recorded from it later.
        self.recorder = recorder if recorder.under_autograd else None
        self.script = script = Script(recorder)
        findings = recorder.footprint.finish()
        guards, self._counts, self._logs = findings.guards, findings.counts, findings.logs
        self.results = Results(recorder, script, returned, findings)
        self.guards = recorder.guards
        self.verified: dict[GradStates, list[tuple[Handle, torch.Tensor | None]]] = {}
        self._name = recorder.name
        self._controller = recorder.controller
        self._shortages = self._controller.shortages if self._controller else 0
        self._parts: list[_StreamPart] = []
        self._captures = [r for r in script.outside.values() if isinstance(r.signature, Signature)]
        self._written = {ref.id for ref in self._captures if ref.storage in recorder.written}
        self._written_arguments = {
            at for at, ref in enumerate(recorder.formal_refs) if ref.storage in recorder.written
        }
        entry = recorder.entry_signatures
        self._entry_signatures = [entry.get(ref, ref.signature) for ref in self._captures]
        keyed: list[tuple[Ref | int, Ref]] = [*enumerate(recorder.formal_refs)]
        keyed += [(ref, ref) for ref in self._captures]
        #: The spreads that a replay changes, by a ref or by an argument's position.
        self._respreads: list[tuple[Ref | int, Spread]] = [
            (key, ref.signature.spread)
            for key, ref in keyed
            if entry.get(ref, ref.signature) is not ref.signature
        ]
        # What such a write makes known depends on whether the argument is a part of more memory.
        self._fillings = [
            (at, fills_its_memory(ref))
            for at, ref in enumerate(recorder.formal_refs)
            if ref.storage in recorder.related
        ]
        self._returned_captures = [ref_of(handle) for handle in self.results.captures]
        self._storages = {id(ref.shared_storage()) for ref in self._captures}
        self._aliases = self._aliases_of(arguments)
        absolute = script.uses_absolute_offsets() or any(self._aliases)
        self._offsets = [*map(offset_in, arguments)] if absolute else None

        self._captured = {ref.id for ref in self._captures}
        formals = set(map(id, recorder.formals))
        seen = [handle for key, handle in recorder.seen.items() if key not in formals]
        self._bumped = list(filter(recorder.was_written, seen))
        self._bumped_arguments = [
            at for at, h in enumerate(recorder.formals) if recorder.was_written(h)
        ]
        self.guards.variables([*guards, *recorder.guard_on_frozen()], recorder.footprint.unguarded)
        self.guards.tensors([*self._captures, *self._returned_captures, *(ref_of(h) for h in seen)])
        #: Whether the recording before it had an obstacle too, so that it is no cache being filled.
        self.persists = False
        with NoFunctionHooks():
            self._leaves = [h for h in seen if h.is_leaf and h.requires_grad and not self.recorder]
            found = [recorder.entry_grads[id(leaf)] for leaf in self._leaves]
            pairs = zip(self._leaves, found, strict=True)
            self.grads_set = [(leaf, leaf.grad) for leaf, grad in pairs if leaf.grad is not grad]
        self.first_grads = self._grads(found)
        #: Whether its call was undone, to be run eagerly.
        self.rewound = recorder.rewind_if_needed([g for _, g in self.grads_set], findings.additions)
        recorder.footprint.take_back(findings)
        if (kind := self.results.uncopied) and not self.guards.obstacle:
            self.guards.unguarded = f"returns or assigns a new local {kind.__name__}"
        #: Why it can serve no call but the one that recorded it, if so.
        self.obstacle = self.guards.obstacle
        self.trace = recorder.optimizers.trace
        self._counters = recorder.optimizers.counters
        self._inputs = self.trace.inputs
        self._settings = self._read_settings()
        refs = (*recorder.formal_refs, *self._captures)
        signatures = [*(ref.signature for ref in refs), *(s for _, s in self.results.made)]
        self.device = signatures[0].place.mesh.device.type if signatures else None
        self._formal_signatures = [ref.signature for ref in recorder.formal_refs]
        self._floats = [formula() for formula in script.formulas]

    def _aliases_of(self, arguments: Sequence[AnyHandle]) -> list[Storage | None]:
        return [
            r.storage if id(r.storage) in self._storages else None for r in map(ref_of, arguments)
        ]

    def _read_settings(self) -> list[float]:
        return [read() for read in self._inputs]

    def _grads(self, grads: Sequence[torch.Tensor | None]) -> GradStates:
        return tuple(
            None
            if grad is None
            else id(ref_of(grad))
            if isinstance(grad, Handle) and ref_of(grad).id in self._captured
            else 0
            for grad in grads
        )

    def may_be_incomplete(self) -> bool:
        """Whether a worker has since had no memory for something, which may be a part of this."""
        return self._controller is not None and self._controller.shortages != self._shortages

    def fits(self, arguments: Sequence[AnyHandle]) -> bool:
        return self._takes(arguments) and self.guards.hold() and self._branches_hold()

    def _takes(self, arguments: Sequence[AnyHandle]) -> bool:
        return (
            self._aliases == self._aliases_of(arguments)
            and (self._offsets is None or self._offsets == [*map(offset_in, arguments)])
            and self._entry_signatures == [*map(_signature_of, self._captures)]
            and not (self._fillings and self._fills_otherwise(arguments))
            and self.guards.tensors_and_settings_hold()
            and not (self._logs and any(log.is_read for log in self._logs))
            and not (self._counts and any(type(value_of(n)) is not int for n, _ in self._counts))
        )

    def _fills_otherwise(self, arguments: Sequence[AnyHandle]) -> bool:
        return any(fills_its_memory(ref_of(arguments[at])) != did for at, did in self._fillings)

    def _branches_hold(self) -> bool:
        try:
            return self._counters.look_ahead() and all(map(operator.call, self.trace.branches))
        except ArithmeticError:  # the body will avoid it, or meet it where the user can see it
            return False

    def run_eagerly(self, why: str) -> None:
        """Keeps this recording only to show that the body has to run."""
        self.obstacle = self.guards.unguarded = why
        self.trace.branches.clear()

    def skip_body(self) -> None:
        for log in self._logs:
            log.is_behind = True

    def surprises(self, arguments: Sequence[AnyHandle]) -> list[Guard]:
        """The variables that have changed, unless the model or the arguments have too."""
        changed = self.guards.changed() if self._takes(arguments) else []
        is_usual = not changed or any(map(is_about_the_model, changed))
        return [] if is_usual or not self._branches_hold() else changed

    def grads_now(self) -> GradStates:
        if not self._leaves:
            return ()
        with NoFunctionHooks():
            return self._grads([leaf.grad for leaf in self._leaves])

    def uses_other_grads(self, other: Recording) -> bool:
        """Whether it accumulates into gradients that `other` did not find, or the reverse."""
        return [*filter(None, self.first_grads)] != [*filter(None, other.first_grads)]

    def divergence(self, other: Recording) -> str | None:
        where = self.script.divergence(other.script)
        if where is None and self.results.key() != other.results.key():
            return "in what it returns."
        return where

    def define(self, backend: str | None) -> None:
        """Sends the recording, in chunks. Every rank of it hears of every stream of it."""
        controller, script = self._controller, self.script
        lanes = script.lanes()
        if controller is None or not lanes:
            return
        ranks: Sequence[int] = lanes[0].ranks
        on_several_meshes = any(set(lane.ranks) != set(ranks) for lane in lanes)
        if on_several_meshes:
            ranks = tuple(sorted({rank for lane in lanes for rank in lane.ranks}))
        streams = list(dict.fromkeys(lane.stream for lane in lanes))
        definitions = [r for r in script.outside.values() if r.id not in self._captured]
        for index, stream in enumerate(streams):
            lane = controller.lane(ranks, stream)
            ref = Ref(controller.new_id(), lane.pending.append, None)
            part = self._part(lane, ref)
            written = [s for s, r in script.outside.items() if r.id in self._written]
            written += [script.formal_slots[at] for at in self._written_arguments]
            spec = RecordingSpec(
                name=self._name,
                outside={slot: r.id for slot, r in script.outside.items()},
                arguments=tuple(script.formal_slots[at] for at in part.arguments),
                results=tuple(self.results.made[at][0] for at in part.results),
                writes=frozenset(written),
                part=index,
                parts=len(streams),
                ranks=tuple(ranks) if on_several_meshes else None,
                backend=backend,
            )
            controller.define(ref, Entry(lane, Define((ref.id,), spec), caller()), definitions)
            lines = script.lines(stream)
            for start in range(0, len(lines), CHUNK_COMMANDS):
                chunk = lines[start : start + CHUNK_COMMANDS]
                data = sum(x.command.meta.nbytes for x in chunk if isinstance(x.command, Upload))
                extend = Extend((ref.id,), chunk)
                controller.define(ref, Entry(lane, extend, caller(), data + 64 * len(chunk)))
            self._parts.append(part)

    def _part(self, lane: Lane, definition: Ref) -> _StreamPart:
        def is_here(signature: Signature) -> bool:
            return signature.place.stream_name == lane.stream

        captures = [ref for ref in self._captures if is_here(ref.signature)]
        written = [ref for ref in captures if ref.id in self._written]
        given = [at for at, s in enumerate(self._formal_signatures) if is_here(s)]
        changed = [at for at in given if at in self._written_arguments]
        results = [at for at, (_, s) in enumerate(self.results.made) if is_here(s)]
        return _StreamPart(lane, definition, captures, written, given, changed, results)

    def check(self, arguments: Sequence[AnyHandle]) -> None:
        for position, handle in enumerate(arguments):
            storage = ref_of(handle).storage
            if storage is not None and storage.guarded:
                name = f"tensor argument {position} of {self._name}"
                check_storage(storage, name, position in self._written_arguments)
        for ref in (*self._captures, *self._returned_captures):
            if ref.storage is not None and ref.storage.guarded:
                check_storage(
                    ref.storage, f"a tensor captured by {self._name}", ref.id in self._written
                )

    def replay(self, arguments: Sequence[AnyHandle], grads: GradStates) -> object:
        made, _ = self.launch(arguments)
        if grads_set := self.verified.get(grads, self.grads_set):
            with NoFunctionHooks():
                for leaf, grad in grads_set:
                    leaf.grad = grad
        return self.results.assemble(self.results.handles(made, arguments))

    def launch(self, arguments: Sequence[AnyHandle]) -> tuple[list[Ref], list[float]]:
        """Issues a replay. Gives the refs that it makes, and its seeds and settings."""
        self.check(arguments)
        if self._inputs and (settings := self._read_settings()) != self._settings:
            self._settings, self._floats = settings, [formula() for formula in self.script.formulas]
        parameters: list[float] = []
        for draws in self.script.draws:
            parameters += draws.take()
        parameters += self._floats
        made = [signature.place.ref_for(signature) for _, signature in self.results.made]
        if (controller := self._controller) is not None:
            refs, serial = [*map(ref_of, arguments)], controller.new_id()
            submit(controller, [p.step(refs, made, (*parameters,), serial) for p in self._parts])
            note_replay(controller, self.script.entries)
        self._counters.advance()
        for key, spread in self._respreads:
            respread_ref(ref_of(arguments[key]) if isinstance(key, int) else key, spread)
        if self._bumped or self._bumped_arguments:
            bump_versions([*self._bumped, *[arguments[at] for at in self._bumped_arguments]])
        return made, parameters
