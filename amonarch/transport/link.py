"""Ordered, all-or-nothing messages over one nng connection.

Only `send_borrowed` waits: the owner watches `readable_fd` and `writable_fd` on its own loop.
"""

from __future__ import annotations

import atexit
import mmap
import os
import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized

import pynng
from pynng import ffi, lib

from amonarch.transport.access import format_address
from amonarch.transport.listeners import close_listeners

# Small enough to stay in cache and to be reused by malloc; whole messages are 7 times slower.
CHUNK_BYTES = 512 * 1024
# Between hosts. A frame shows that its sender lives only once it has arrived whole.
_NETWORK_CHUNK_BYTES = 64 * 1024
_QUEUED_FRAMES = 64
# Only a list of attachments' lengths can make a frame longer than a chunk.
_LONGEST_FRAME = 16 << 20

# On one machine, chunks cross in a ring of shared slots, which saves three copies of each.
_SLOTS = 3
_SLOT_BYTES = 2 << 20
SHARED_BYTES = 2 * _SLOTS * _SLOT_BYTES
_FILLED, _EMPTIED = b"F", b"E"
# A receiver that takes longer than this to empty a slot is slower than a copy.
_SLOT_PATIENCE = 0.005

# A message's first frame: its number, its body's length and how many attachment lengths follow.
_HEADER = struct.Struct("<QQI")

# No machine has this much, so the length is garbled.
_IMPOSSIBLE_BYTES = 1 << 48

#: Gives an attachment and the view to write it through. With no view, its data is thrown away.
Allocator = Callable[[int], tuple[Sized, memoryview | None]]
Received = tuple[bytes | bytearray, list[Sized]]


class LinkError(Exception):
    """The link lost or garbled a message, and cannot be used again."""


def _allocate(nbytes: int) -> tuple[bytearray, memoryview | None]:
    buffer = bytearray(nbytes)
    return buffer, memoryview(buffer)


def _chunks(memory: memoryview, size: int) -> Iterator[memoryview]:
    return (memory[start : start + size] for start in range(0, len(memory), size))


def map_shared(descriptor: int, index: int) -> memoryview:
    """The memory of the `index`th link, in a file that holds that of several."""
    return memoryview(mmap.mmap(descriptor, SHARED_BYTES, offset=index * SHARED_BYTES))


