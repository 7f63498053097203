"""The `amonarch` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from amonarch.cli import attach, demo, doctor, plan, worker
from amonarch.protocol.versions import VERSION


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="amonarch", description="Tools for amonarch programs.")
    parser.add_argument("--version", action="version", version=f"amonarch {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    demo.add_command(commands)
    plan.add_command(commands)
    doctor.add_command(commands)
    attach.add_commands(commands)
    worker.add_command(commands)
    options = parser.parse_args(arguments)
    return int(options.run(options))
