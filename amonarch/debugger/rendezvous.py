"""How a controller and the command line talk."""

from __future__ import annotations

import json
import select
import socket
import sys
from typing import Any

from amonarch.transport.same_user import is_same_user


class JsonSocket:
    """JSON objects, one a line, over a unix socket whose other end is the same user's."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._unread = b""
        # On other systems, the directory's mode is the only guard.
        if sys.platform == "linux" and not is_same_user(connection):
            raise PermissionError("the other end of the socket belongs to another user")

    def send(self, **message: object) -> None:
        self._socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, timeout: float | None = None) -> dict[str, Any] | None:
        """`None` if nothing came in time."""
        while b"\n" not in self._unread:
            poller = select.poll()
            poller.register(self._socket, select.POLLIN)
            if not poller.poll(None if timeout is None else 1000 * timeout):
                return None
            if not (data := self._socket.recv(1 << 16)):
                raise ConnectionResetError("the other end has gone")
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return dict(json.loads(line))

    def close(self) -> None:
        self._socket.close()
