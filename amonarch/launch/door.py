"""The one port that strangers can reach. Nothing that they do gets past this file."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import socket
import ssl
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
from anyio.abc import ByteStream

from amonarch.launch.supervision import CUT, keep_from_forks
from amonarch.transport.access import format_address, parse_address, tls_context

T = TypeVar("T")

_HANDSHAKE_PATIENCE = 10.0
# Past this many, the one that has waited longest is dropped. A supervisor would try again.
_STRANGERS = 256


class Entrant(ByteStream):
    """A TLS connection. Unlike anyio's, it can give up its socket, for any thread to write to."""

    def __init__(self, connection: ssl.SSLSocket) -> None:
        self._connection = connection
        self._is_ours = True

    async def handshake(self) -> None:
        await self._patiently(self._connection.do_handshake)

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if not (data := await self._patiently(lambda: self._connection.recv(max_bytes))):
            raise anyio.EndOfStream
        return data

    async def send(self, item: bytes) -> None:
        rest = memoryview(item)
        while rest:
            rest = rest[await self._patiently(functools.partial(self._connection.send, rest)) :]

    async def send_eof(self) -> None:
        raise NotImplementedError("TLS has no half-closed connections here")

    async def aclose(self) -> None:
        if self._is_ours:
            self._connection.close()

    def detach(self) -> ssl.SSLSocket:
        """The caller closes it."""
        self._is_ours = False
        return self._connection

    async def _patiently(self, attempt: Callable[[], T]) -> T:
        await anyio.lowlevel.checkpoint()
        while True:
            try:
                return attempt()
            except ssl.SSLWantReadError:
                wait = anyio.wait_readable
            except ssl.SSLWantWriteError:
                wait = anyio.wait_writable
            await wait(self._connection)


class Door:
    """Listens from its creation, so that the port is known and early workers can queue."""

    def __init__(self, address: str, key: str | bytes) -> None:
        host, port = parse_address(address)
        self._context = tls_context(key, server=True)
        try:
            family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
            self._socket = socket.create_server((host, port), family=family, backlog=4096)
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot listen on {address}: {error.strerror}. Give an address of this host, "
                "and a free port, or port 0 for any",
            ) from None
        keep_from_forks(self._socket).setblocking(False)
        self.host, port = self._socket.getsockname()[:2]
        everywhere = ipaddress.ip_address(self.host).is_unspecified
        #: For workers to connect to.
        self.address = format_address(socket.gethostname() if everywhere else host, port)
        self._strangers: dict[anyio.CancelScope, None] = {}

    async def serve(
        self, admit: Callable[[Entrant], Awaitable[None]], wrong_key: Callable[[str], None]
    ) -> None:
        """Calls `admit` for each peer that holds the key."""
        with self._socket:
            async with anyio.create_task_group() as tasks:
                while True:
                    await anyio.wait_readable(self._socket)
                    try:
                        connection, (peer, *_) = self._socket.accept()
                    except OSError:  # it has gone again, or there are no descriptors left
                        await anyio.sleep(0.05)
                    else:
                        tasks.start_soon(self._meet, connection, peer, admit, wrong_key)

    async def _meet(
        self,
        connection: socket.socket,
        peer: str,
        admit: Callable[[Entrant], Awaitable[None]],
        wrong_key: Callable[[str], None],
    ) -> None:
        with connection, contextlib.suppress(*CUT):
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            secured = self._context.wrap_socket(connection, True, do_handshake_on_connect=False)
            keep_from_forks(secured)
            try:
                async with Entrant(secured) as entrant:
                    if await self._handshake(entrant):
                        await admit(entrant)
            except ssl.SSLError as error:
                if "ALERT" in str(error.reason) or "CERTIFICATE" in str(error.reason):
                    wrong_key(peer)

    async def _handshake(self, entrant: Entrant) -> bool:
        if len(self._strangers) >= _STRANGERS:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.cancel()
        with anyio.move_on_after(_HANDSHAKE_PATIENCE) as scope:
            self._strangers[scope] = None
            try:
                await entrant.handshake()
                return True
            finally:
                self._strangers.pop(scope, None)
        return False
