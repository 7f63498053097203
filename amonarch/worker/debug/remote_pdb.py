"""Python's own pdb, kept within the user's frames and talking through a channel."""

from __future__ import annotations

import bdb
import builtins
import contextlib
import ctypes
import functools
import inspect
import pdb
import re
import sys
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from amonarch.protocol.debugging import Kind, WayOut
from amonarch.worker.debug.channel import Channel, Switchboard
from amonarch.worker.debug.frames import called_by, is_library, is_ours, nearest_of_ours
from amonarch.worker.debug.preempt import Target

# The other backend allows one debugger in a process, and streams pause side by side.
_BACKEND: dict[str, Any] = {"backend": "settrace"} if sys.version_info >= (3, 14) else {}


class RemotePdb(pdb.Pdb):
    """Debugs what `entry`, a frame of amonarch's, calls.

    Stepping stays in one session. `continue` ends it, and the next stop begins another.
    """

    def __init__(
        self, board: Switchboard, kind: Kind, stream: str, entry: FrameType | None = None
    ) -> None:
        self.channel = Channel(board, kind, stream, self)
        file: Any = self.channel
        super().__init__(stdin=file, stdout=file, nosigint=True, readrc=False, **_BACKEND)
        self.entry = entry
        self.interacting = self.evaluating = False
        self._kind = kind
        #: The thread that prompts.
        self.target: Target | None = None
        self._breaking_in = False
        self._abort: tuple[type[BaseException], tuple[str, ...]] | None = None

    def break_in(self, frame: FrameType) -> None:
        """Stops at the next step, even if that is deep in a library or in `time.sleep`."""
        self.set_trace(frame)
        self._breaking_in = True

    def run_to_breakpoints(self) -> None:
        self.reset()
        self.botframe = self.entry
        self.set_continue()
        sys.settrace(self.trace_dispatch)

    def finish(self) -> None:
        sys.settrace(None)
        self.channel.end()
        # Only the cycle collector frees a Pdb, and the user's values must not wait for that.
        self.forget()
        self.displaying: dict[FrameType, dict[str, object]] = {}
        self.botframe = self.stopframe = self.returnframe = self.entry = None
        self.enterframe = self.cmdframe = None
        self.frame_trace_lines_opcodes: dict[FrameType, tuple[bool, bool]] = {}
        self.rcLines, self.cmdqueue = [], []
        if sys.version_info < (3, 14):
            self.curframe_locals = {}

    def post_mortem(self, error: BaseException, trace: TracebackType) -> None:
        self.reset()
        self.message("".join(traceback.format_exception_only(error)).rstrip())
        try:
            self.interaction(None, trace)
        finally:
            self.finish()

    def trace_dispatch(self, frame: FrameType, event: str, arg: object) -> Callable[..., Any]:
        if self._breaking_in and (frames := called_by(self.entry, frame)):
            self._breaking_in = False
            self.interaction(next((f for f in frames if not is_library(f)), frames[0]), None)
            return self.trace_dispatch
        tracer = super().trace_dispatch(frame, event, arg)
        outermost = event == "return" and frame.f_back is self.entry and not is_ours(frame)
        if outermost and self._kind is not Kind.PIPE and not _is_generator(frame):
            self.finish()
        return tracer

    def stop_here(self, frame: FrameType) -> bool:
        return super().stop_here(frame) and self._is_users(frame)

    def break_here(self, frame: FrameType) -> bool:
        try:
            return super().break_here(frame)
        except KeyError:  # breakpoints belong to the process, and another stream cleared this one
            return False

    def get_stack(
        self, f: FrameType | None, t: TracebackType | None
    ) -> tuple[list[tuple[FrameType, int]], int]:
        stack, index = super().get_stack(f, t)
        frames = [frame for frame, _ in stack]
        start = frames.index(self.entry) if self.entry in frames else 0
        shown = [at for at in range(start, len(stack)) if not is_ours(frames[at])]
        return [stack[at] for at in shown], max(0, sum(at <= index for at in shown) - 1)

    def interaction(self, frame: FrameType | None, trace: TracebackType | None) -> None:
        self.interacting, self.target = True, Target()
        try:
            with self.channel.as_standard_streams():
                super().interaction(frame, trace)
        finally:
            self.interacting = False
        if self._abort is not None and self._kind is not Kind.POST_MORTEM:
            kind, args = self._abort
            self._abort = None
            self.clear_all_breaks()
            self.finish()
            raise kind(*args)

    def set_continue(self) -> None:
        if self._kind is not Kind.POST_MORTEM:
            super().set_continue()
        self.channel.end()

    def default(self, line: str) -> bool | None:  # type: ignore[override]
        # Pdb's own swaps the whole process's stdout, and with it that of the other streams.
        frame = self.curframe
        assert frame is not None
        names = self._locals()
        try:
            source = line.removeprefix("!").strip() + "\n"
            try:
                code = compile(source, "<stdin>", "eval")
            except SyntaxError:
                if getattr(self, "async_shim_frame", None) and re.search(r"\bawait\b", source):
                    return super().default(line)  # which leaves it for `set_trace_async` to run
                code = compile(source, "<stdin>", "single")
            self.displayhook(eval(code, frame.f_globals, names))  # Python's would keep it as `_`
        except BaseException as error:
            self.error(traceback.format_exception_only(error)[-1].strip())
        if sys.version_info < (3, 13):  # or only the innermost frame would keep an assignment
            assigned = dict(names)  # reading `f_locals` undoes it, and is needed to write back
            frame.f_locals.update(assigned)
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        return None

    def onecmd(self, line: str) -> bool:
        try:
            self.evaluating = True
            return super().onecmd(line)
        except Exception as error:  # a mistyped command must not fail the user's call
            self.error(traceback.format_exception_only(error)[-1].strip())
            return False
        finally:
            self.evaluating = False

    def do_interact(self, arg: str) -> None:
        with contextlib.suppress(SystemExit):
            super().do_interact(arg)

    def do_run(self, arg: str) -> None:
        self.error("a remote function cannot be restarted; use `jump`, or call it again")

    def do_quit(self, arg: str) -> bool:
        self._abort = (bdb.BdbQuit, ("the call was quit in the debugger",))
        return True

    def do_EOF(self, arg: str) -> bool:
        how = self.channel.leaving
        if how is WayOut.INTERRUPT:
            self._abort = (KeyboardInterrupt, ())
        elif how in (WayOut.CONTINUE, WayOut.DETACH):
            if how is WayOut.DETACH:
                self.clear_all_breaks()
            self.set_continue()
        else:
            self.do_quit(arg)
        return True

    do_restart = do_run
    do_q = do_exit = do_quit
    for _name in ("interact", "run", "quit", "EOF"):  # `help` reads these
        locals()[f"do_{_name}"].__doc__ = getattr(pdb.Pdb, f"do_{_name}").__doc__

    def _is_users(self, frame: FrameType) -> bool:
        return not is_ours(frame) and nearest_of_ours(frame) is self.entry

    def _locals(self) -> Any:
        assert self.curframe is not None
        return self.curframe.f_locals if sys.version_info >= (3, 13) else self.curframe_locals

    def endings(self, line: str) -> list[str]:
        """The names, attributes or commands that the last word of `line` could be."""
        assert self.curframe is not None
        *path, start = re.split(r"[^\w.]", line)[-1].split(".")
        names = vars(builtins) | self.curframe.f_globals | dict(self._locals())
        try:
            words = dir(functools.reduce(getattr, path[1:], names[path[0]])) if path else [*names]
        except Exception:
            return []
        if line == start:
            words += [name[3:] for name in self.get_names() if name.startswith("do_")]
        shown = (word for word in words if start or not word.startswith("_"))
        return sorted({word for word in shown if word.startswith(start)})

    def ctrl_c(self) -> None:
        """As in plain pdb, it ends an expression, and breaks into a step."""
        if self.target is not None and self.evaluating:
            self.target.throw(KeyboardInterrupt)
        elif self.target is not None and not self.interacting:
            self.target.call(lambda frame: self.break_in(frame) if self.channel.session else None)

    def where(self) -> tuple[str, int, str]:
        frame, line = self.stack[self.curindex]
        return frame.f_code.co_filename, line, frame.f_code.co_name


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE))
