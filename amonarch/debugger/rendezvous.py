"""Where a user's controllers can be found, and how they and the command line talk."""

from __future__ import annotations

import json
import os
import select
import socket
import struct
import sys
from typing import Any

from amonarch.transport.runtime_directory import directory

__all__ = ["JsonSocket", "directory"]


class JsonSocket:
    """JSON objects, one a line, over a unix socket whose other end is the same user's."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._unread = b""
        if sys.platform == "linux":  # elsewhere, the directory's mode is the only guard
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("iII", credentials)[1] != os.geteuid():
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
