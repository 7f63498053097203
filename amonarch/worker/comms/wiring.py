"""This worker's TCP connections to its peers, which gloo makes and this module watches.

Gloo cannot tell a peer that is slow from one that is cut off, but the kernel can: the peer's kernel
answers keepalive probes even while its process is busy or stopped. A connection that goes
unanswered is shut down here, which gloo reports like a reset. `TCP_USER_TIMEOUT` would not do,
since it also ends a connection whose peer answers but reads nothing.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from amonarch.torch_compat.process_groups import gloo_backend, gloo_device, gloo_greeting
from amonarch.worker.devices import FOREVER

Address = tuple[str, int]

_SO_PEERNAME = 28  # unlike getpeername(), it answers while the socket connects
_IP_FAMILIES = socket.AF_INET, socket.AF_INET6
_ESTABLISHED, _SYN_SENT, _LISTEN = 1, 2, 10
_CHECKS_IN_PATIENCE = 16
_TCP_INFO = struct.Struct("BxBB48xII84xI")
_DESCRIPTORS_TO_LISTEN = 4
_DESCRIPTORS_TO_LOOK = 2

_new_device = threading.Lock()


class _TcpInfo(NamedTuple):
    state: int
    retransmits: int
    probes: int
    ms_since_data: int
    ms_since_ack: int
    unsent_bytes: int

    @classmethod
    def of(cls, connection: socket.socket) -> _TcpInfo:
        raw = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        return cls(*_TCP_INFO.unpack(raw.ljust(_TCP_INFO.size, b"\0")))


class GlooDevice(NamedTuple):
    """Peers reach it at `address`. It has a thread, and both end with its last user."""

    native: object
    address: Address


@dataclass
class _Connection:
    ends: tuple[Address, Address]
    found: float = field(default_factory=time.monotonic)
    was_unanswered: bool = False
    checks_since_end: int = 0


class Wiring:
    """`closed` counts the connections that have ended. `jammed` is called if gloo deadlocks."""

    def __init__(self, host: str, lost_after: float, jammed: Callable[[], None]) -> None:
        self.closed = 0
        self._jammed = jammed
        self._host = host
        # Short of `lost_after`, to leave time for the error to reach the user.
        self.patience = min(max(0.75 * lost_after, 1.5), 86_400)
        self._interval = min(self.patience / _CHECKS_IN_PATIENCE, 1)
        self._lock = threading.Lock()
        self._listening: GlooDevice | None = None
        self._is_watching = False
        self._listeners: set[Address] = set()
        self._connections: dict[int, _Connection] = {}
        self._doubted: dict[str, float] = {}
        self._promised = 0

    def listen(self) -> GlooDevice:
        """One for all groups, since each device's thread wakes 100 times a second."""
        with self._lock:
            if self._listening is None:
                need_descriptors(_DESCRIPTORS_TO_LISTEN)
                self._listening = _listening_device(self._host)
            if not self._is_watching:
                threading.Thread(target=self._watch, name="amonarch-wiring", daemon=True).start()
                self._is_watching = True
            return self._listening

    def retire(self, device: GlooDevice) -> None:
        """After a `connect` that failed. Later groups get a new device.

        A device keeps each connection that nobody has asked it for, until it is freed.
        """
        with self._lock:
            if self._listening is device:
                self._listening = None

    def connect(
        self, device: GlooDevice, store: dist.Store, index: int, listeners: list[Address]
    ) -> dist.ProcessGroupGloo:
        """A gloo backend among the members that listen at `listeners`."""
        try:
            with self._lock:
                self._listeners.update(listeners)
                self._promised += len(listeners)
                # Gloo aborts the process if it has no descriptor for a connection that comes in.
                need_descriptors(self._promised)
            backend = gloo_backend(store, index, len(listeners), FOREVER, device.native)
        finally:
            with self._lock:
                self._promised -= len(listeners)
        self.survey()
        return backend

    def stand_in_for(self, device: GlooDevice, entry: bytes, peer: int, size: int) -> None:
        """Dials as `peer` would, and hangs up. `entry` is ours in the store of a stuck `connect`.

        Gloo's own timeout would not do, as a later connection would reach freed memory.
        """
        need_descriptors(self._promised + 2)
        with socket.create_connection(device.address, self.patience) as connection:
            connection.sendall(gloo_greeting(entry, peer, size))

    def survey(self) -> None:
        """Finds gloo's new sockets, which it does not name, by the addresses at their ends."""
        interval = math.ceil(self.patience / 16)
        for descriptor, connection in _tcp_sockets():
            with contextlib.suppress(OSError):
                ends, known = _ends(connection), self._connections.get(descriptor)
                if self._listeners.isdisjoint(ends) or (known and known.ends == ends):
                    continue
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 127)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                with self._lock:
                    self.closed += known is not None
                    self._connections[descriptor] = _Connection(ends)

    def _watch(self) -> None:
        while True:
            time.sleep(self._interval)
            neglected = False
            with self._lock, contextlib.suppress(MemoryError):
                for descriptor, known in list(self._connections.items()):
                    if not self._is_alive(descriptor, known):
                        del self._connections[descriptor]
                        self.closed += 1
                neglected = any(c.checks_since_end == 2 for c in self._connections.values())
            if neglected and _is_jammed(self._interval):
                self._jammed()

    def _is_alive(self, descriptor: int, known: _Connection) -> bool:
        with contextlib.suppress(OSError), _borrowed(descriptor) as connection:
            # Once gloo has closed it, the descriptor may go to a socket of any kind.
            if connection.family in _IP_FAMILIES and _ends(connection) == known.ends:
                info = _TcpInfo.of(connection)
                known.checks_since_end += info.state not in (_ESTABLISHED, _SYN_SENT)
                if self._is_cut(known, info):
                    connection.shutdown(socket.SHUT_RDWR)
                return True  # until gloo has noticed, and closes it
        return False

    def _is_cut(self, known: _Connection, info: _TcpInfo) -> bool:
        now, host, patience = time.monotonic(), known.ends[1][0], self.patience
        unanswered, silence = True, now - known.found
        if info.state != _SYN_SENT:
            # While data waits for the peer to read, probes grow rare, and silence proves nothing.
            unanswered = bool(info.retransmits or info.probes or not info.unsent_bytes)
            silence = min(silence, info.ms_since_data / 1000, info.ms_since_ack / 1000)
        elif now < self._doubted.get(host, 0):
            patience /= 12  # or a command that needs two groups would take twice as long
        # Seen twice, since a first probe after a long quiet may just be on its way.
        twice, known.was_unanswered = unanswered and known.was_unanswered, unanswered
        if twice and silence > self.patience * 0.75:
            self._doubted[host] = now + self.patience
        return twice and silence > patience


