"""Times each command, in place of the plain `execute`, while a trace is on."""

from __future__ import annotations

import time
from typing import Any

from amonarch.protocol.commands import AnyCommand, Call, Reduce, Replay
from amonarch.protocol.debugging import Slice
from amonarch.protocol.op_commands import op_definition
from amonarch.worker.context import Context
from amonarch.worker.handlers import execute
from amonarch.worker.replay.running import replay

MOST_SLICES = 500_000


class CommandTimer:
    def __init__(self) -> None:
        self.slices: list[Slice] = []
        self.left_out = 0

    def execute(self, context: Context, env: dict[int, object], command: AnyCommand) -> None:
        name, origin = _name(env, command), context.origin
        start = time.time_ns()
        if type(command) is Replay:
            replay(context, env, command, self.execute)
        else:
            execute(context, env, command)
        end = time.time_ns()
        if len(self.slices) < MOST_SLICES:
            self.slices.append(Slice(context.stream, context.ident, name, origin, start, end))
        else:
            self.left_out += 1


def _name(env: dict[int, Any], command: AnyCommand) -> str:
    if type(command) is tuple:
        return str(env[op_definition(command)].spec.name)
    if type(command) is Call:
        return str(env[command.reads[0]].name)
    if type(command) is Replay:
        return f"replay {env[command.recording].spec.name}"
    if type(command) is Reduce:
        return f"reduce {command.reduction} over {', '.join(command.dims)}"
    return type(command).__name__
