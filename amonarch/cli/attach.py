"""`amonarch debug`, `status` and `stacks`: a look into your own running programs."""

from __future__ import annotations

import argparse
import contextlib
import os
import select
import socket
import sys
from typing import NamedTuple

from amonarch.debugger import rendezvous
from amonarch.debugger.rendezvous import Wire

_GREETING_PATIENCE = 5.0
_POLL = 0.05


class _Found(NamedTuple):
    name: str
    title: str
    wire: Wire


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    for name, summary in (
        ("debug", "attach a pdb prompt to a program's paused ranks"),
        ("status", "show what each rank holds and is doing"),
        ("stacks", "show the Python stack of every busy stream"),
    ):
        parser = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        parser.add_argument("pid", nargs="?", help="the controller's process id, if several run")
        parser.set_defaults(run=_run, command=name, pause=False)
        if name == "debug":
            parser.add_argument(
                "--pause", action="store_true", help="break into the functions now running"
            )


def _run(options: argparse.Namespace) -> int:
    try:
        found = _controllers(options.pid)
        if not found:
            which = f"with process id {options.pid} " if options.pid else ""
            return _fail(f"no program of yours {which}has a mesh open on this machine")
        if options.command == "debug" and len(found) > 1:
            listed = "".join(f"\n  amonarch debug {each.name}    # {each.title}" for each in found)
            return _fail(f"several meshes are open; choose one:{listed}")
        for each in found:
            each.wire.send(command=options.command, pause=options.pause)
        return max([_converse(each) for each in found])
    except KeyboardInterrupt:
        print()
        return 0 if options.command == "debug" else 130
    except OSError as error:
        return _fail(str(error))


def _fail(why: str) -> int:
    print(f"amonarch: {why}", file=sys.stderr)
    return 1


def _controllers(wanted: str | None) -> list[_Found]:
    found = []
    for path in sorted(rendezvous.directory().glob("*.sock")):
        pid = path.stem.partition("-")[0]
        if wanted not in (None, pid, path.stem):
            continue
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(str(path))
            wire = Wire(connection)
            if (hello := wire.receive(_GREETING_PATIENCE)) is None:
                raise TimeoutError
        except OSError as error:
            connection.close()
            if isinstance(error, ConnectionRefusedError):  # its program was killed
                path.unlink(missing_ok=True)
            elif isinstance(error, TimeoutError):
                _fail(f"process {pid} does not answer; it may be stopped")
            continue
        found.append(_Found(path.stem, f"{hello['program']} (pid {pid}; {hello['mesh']})", wire))
    return found


def _converse(found: _Found) -> int:
    print(found.title, flush=True)
    keyboard, prompted = _Keyboard(), False
    with contextlib.closing(found.wire) as wire, contextlib.suppress(ConnectionError):
        while True:
            if prompted and keyboard.has_line():
                wire.send(line=keyboard.take())
                prompted = False
            if (message := wire.receive(_POLL if prompted else None)) is None:
                continue
            if "error" in message:
                return _fail(message["error"])
            print(message.get("text", message.get("prompt", "")), end="", flush=True)
            prompted = "prompt" in message
            if "done" in message or ("idle" in message and keyboard.is_spent()):
                return 0
    print("The program has ended.")
    return 0


class _Keyboard:
    """Lines from stdin, without blocking, since the controller may take a prompt back."""

    def __init__(self) -> None:
        self._unread = b""
        self._ended = False

    def has_line(self) -> bool:
        if b"\n" not in self._unread and select.select([0], [], [], 0)[0]:
            data = os.read(0, 1 << 16)
            self._unread += data
            self._ended = not data
        return self._ended or b"\n" in self._unread

    def take(self) -> str | None:
        """`None` at the end of input."""
        line, newline, self._unread = self._unread.partition(b"\n")
        self._ended = False
        text = line.decode(errors="replace")
        if not (newline and os.isatty(0)):
            print(text)  # no terminal has echoed it
        return text if line or newline else None

    def is_spent(self) -> bool:
        """Whether piped commands have run out."""
        return not os.isatty(0) and self.has_line() and not self._unread
