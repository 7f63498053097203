"""One finished recording: whether it fits a call, and its replay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from amonarch.controller.outbox import Entry, Lane
from amonarch.controller.sites import caller
from amonarch.handles.capture import Step
from amonarch.handles.handle import AnyHandle, Handle, ref_of
from amonarch.handles.issue import check_storage, submit
from amonarch.handles.place import Signature
from amonarch.handles.refs import Ref
from amonarch.protocol.commands import Define, Extend, RecordingSpec, Replay, Upload
from amonarch.recording.guards import is_about_the_model
from amonarch.recording.hyperparameters import current
from amonarch.recording.recorder import Recorder
from amonarch.recording.results import Results
from amonarch.recording.script import Script
from amonarch.recording.state.checks import Guard
from amonarch.recording.state.variables import assign
from amonarch.torch_compat.private import NoFunctionHooks, bump_versions

CHUNK_COMMANDS = 8192


class _Part:
    """What one stream does in a replay. `arguments` and `results` are positions."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.definition: Ref | None = None
        self.captures: list[Ref] = []
        self.written: list[Ref] = []
        self.arguments: list[int] = []
        self.results: list[int] = []


class Recording:
    """`verified` has the states of the gradients in which the function was seen to record this.

    For each, it has the gradients that the body then sets.
    """

    def __init__(self, recorder: Recorder, returned: Any, arguments: Sequence[AnyHandle]) -> None:
        self.script = script = Script(recorder)
        self.results = Results(recorder, script, returned)
        self.guards = recorder.guards
        self.verified: dict[Any, list[tuple[Handle, Any]]] = {}
        self._name = recorder.name
        self._controller = recorder.controller
        self._parts: list[_Part] = []
        self._captures = [r for r in script.outside.values() if isinstance(r.signature, Signature)]
        self._written = {ref.id for ref in self._captures if ref.storage in recorder.written}
        self._written_arguments = {
            at for at, ref in enumerate(recorder.formal_refs) if ref.storage in recorder.written
        }
        self._returned_captures = [ref_of(handle) for handle in self.results.captures]
        self._storages = {id(ref.shared_storage()) for ref in self._captures}
        self._aliases = self._aliases_of(arguments)
        absolute = script.uses_absolute_offsets() or any(self._aliases)
        self._offsets = _offsets_of(arguments) if absolute else None

        self._captured = {ref.id for ref in self._captures}
        formals = set(map(id, recorder.formals))
        seen = [handle for key, handle in recorder.seen.items() if key not in formals]
        self._bumped = list(filter(recorder.was_written, seen))
        self._bumped_arguments = [
            at for at, h in enumerate(recorder.formals) if recorder.was_written(h)
        ]
        guards, self._assignments = recorder.footprint.finish()
        self.guards.variables([*guards, *recorder.guard_on_frozen()], recorder.footprint.unguarded)
        self.guards.tensors([*self._captures, *self._returned_captures, *(ref_of(h) for h in seen)])
        #: Why it can serve no call but the one that recorded it, if so.
        self.obstacle = self.guards.obstacle
        #: Whether the recording before it had an obstacle too, so that it is no cache being filled.
        self.persists = False
        with NoFunctionHooks():
            self._leaves = [handle for handle in seen if handle.is_leaf and handle.requires_grad]
            found = [recorder.entry_grads[id(leaf)] for leaf in self._leaves]
            pairs = zip(self._leaves, found, strict=True)
            self.grads_set = [(leaf, leaf.grad) for leaf, grad in pairs if leaf.grad is not grad]
        self.first_grads = self._grads(found)
        #: Whether its call was undone, to be run eagerly.
        self.rewound = recorder.rewind_if_needed([grad for _, grad in self.grads_set])
        self.trace = recorder.optimizers.trace
        self._inputs = self.trace.inputs
        self._settings = self._read_settings()
        refs = (*recorder.formal_refs, *self._captures)
        signatures = [*(ref.signature for ref in refs), *(s for _, s in self.results.made)]
        self.device = signatures[0].place.mesh.device.type if signatures else None
        self._formal_signatures = [ref.signature for ref in recorder.formal_refs]
        self._floats = [formula() for formula in script.formulas]

    def _aliases_of(self, arguments: Sequence[AnyHandle]) -> list[Any]:
        storages = [ref_of(handle).storage for handle in arguments]
        return [storage if id(storage) in self._storages else None for storage in storages]

    def _read_settings(self) -> list[float]:
        return [read() for read in self._inputs]

    def _grads(self, grads: list[Any]) -> tuple[Any, ...]:
        """Whether each gradient is missing, is one that the recording uses, or is another."""
        return tuple(
            None
            if grad is None
            else id(ref)
            if (ref := getattr(grad, "_ref", None)) and ref.id in self._captured
            else 0
            for grad in grads
        )

    def fits(self, arguments: Sequence[AnyHandle]) -> bool:
        return self._takes(arguments) and self.guards.hold()

    def _takes(self, arguments: Sequence[AnyHandle]) -> bool:
        return (
            self._aliases == self._aliases_of(arguments)
            and (self._offsets is None or self._offsets == _offsets_of(arguments))
            and self.guards.tensors_and_settings_hold()
            and all(branch() for branch in self.trace.branches)
        )

    def surprises(self, arguments: Sequence[AnyHandle]) -> list[Guard]:
        """The variables that have changed, unless the model or the arguments have too."""
        changed = self.guards.changed() if self._takes(arguments) else []
        return [] if any(map(is_about_the_model, changed)) else changed

    def grads_now(self) -> tuple[Any, ...]:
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
            part = self._part(controller.lane(ranks, stream))
            ref = part.definition = Ref(controller.new_id(), part.lane.pending.append, None)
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
            controller.define(ref, Entry(part.lane, Define((ref.id,), spec), caller()), definitions)
            lines = script.lines(stream)
            for start in range(0, len(lines), CHUNK_COMMANDS):
                chunk = lines[start : start + CHUNK_COMMANDS]
                data = sum(x.command.meta.nbytes for x in chunk if isinstance(x.command, Upload))
                extend = Extend((ref.id,), chunk)
                controller.define(ref, Entry(part.lane, extend, caller(), data + 64 * len(chunk)))
            self._parts.append(part)

    def _part(self, lane: Lane) -> _Part:
        def is_here(signature: Any) -> bool:
            return bool(signature.place.stream_name == lane.stream)

        part = _Part(lane)
        part.captures = [ref for ref in self._captures if is_here(ref.signature)]
        part.written = [ref for ref in part.captures if ref.id in self._written]
        part.arguments = [at for at, s in enumerate(self._formal_signatures) if is_here(s)]
        part.results = [at for at, (_, s) in enumerate(self.results.made) if is_here(s)]
        return part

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

    def replay(self, arguments: Sequence[AnyHandle], grads: Any) -> Any:
        self.check(arguments)
        if self._inputs and (settings := self._read_settings()) != self._settings:
            self._settings, self._floats = settings, [formula() for formula in self.script.formulas]
        seeds = [value for draws in self.script.draws for value in draws.take()]
        parameters = (*seeds, *self._floats)
        made = [signature.place.new_ref(signature.meta) for _, signature in self.results.made]
        steps, serial = [], self._controller.new_id() if self._controller else 0
        for part in self._parts:
            assert part.definition is not None
            given = [ref_of(arguments[at]) for at in part.arguments]
            writes = [
                ref_of(arguments[at]) for at in part.arguments if at in self._written_arguments
            ]
            results = [made[at] for at in part.results]
            given_ids, result_ids = tuple([r.id for r in given]), tuple([r.id for r in results])
            command = Replay(part.definition.id, given_ids, result_ids, parameters, serial)
            reads = [part.definition, *given, *part.captures]
            steps.append(Step(part.lane, command, reads, writes + part.written, results))
        if self._controller is not None:
            submit(self._controller, steps)
        self._leave_as_recorded(arguments, self.verified.get(grads, self.grads_set))
        return self.results.wrap(made, arguments)

    def _leave_as_recorded(self, arguments: Sequence[AnyHandle], grads: list[Any]) -> None:
        bump_versions([*self._bumped, *[arguments[at] for at in self._bumped_arguments]])
        for variable, value in self._assignments:
            assign(variable, current(value))
        if grads:
            with NoFunctionHooks():
                for leaf, grad in grads:
                    leaf.grad = grad


def _offsets_of(arguments: Sequence[AnyHandle]) -> list[int]:
    return [getattr(handle, "_offset", 0) for handle in arguments]
