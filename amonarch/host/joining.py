"""A supervisor that somebody else started finds its controller, and asks to be let in."""

from __future__ import annotations

import functools
import math
import os
import socket
import ssl
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import psutil
import torch

from amonarch.errors import AmonarchError
from amonarch.host.supervisor import ControllerLine, Supervisor
from amonarch.protocol.relaying import FEWEST_RELAYED
from amonarch.protocol.supervision import Admit, Ask, ForRelay, Join, Leave, Ping, Versions
from amonarch.protocol.versions import versions
from amonarch.transport.access import fail_when_unreachable, format_address, tls_context

T = TypeVar("T")

_RETRY = 0.2
_CONNECT_PATIENCE = 5.0
_QUIET_WAIT = 10.0
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


class NotServing(AmonarchError):
    """The supervisor was refused, or could not reach its controller, or lost it."""


class ServedRank(NamedTuple):
    """One rank that a supervisor serves. `variables` are added to its workers' environment."""

    rank: int
    local_rank: int | None
    variables: Mapping[str, str]


def serve(
    controller: tuple[str, int],
    key: str,
    served: Sequence[ServedRank],
    interface: str | None,
    timeout: float,
) -> None:
    """Runs the ranks' workers until the mesh closes."""
    where, who = format_address(*controller), _name(served)
    if interface is not None:
        _address_of(interface, socket.AF_UNSPEC)
    gpus = [_gpus(each.variables.get(_VISIBLE_GPUS)) for each in served]
    context, deadline = tls_context(key, server=False), time.monotonic() + timeout
    line = _connect(controller, context, deadline)
    try:
        line.send(Versions(served[0].rank, versions()))
        asked = _answer(line, who, Ask)
        address = _own_address(line.connection, interface or asked.interface)
        relay = None
        if len(served) >= FEWEST_RELAYED:
            second = _connect(line.connection.getpeername()[:2], context, deadline)
            second.send(ForRelay(asked.ticket))
            _answer(second, who, Ping)
            relay = second.connection
        here, cores = (socket.gethostname(), os.getpid(), address), sorted(os.sched_getaffinity(0))
        for each, seen in zip(served, gpus, strict=True):
            line.send(Join(*here, each.local_rank, seen, cores, each.rank, len(served)))
        _adopt_settings(line, _answer(line, who, Admit))
        print(f"amonarch: {who} has joined {where}", file=sys.stderr, flush=True)
        variables = {each.rank: each.variables for each in served}
        _check_not_refused(Supervisor(line, relay, variables).run(), who)
    except OSError as error:
        raise NotServing(f"{who} lost its controller at {where}: {error}") from None


def _name(served: Sequence[ServedRank]) -> str:
    ranks = ", ".join(str(each.rank) for each in served)
    return f"rank {ranks}" if len(served) == 1 else f"the supervisor of ranks {ranks}"


def _answer(line: ControllerLine, who: str, expected: type[T]) -> T:
    if isinstance(order := line.receive(), Leave):
        _check_not_refused(order, who)
        raise NotServing(f"the mesh closed while {who} was joining")
    if not isinstance(order, expected):
        raise ConnectionError(f"the controller's line is garbled: {order} came out of turn")
    return order


def _check_not_refused(leave: Leave, who: str) -> None:
    if leave.refusal:
        raise NotServing(f"{who} was refused: {leave.refusal}")


def _connect(
    controller: tuple[str, int], context: ssl.SSLContext, deadline: float
) -> ControllerLine:
    """Keeps trying, since a job's processes start in any order."""
    where = format_address(*controller)
    speak_at = time.monotonic() + _QUIET_WAIT
    while True:
        try:
            with socket.create_connection(controller, _CONNECT_PATIENCE) as plain:
                plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                plain.settimeout(max(deadline - time.monotonic(), _CONNECT_PATIENCE))
                return ControllerLine(context.wrap_socket(plain))
        except ssl.SSLCertVerificationError:
            raise NotServing(
                f"whatever listens at {where} does not hold this worker's key; set AMONARCH_KEY "
                "to the `key` that listen_mesh() was given"
            ) from None
        except OSError as error:
            if time.monotonic() >= deadline:
                raise NotServing(
                    f"no controller answered at {where} ({error}); check that listen_mesh() has "
                    "that address and that no firewall is in the way, or raise --timeout"
                ) from None
            if time.monotonic() >= speak_at:  # once, or a mistyped address would look like a hang
                speak_at = math.inf
                waiting = f"amonarch: waiting for a controller at {where} ({error})"
                print(waiting, file=sys.stderr, flush=True)
            time.sleep(_RETRY)


def _adopt_settings(line: ControllerLine, admit: Admit) -> None:
    line.connection.settimeout(None)
    fail_when_unreachable(line.connection, admit.lost_after)
    sys.path[:] = dict.fromkeys([*admit.path, *map(os.path.abspath, sys.path)])
    if os.path.isdir(admit.directory):
        os.chdir(admit.directory)


def _own_address(connection: socket.socket, interface: str | None) -> str:
    """For gloo. Unless the user has chosen, the one from which the controller is reached."""
    if interface is not None:
        os.environ["NCCL_SOCKET_IFNAME"] = f"={interface}"
    interface = interface or os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    return _address_of(interface, connection.family) if interface else connection.getsockname()[0]


def _address_of(interface: str, family: int) -> str:
    known = {
        name: found
        for name, entries in psutil.net_if_addrs().items()
        if (found := [e for e in entries if e.family in (socket.AF_INET, socket.AF_INET6)])
    }
    if interface not in known:
        raise NotServing(
            f"host {socket.gethostname()} has no interface {interface!r} with an address; "
            f"use one of {sorted(known)}"
        )
    return str(min(known[interface], key=lambda entry: entry.family != family).address)


@functools.cache
def _gpus(visible: str | None) -> list[str]:
    """Asked in a child, since a process that has touched CUDA cannot fork workers that use it."""
    if not torch.backends.cuda.is_built():
        return []
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        try:
            if visible is not None:
                os.environ[_VISIBLE_GPUS] = visible
            for index in range(torch.cuda.device_count()):
                os.write(write, f"{torch.cuda.get_device_properties(index).uuid}\n".encode())
        finally:
            os._exit(0)
    os.close(write)
    with open(read) as answer:
        uuids = answer.read().split()
    os.waitpid(child, 0)
    return uuids