def _is_jammed(interval: float, thread_name: str = "gloo_tcp_loop") -> bool:
    """A write that meets a reset can deadlock with the one thread that reads all connections.

    Otherwise that thread wakes 100 times a second, and soon closes a connection that has ended.
    """
    with contextlib.suppress(OSError, MemoryError):
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):
                if (task / "comm").read_text().strip() != thread_name:
                    continue
                clock = ~int(task.name) << 3 | 6  # Linux's id for a thread's processor time
                used = time.clock_gettime_ns(clock)
                for _ in range(_CHECKS_IN_PATIENCE):  # counted, since this process may be stopped
                    time.sleep(interval)
                    if time.clock_gettime_ns(clock) != used:
                        break
                else:
                    return True
    return False


def _listening_device(host: str) -> GlooDevice:
    # A retry runs on that thread, where any error aborts the process. It would also hide a cut.
    os.environ["GLOO_DISABLE_CONNECTION_RETRIES"] = "1"
    with _new_device:
        before = set(_listening_addresses())
        device = gloo_device(host)
        new = set(_listening_addresses()) - before
    return GlooDevice(device, min(new, key=lambda address: address[0] != host))


def _listening_addresses() -> Iterator[Address]:
    for _, connection in _tcp_sockets():
        with contextlib.suppress(OSError):
            if _TcpInfo.of(connection).state == _LISTEN:
                yield connection.getsockname()[:2]


def _tcp_sockets() -> Iterable[tuple[int, socket.socket]]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), _borrowed(descriptor) as connection:
            if connection.family in _IP_FAMILIES:
                yield descriptor, connection


@contextlib.contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    # Told that it does not block, Python leaves the descriptor's mode as it is.
    connection = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        yield connection
    finally:
        connection.detach()


def _ends(connection: socket.socket) -> tuple[Address, Address]:
    size, host = (16, slice(4, 8)) if connection.family == socket.AF_INET else (28, slice(8, 24))
    raw = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERNAME, size)
    peer = socket.inet_ntop(connection.family, raw[host]), int.from_bytes(raw[2:4], "big")
    return connection.getsockname()[:2], peer


def need_descriptors(count: int) -> None:
    count += _DESCRIPTORS_TO_LOOK
    try:
        with contextlib.ExitStack() as stack:
            for _ in range(count):
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise OSError(
            errno.EMFILE,
            f"Too many open files: this worker needs {count} more to connect to its peers. "
            "Close some, or raise `ulimit -n`",
        ) from None
