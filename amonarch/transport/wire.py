"""Short messages over a plain or a TLS socket, for a supervisor's relay.

A supervisor cannot use nng, since it goes on forking workers. Nothing here waits.
"""

from __future__ import annotations

import contextlib
import socket
import ssl
import struct
import threading
from collections import deque
from collections.abc import Callable

_LENGTH = struct.Struct("<I")
_LONGEST_MESSAGE = 1 << 30
_READ_BYTES = 64 * 1024
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def framed(message: bytes) -> memoryview:
    """What `Wire.send` takes. Any number of wires can share it."""
    return memoryview(_LENGTH.pack(len(message)) + message)


class Wire:
    """`on_backed_up` asks for `flush` to be called when the socket is writable, until it is done.

    Once `is_cut`, it sends and receives nothing more.
    """

    def __init__(self, connection: socket.socket, on_backed_up: Callable[[], None]) -> None:
        connection.setblocking(False)
        self.descriptor = connection.fileno()
        self.is_cut = False
        self._connection = connection
        self._on_backed_up = on_backed_up
        self._lock = threading.Lock()  # for reading too, as TLS has one state for both ways
        self._unsent: deque[memoryview] = deque()
        self._unread = bytearray()

    @property
    def is_backed_up(self) -> bool:
        return bool(self._unsent)

    def send(self, frame: memoryview) -> None:
        """From any thread."""
        with self._lock:
            self._unsent.append(frame)
            if len(self._unsent) == 1 and not self._flush():
                self._on_backed_up()

    def flush(self) -> bool:
        """False if some is left."""
        with self._lock:
            return self._flush()

    def _flush(self) -> bool:
        unsent = self._unsent
        try:
            while unsent:
                if rest := unsent[0][self._connection.send(unsent[0]) :]:
                    unsent[0] = rest
                else:
                    unsent.popleft()
        except _WOULD_BLOCK:
            return False
        except OSError:
            # Nothing may follow a gap. Reading goes on, since the peer's last messages still count.
            unsent.clear()
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self._connection, socket.SHUT_WR)  # TLS's would end reading
        return True

    def receive(self) -> list[bytes]:
        """The messages that are complete by now. For one thread only."""
        unread = self._unread
        try:
            while not self.is_cut:
                with self._lock:
                    data = self._connection.recv(_READ_BYTES)
                unread += data
                self.is_cut = not data
                if len(data) < _READ_BYTES and type(self._connection) is socket.socket:
                    break  # that was all, and asking again would cost a system call
        except _WOULD_BLOCK:
            pass
        except OSError:
            self.is_cut = True
        messages = []
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if end > len(unread):
                self.is_cut |= end > _LONGEST_MESSAGE
                break
            messages.append(bytes(unread[_LENGTH.size : end]))
            del unread[:end]
        return messages

    def close(self) -> None:
        """Discards what is unsent. Stop watching the descriptor first."""
        with self._lock:
            self.is_cut = True
            self._unsent.clear()
            self._connection.close()
