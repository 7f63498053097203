"""A program as one Python function: a line for each command, and each value in a local."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from amonarch.protocol.commands import Reclaim
from amonarch.protocol.op_commands import unpack_op
from amonarch.torch_compat.private import BelowAutograd, usual_dispatch_keys
from amonarch.worker.context import Context
from amonarch.worker.replay.fusion import FusedRun, fused_runs
from amonarch.worker.replay.program import Instruction, Program, bind, is_parameter

RunStep = Callable[[Instruction, dict[int, object]], None]


class _Tainted(Exception):
    """A command that does not raise has made or written a value that failed."""

    def __init__(self, values: dict[int, object]) -> None:
        self.values = values


class _Globals:
    """Names for the constants of a generated function."""

    def __init__(self) -> None:
        self._values: dict[str, object] = {}
        self._names: dict[int, str] = {}

    def name(self, value: object) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self._values[name] = value
        return name

    def define_replay(self, lines: Sequence[str]) -> Callable[..., dict[int, object]]:
        scope, self._values, self._names = self._values, {}, {}
        exec(compile("\n    ".join(lines), __file__, "exec"), scope)
        function = scope.pop("replay")
        assert callable(function)
        return function


class _Locals:
    """Names for the live slots. They are reused, so that a long program needs few."""

    def __init__(self, slots: Sequence[int]) -> None:
        self.names: dict[int, str] = {}
        self._free: list[str] = []
        self.assign(slots)

    def assign(self, slots: Sequence[int]) -> list[str]:
        for slot in slots:
            if slot not in self.names:
                self.names[slot] = self._free.pop() if self._free else f"v{len(self.names)}"
        return [self.names[slot] for slot in slots]

    def release(self, slots: Sequence[int]) -> list[str]:
        names = [self.names.pop(slot) for slot in slots if slot in self.names]
        self._free += names
        return names


class Generated:
    def __init__(self, program: Program, context: Context) -> None:
        self._steps, self._deaths, self._fixed = program.steps, program.deaths, program.fixed
        self._context = context
        self._inputs = [*program.captures, *program.arguments]
        self._runs = fused_runs(program)
        self._globals = _Globals()
        variables = _Locals(self._inputs)
        head = f"def replay({', '.join(['parameters', 'run_step', *variables.names.values()])}):"
        lines = list(self._lines(variables))
        self._first_steps, body = [index for index, _ in lines], [line for _, line in lines]
        results = (
            f"{s}: {variables.names[s]}" for s in program.spec.results if s in variables.names
        )
        self._function = self._globals.define_replay(
            [head, *body, f"return {{{', '.join(results)}}}"]
        )

    def run(
        self, inputs: dict[int, object], parameters: Sequence[object], run_step: RunStep
    ) -> tuple[int, dict[int, object]]:
        """The step at which the interpreter must go on, and the values that are live there."""
        try:
            given = [inputs[slot] for slot in self._inputs]
            with BelowAutograd():  # which has nothing to do here, and takes a tenth of a small op
                return len(self._steps), self._function(parameters, run_step, *given)
        except BaseException as error:
            return self._hand_over(error, parameters)

    def _hand_over(
        self, error: BaseException, parameters: Sequence[object]
    ) -> tuple[int, dict[int, object]]:
        trace = error.__traceback__ and error.__traceback__.tb_next
        assert trace is not None
        line = trace.tb_lineno - 2
        variables = _Locals(self._inputs)
        index = self._first_steps[line]
        for _ in itertools.islice(self._lines(variables), line):
            pass
        held = trace.tb_frame.f_locals
        values = {slot: held[name] for slot, name in variables.names.items()} | self._fixed
        step, context = self._steps[index], self._context
        if index in self._runs:  # it wrote nothing, so its ops can run again, one by one
            return index, values
        if isinstance(error, _Tainted):
            values.update(error.values)
        elif step.op is None:
            raise error
        else:
            context.step, context.origin = step.number, step.origin
            step.op.fail(values, step.bound(parameters), context.fail(error))
        for slot in self._deaths[index]:
            values.pop(slot, None)
        return index + 1, values

    def _lines(self, variables: _Locals) -> Iterator[tuple[int, str]]:
        """Each line with the index of its first step. `variables` follows along."""
        index = 0
        while index < len(self._steps):
            run = self._runs.get(index)
            end = run.end if run else index + 1
            line = self._fused(run, variables) if run else self._line(self._steps[index], variables)
            dead = variables.release([s for at in range(index, end) for s in self._deaths[at]])
            yield index, line + (f"; del {', '.join(dead)}" if dead else "")
            index = end

    def _line(self, step: Instruction, variables: _Locals) -> str:
        name = self._globals.name
        reads = [variables.names.get(slot) or name(self._fixed[slot]) for slot in step.reads]
        results = variables.assign(step.results)
        if step.op is None:
            command = f"{name(self._command)}({', '.join(['run_step', name(step), *reads])})"
            return f"[{', '.join(results)}] = {command}"
        parts = unpack_op(step.command, step.op.spec)
        *scalars, seed = (
            f"{name(bind)}({name(value)}, parameters)" if is_parameter(value) else name(value)
            for value in (*parts.scalars, parts.seed)
        )
        return step.op.source(results, reads, scalars, seed, name)

    def _fused(self, run: FusedRun, variables: _Locals) -> str:
        reads = [variables.names[slot] for slot in run.reads]
        results = variables.assign(run.results)
        return f"[{', '.join(results)}] = {self._globals.name(run)}({', '.join(reads)})"

    def _command(self, run_step: RunStep, step: Instruction, *reads: object) -> list[object]:
        values = dict(zip(step.reads, reads, strict=True))
        with usual_dispatch_keys():
            run_step(step, values)
        # A borrower may have failed the tensor that `Reclaim` takes back without naming it.
        poison = self._context.poison
        if poison.marks and (isinstance(step.command, Reclaim) or poison.first(values.values())):
            raise _Tainted(values)
        return [values.get(slot) for slot in step.results]
