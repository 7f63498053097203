"""`amonarch debug`, `status` and `stacks`: a look into your own running programs."""

from __future__ import annotations

import argparse
import contextlib
import socket
import sys
from typing import NamedTuple

from amonarch.debugger.client import AttachedPrompt
from amonarch.debugger.rendezvous import JsonSocket
from amonarch.transport import runtime_directory

_GREETING_PATIENCE = 5.0


class _Found(NamedTuple):
    name: str
    title: str
    wire: JsonSocket


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    for name, summary in (
        ("debug", "attach a pdb prompt to a program's paused ranks"),
        ("status", "show what each rank holds and is doing"),
        ("stacks", "show the Python stack of every busy stream"),
    ):
        parser = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        parser.add_argument("pid", nargs="?", help="the controller's process id, if several run")
        parser.set_defaults(run=_run, command=name, pause=False, watch=False, all=False)
        if name == "debug":
            parser.add_argument(
                "--pause", action="store_true", help="break into the functions now running"
            )
        elif name == "status":
            parser.add_argument("--watch", action="store_true", help="keep it up to date")
            parser.add_argument("--all", action="store_true", help="give every rank its own row")


def _run(options: argparse.Namespace) -> int:
    stays = options.command == "debug" or options.watch
    try:
        found = _controllers(options.pid)
        if not found:
            which = f"with process id {options.pid} " if options.pid else ""
            return _fail(f"no program of yours {which}has a mesh open on this machine")
        if stays and len(found) > 1:
            command = "status --watch" if options.watch else "debug"
            listed = "".join(f"\n  amonarch {command} {it.name}    # {it.title}" for it in found)
            return _fail(f"several meshes are open; choose one:{listed}")
        for each in found:
            each.wire.send(
                command=options.command, pause=options.pause, watch=options.watch, all=options.all
            )
        return _watch(found[0]) if options.watch else max([_converse(each) for each in found])
    except KeyboardInterrupt:
        print()
        return 0 if stays else 130
    except OSError as error:
        return _fail(str(error))


def _fail(why: str) -> int:
    print(f"amonarch: {why}", file=sys.stderr)
    return 1


def _controllers(wanted: str | None) -> list[_Found]:
    found = []
    for path in sorted(runtime_directory.directory().glob("*.sock")):
        pid = path.stem.partition("-")[0]
        if wanted not in (None, pid, path.stem):
            continue
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(str(path))
            wire = JsonSocket(connection)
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


def _watch(found: _Found) -> int:
    from amonarch.cli.live import follow  # its library takes long to import

    with contextlib.closing(found.wire) as wire, contextlib.suppress(ConnectionError):
        follow(found.title, wire)
    print("The mesh has closed.")
    return 0


def _converse(found: _Found) -> int:
    print(found.title, flush=True)
    with contextlib.closing(found.wire) as wire, contextlib.suppress(ConnectionError):
        error = AttachedPrompt(wire).hold()
        return 0 if error is None else _fail(error)
    print("The program has ended.")
    return 0
