"""A program as one Python function: a line for each command, and each value in a local."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from amonarch.errors import UsageError
from amonarch.protocol.commands import Input, Parameter, Reclaim, Scalar
from amonarch.protocol.op_commands import unpack_op
from amonarch.torch_compat.autograd import no_view_tracking
from amonarch.torch_compat.dispatcher import BelowAutograd, usual_dispatch_keys
from amonarch.torch_compat.settings import DEFAULT_DTYPE, NO_SETTINGS, Settings
from amonarch.worker import settings
from amonarch.worker.context import Context
from amonarch.worker.ops import Op
from amonarch.worker.replay.fusion import FusedRun, fused_runs
from amonarch.worker.replay.program import Instruction, Program, bind, is_parameter

RunStep = Callable[[Instruction, dict[int, object]], None]

#: Torch would make a tensor of the number at each call, which takes longer than a small op.
WITH_A_NUMBER = {
    f"aten.{name}{in_place}.{overload}": f"{name}{in_place}"
    for name in ("add", "sub", "mul", "div")
    for in_place in ("", "_")
    for overload in ("Tensor", "Scalar")
}


class _Tainted(Exception):
    """A command has run, and the interpreter must go on, as when it made a value that failed."""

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
        self._runs, self._float_steps = fused_runs(program), program.float_steps
        #: The positions of the parameters that the function also takes as tensors.
        self._numbers: set[int] = set()
        shared = None if self._runs else _shared_settings(program.steps)
        self._hold = settings.SettingsHold(shared or NO_SETTINGS)
        self._is_held = shared is not None
        self._globals = _Globals()
        variables = _Locals(self._inputs)
        names = ["parameters", "numbers", "run_step", *variables.names.values()]
        head = f"def replay({', '.join(names)}):"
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
        given = [inputs[slot] for slot in self._inputs]
        numbers = {at: _as_tensor(parameters[at]) for at in self._numbers}
        try:
            self._hold.take()
        except UsageError:  # which the op that needs the setting will meet again
            return 0, inputs
        try:
            # Autograd has nothing to do here, and takes a third of a small op.
            with BelowAutograd(), no_view_tracking():
                return len(self._steps), self._function(parameters, numbers, run_step, *given)
        except BaseException as error:
            return self._hand_over(error, parameters)
        finally:
            self._hold.release()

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
            line = self._fused(run, variables) if run else self._line(index, variables)
            dead = variables.release([s for at in range(index, end) for s in self._deaths[at]])
            yield index, line + (f"; del {', '.join(dead)}" if dead else "")
            index = end

    def _line(self, index: int, variables: _Locals) -> str:
        step, name = self._steps[index], self._globals.name
        reads = [variables.names.get(slot) or name(self._fixed[slot]) for slot in step.reads]
        results = variables.assign(step.results)
        if step.op is None:
            command = f"{name(self._command)}({', '.join(['run_step', name(step), *reads])})"
            return f"[{', '.join(results)}] = {command}"
        parts = unpack_op(step.command, step.op.spec)
        if index in self._float_steps and (number := self._number(step.op, parts.scalars)):
            call = f"{reads[0]}.{WITH_A_NUMBER[step.op.spec.name]}({number})"
            return f"{results[0]} = {call}" if results else call
        *scalars, seed = map(self._value, (*parts.scalars, parts.seed))
        line = step.op.source(results, reads, scalars, seed, self._unheld)
        needs = step.op.spec.settings.values
        if DEFAULT_DTYPE in needs or (needs and not step.op.keeps_its_promise):
            # It takes a hold of its own, and might wait there for a stream that waits for ours.
            return f"{name(self._hold)}.release(); {line}; {name(self._hold)}.take()"
        return line

    def _value(self, value: object) -> str:
        name = self._globals.name
        if isinstance(value, Parameter):
            return f"parameters[{value.position}]"
        return f"{name(bind)}({name(value)}, parameters)" if is_parameter(value) else name(value)

    def _number(self, op: Op, scalars: Sequence[object]) -> str | None:
        """The op's second operand as a tensor, if it is a number and the op takes no other."""
        kinds = [*map(type, op.spec.args)]
        if kinds != [Input, Scalar] or op.spec.kwargs or not op.keeps_its_promise:
            return None
        if settings.under(op.spec.settings, id) is not id:  # as when it flushes denormals
            return None
        if isinstance(number := scalars[0], Parameter):
            self._numbers.add(number.position)
            return f"numbers[{number.position}]"
        return self._globals.name(_as_tensor(number)) if type(number) in (int, float) else None

    def _unheld(self, value: object) -> str:
        """Names a kernel without its own hold on the settings, if the whole function has one."""
        return self._globals.name(getattr(value, "unheld", value) if self._is_held else value)

    def _fused(self, run: FusedRun, variables: _Locals) -> str:
        reads = [variables.names[slot] for slot in run.reads]
        results = variables.assign(run.results)
        return f"[{', '.join(results)}] = {self._globals.name(run)}({', '.join(reads)})"

    def _command(self, run_step: RunStep, step: Instruction, *reads: object) -> list[object]:
        values = dict(zip(step.reads, reads, strict=True))
        self._hold.release()  # it may wait for a stream that needs other settings
        with usual_dispatch_keys():
            run_step(step, values)
        # A borrower may have failed the tensor that `Reclaim` takes back without naming it.
        poison = self._context.poison
        if poison.marks and (isinstance(step.command, Reclaim) or poison.first(values.values())):
            raise _Tainted(values)
        try:
            self._hold.take()
        except UsageError:
            raise _Tainted(values) from None
        return [values.get(slot) for slot in step.results]


def _as_tensor(number: Any) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float32, device="cpu")


def _shared_settings(steps: Sequence[Instruction]) -> Settings | None:
    """Those of all the ops, if one hold can serve them. A custom op may run for long."""
    shared: Settings | None = NO_SETTINGS
    for spec in (step.op.spec for step in steps if step.op is not None):
        shared = None if shared is None or spec.source else shared.joined(spec.settings)
    return shared and shared.only({*shared.values} - {DEFAULT_DTYPE})
