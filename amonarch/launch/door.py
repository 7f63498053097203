"""The one port that strangers can reach. Nothing that they do gets past this file."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import ssl
from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import SocketStream
from anyio.streams.tls import TLSStream

from amonarch.launch.supervision import CUT, keep_from_forks
from amonarch.transport.access import format_address, parse_address, tls_context

_HANDSHAKE_PATIENCE = 10.0
# Past this many, the one that has waited longest is dropped. A supervisor would try again.
_STRANGERS = 256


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
        self, admit: Callable[[TLSStream], Awaitable[None]], wrong_key: Callable[[str], None]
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
        admit: Callable[[TLSStream], Awaitable[None]],
        wrong_key: Callable[[str], None],
    ) -> None:
        with keep_from_forks(connection), contextlib.suppress(*CUT):
            plain = await SocketStream.from_socket(connection)
            try:
                if stream := await self._handshake(plain):
                    await admit(stream)
            except ssl.SSLError as error:
                if "ALERT" in str(error.reason) or "CERTIFICATE" in str(error.reason):
                    wrong_key(peer)
            finally:
                await anyio.aclose_forcefully(plain)

    async def _handshake(self, plain: SocketStream) -> TLSStream | None:
        if len(self._strangers) >= _STRANGERS:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.cancel()
        with anyio.move_on_after(_HANDSHAKE_PATIENCE) as scope:
            self._strangers[scope] = None
            try:
                return await TLSStream.wrap(
                    plain, server_side=True, ssl_context=self._context, standard_compatible=False
                )
            finally:
                self._strangers.pop(scope, None)
        return None