class Link:
    """One end of a connection that is made once: redialling would hide lost messages.

    `on_down` and `on_backed_up` are called on any thread, and may only signal. The second asks
    for `flush` to be called until it is done. `allocate` gives the memory that an attachment lands
    in, and a view of it. `shared` is `SHARED_BYTES` of memory that both ends have mapped.
    """

    def __init__(
        self,
        on_down: Callable[[], None],
        on_backed_up: Callable[[], None],
        allocate: Allocator = _allocate,
        shared: memoryview | None = None,
    ) -> None:
        self.frames_sent = 0
        self.frames_received = 0
        self.bytes_received = 0
        self._on_down = on_down
        self._on_backed_up = on_backed_up
        self._allocate = allocate
        self._shared = shared
        self._chunk_bytes = CHUNK_BYTES if shared is None else _SLOT_BYTES
        self._longest_inline = CHUNK_BYTES
        self._outgoing: deque[memoryview] = deque()
        self._incoming: deque[memoryview] = deque()
        self._free_slots = _SLOTS
        self._receipts_owed = 0
        self._peer: int | None = None
        self._tls: pynng.TLSConfig | None = None
        self._opened = False
        self._closed = False
        self._lock = threading.Lock()
        self._slot_freed = threading.Condition(self._lock)
        self._unsent: deque[bytes | memoryview] = deque()
        self._dequeued = 0
        self._sending = True
        self._messages_sent = 0
        self._messages_received = 0
        self._arriving: Received = (b"", [])
        self._room: memoryview | None = None
        self._attachment_missing = 0
        self._awaited: deque[int] = deque()
        self._body_missing = 0
        self._garbled = False
        self._frame = ffi.new("nng_msg **")
        self._socket = pynng.Pair0(
            recv_buffer_size=_QUEUED_FRAMES,
            send_buffer_size=_QUEUED_FRAMES,
            recv_max_size=_LONGEST_FRAME,
        )
        self._socket.add_pre_pipe_connect_cb(self._latch)
        self._socket.add_post_pipe_remove_cb(self._removed)
        self._raw = self._socket.socket
        _links.add(self)

    def listen(self, address: str) -> None:
        """What was sent before now waits for the peer."""
        self._socket.listen(address)
        self._open(*self._rings())

    def listen_secured(self, host: str, port: int, secret: str) -> int:
        """The port, on which only a peer with `secret` gets through."""
        self._secure(pynng.TLSConfig.MODE_SERVER, secret)
        try:
            self.listen(f"tls+tcp://{format_address(host, port)}")
        except pynng.NNGException as error:
            raise LinkError(f"cannot listen on port {port}: {error}") from None
        return int(self._socket.listeners[-1].url.rpartition(":")[2])

    def dial(self, address: str, secret: str = "", attempts: int = 1) -> None:
        """A handshake that is broken off may be tried again, since nothing has been sent yet."""
        if secret:
            self._secure(pynng.TLSConfig.MODE_CLIENT, secret)
        for attempts_left in reversed(range(attempts)):
            try:
                self._socket.dial(f"tls+tcp://{address}" if secret else address, block=True)
                break
            except pynng.NNGException as error:
                if not attempts_left or isinstance(error, pynng.Timeout):
                    raise
        self._open(*self._rings()[::-1])

    def _secure(self, mode: int, secret: str) -> None:
        """With a shared key and no certificates, TLS can succeed only if both ends have it."""
        if self._tls is None:
            self._chunk_bytes = self._longest_inline = _NETWORK_CHUNK_BYTES
            self._tls = pynng.TLSConfig(mode, server_name="amonarch")
            key = bytes.fromhex(secret)
            pynng.check_err(lib.nng_tls_config_psk(self._tls._tls_config, b"link", key, len(key)))
            self._socket.tls_config = self._tls

    def _open(self, outgoing: deque[memoryview], incoming: deque[memoryview]) -> None:
        with self._lock:
            self._outgoing, self._incoming, self._opened = outgoing, incoming, True
            if not self._flush():
                self._on_backed_up()

    def _rings(self) -> tuple[deque[memoryview], deque[memoryview]]:
        slots = [] if self._shared is None else list(_chunks(self._shared, _SLOT_BYTES))
        return deque(slots[:_SLOTS]), deque(slots[_SLOTS:])

    @property
    def readable_fd(self) -> int:
        return self._descriptor("recv_fd")

    @property
    def writable_fd(self) -> int:
        """Becomes *readable* when `flush` can make progress."""
        return self._descriptor("send_fd")

    def _descriptor(self, name: str) -> int:
        try:
            return int(getattr(self._socket, name))
        except pynng.NNGException as error:
            raise LinkError(f"cannot open a descriptor: {error}") from None

    @property
    def messages_sent(self) -> int:
        return self._messages_sent

    @property
    def mark(self) -> int:
        """Stands for all that has been queued so far."""
        with self._lock:
            return self._dequeued + len(self._unsent)

    def has_sent(self, mark: int) -> bool:
        return self._dequeued >= mark

    def send(self, body: bytes, attachments: Sequence[memoryview] = ()) -> None:
        """Queues a message, from any thread. Nothing may write its attachments afterwards."""
        with self._lock:
            self._queue(body, attachments)

    def send_borrowed(self, body: bytes, attachments: Sequence[memoryview]) -> None:
        """The same, but the attachments are the caller's again when it returns.

        It waits while the receiver keeps up, and copies what is left once it does not. With no
        memory for that, it goes on waiting.
        """
        with self._lock:
            start = self._dequeued + len(self._unsent)
            self._queue(body, attachments)
            end = self._dequeued + len(self._unsent)
            while self._dequeued < end and self._slot_freed.wait(_SLOT_PATIENCE):
                pass
            left = [(number, self._unsent_chunk(number)) for number in range(start, end)]
        chunks = [(number, chunk) for number, chunk in left if chunk is not None]
        _, room = self._allocate(sum(len(chunk) for _, chunk in chunks))
        if room is None:
            with self._lock:
                while self._dequeued < end and not self._closed:
                    self._slot_freed.wait(_SLOT_PATIENCE)
            return
        for number, chunk in reversed(chunks):  # the link goes on from the other end
            copy, room = room[: len(chunk)], room[len(chunk) :]
            ffi.memmove(copy, chunk, len(chunk))
            with self._lock:
                if self._unsent_chunk(number) is None:
                    return
                self._unsent[number - self._dequeued] = copy

    def _unsent_chunk(self, number: int) -> memoryview | None:
        at = number - self._dequeued
        frame = self._unsent[at] if 0 <= at < len(self._unsent) else None
        return frame if isinstance(frame, memoryview) else None

    def _queue(self, body: bytes, attachments: Sequence[memoryview]) -> None:
        if self._closed or not self._sending:
            return
        head = _HEADER.pack(self._messages_sent, len(body), len(attachments))
        self._messages_sent += 1
        parts = list(attachments)
        if parts:
            head += struct.pack(f"<{len(parts)}Q", *map(len, parts))
        if len(body) <= self._longest_inline:
            head += body
        else:
            parts.insert(0, memoryview(body))
        self._unsent.append(head)
        for part in parts:
            self._unsent += _chunks(part, self._chunk_bytes)
        if not self._flush():
            self._on_backed_up()

    def stop_sending(self) -> None:
        """Later messages are dropped, as they must be once one has been missed."""
        self._sending = False

    def flush(self) -> bool:
        """Hands nng what it will take. False if it should be called again on `writable_fd`."""
        with self._lock:
            return self._closed or self._flush()

    def _flush(self) -> bool:
        # Receipts go first: the peer's may be waiting behind a full ring too.
        while self._receipts_owed:
            if not self._send_frame(_EMPTIED):
                return False
            self._receipts_owed -= 1
        unsent = self._unsent
        while unsent and self._opened:
            frame = unsent[0]
            if self._outgoing and isinstance(frame, memoryview):
                if not self._free_slots:
                    break  # until a receipt arrives
                ffi.memmove(self._outgoing[0], frame, len(frame))
                self._outgoing.rotate(-1)
                self._free_slots -= 1
                frame = unsent[0] = _FILLED
            if not self._send_frame(frame):
                return False
            unsent.popleft()
            self._dequeued += 1
        return True

    def _send_frame(self, frame: bytes | memoryview) -> bool:
        error = lib.nng_send(self._raw, ffi.from_buffer(frame), len(frame), lib.NNG_FLAG_NONBLOCK)
        if error == lib.NNG_EAGAIN:
            return False
        if error:
            self._on_down()
        self.frames_sent += 1
        return True

    def receive(self, max_frames: int = _QUEUED_FRAMES) -> Iterator[Received]:
        """The messages that the next `max_frames` waiting frames complete. For one thread only."""
        for _ in range(max_frames):
            if self._closed or self._garbled:
                return
            if lib.nng_recvmsg(self._raw, self._frame, lib.NNG_FLAG_NONBLOCK):
                return
            self.frames_received += 1
            message = self._frame[0]
            try:
                frame = memoryview(ffi.buffer(lib.nng_msg_body(message), lib.nng_msg_len(message)))
                if self._incoming and frame == _EMPTIED:
                    if self._free_slots == _SLOTS:
                        raise LinkError("a receipt came for nothing that was sent")
                    self._ring_moved(freed=1)
                    continue
                self._take(frame)
            except LinkError:
                self._garbled = True
                raise
            finally:
                lib.nng_msg_free(message)
            if not self._is_midway:
                yield self._hand_over()

    @property
    def _is_midway(self) -> bool:
        return bool(self._body_missing or self._attachment_missing or self._awaited)

    def _ring_moved(self, freed: int = 0, emptied: int = 0) -> None:
        with self._lock:
            self._free_slots += freed
            self._receipts_owed += emptied
            if not self._flush():
                self._on_backed_up()
            self._slot_freed.notify_all()

    def _hand_over(self) -> Received:
        message, self._arriving = self._arriving, (b"", [])
        return message

    def _take(self, frame: memoryview) -> None:
        """Memory is taken as data comes, so that a garbled length costs nothing."""
        if not self._is_midway:
            self._begin(frame)
            return
        if not (self._body_missing or self._attachment_missing):
            self._attach(self._awaited.popleft())
        missing = self._body_missing or self._attachment_missing
        if self._incoming:
            if frame != _FILLED:
                raise LinkError("a frame came where data in shared memory was due")
            frame = self._incoming[0][:missing]
            self._incoming.rotate(-1)
        if len(frame) > missing:
            raise LinkError("a frame is longer than its message announced")
        if self._body_missing:
            self._arriving[0].extend(frame)  # type: ignore[union-attr]
            self._body_missing -= len(frame)
        else:
            self._attachment_missing -= len(frame)
            if self._room is not None:
                ffi.memmove(self._room, frame, len(frame))
                self._room = self._room[len(frame) :] or None
        if not (self._body_missing or self._attachment_missing):
            self._attach_empty_ones()
        if self._incoming:
            self._ring_moved(emptied=1)

    def _attach(self, size: int) -> None:
        if size >= _IMPOSSIBLE_BYTES:
            raise LinkError(f"there is no memory for an attachment of {size} bytes")
        attachment, self._room = self._allocate(size)
        self._attachment_missing = size
        self._arriving[1].append(attachment)

    def _attach_empty_ones(self) -> None:
        """No frame will come for them."""
        empty = None
        while self._awaited and not self._awaited[0]:
            empty = empty or self._allocate(0)
            self._arriving[1].append(empty[0])
            self._awaited.popleft()

    def _begin(self, frame: memoryview) -> None:
        try:
            number, length, count = _HEADER.unpack_from(frame)
            sizes = struct.unpack_from(f"<{count}Q", frame, _HEADER.size) if count else ()
        except struct.error:
            raise LinkError("a frame is shorter than its header") from None
        if number != self._messages_received:
            raise LinkError(f"expected message {self._messages_received} and got {number}")
        self._messages_received += 1
        self.bytes_received += length + sum(sizes)
        body: bytes | bytearray = bytes(frame[_HEADER.size + 8 * count :])
        if length and not body:
            body, self._body_missing = bytearray(), length
        elif length != len(body):
            raise LinkError("a message is not as long as its header says")
        self._arriving = (body, [])
        if sizes:
            self._awaited += sizes
            if not self._body_missing:
                self._attach_empty_ones()

    def close(self) -> None:
        """Discards what is unsent. Stop watching the descriptors first."""
        with self._lock:
            self._closed = True
            # A closed mesh's handles may keep this object for long.
            for held in (self._unsent, self._outgoing, self._incoming, self._awaited):
                held.clear()
            self._shared, self._room, self._arriving = None, None, (b"", [])
        self.stop_listening([self])
        self._socket.close()

    @staticmethod
    def stop_listening(links: Iterable[Link]) -> None:
        """The slow part of `close`, which can be done first for many links at once."""
        close_listeners(link._socket for link in links if link._tls is not None)

    def _latch(self, pipe: pynng.Pipe) -> None:
        # Left alone, a second peer would take over when the first goes.
        if self._peer is None:
            self._peer = pipe.id
        else:
            pipe.close()

    def _removed(self, pipe: pynng.Pipe) -> None:
        if pipe.id == self._peer and not self._closed:
            self._on_down()


_links: weakref.WeakSet[Link] = weakref.WeakSet()


def _disown_after_fork() -> None:
    """A forked child has nng's state without its threads, so any clean-up there would hang."""
    atexit.unregister(pynng.nng._pynng_atexit)
    for link in _links:
        link._closed = True
        link._lock = threading.Lock()
        vars(link._socket).pop("_socket", None)


os.register_at_fork(after_in_child=_disown_after_fork)
