"""Memory that a group's members share.

It is a file with no name, so it ends with its last user, and the size of /dev/shm does not limit
it. The first member makes it, and hands its descriptor to processes of the same user alone.
"""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import resource
import secrets
import socket
import struct
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import torch

from amonarch.transport.memory_files import memory_file
from amonarch.transport.same_user import is_same_user
from amonarch.worker.shared_memory.semaphores import SEMAPHORE_BYTES, Semaphore

#: A member's share of a segment. It halves for every `_HALVING_BYTES` that a worker holds already.
_LARGEST_SHARE, _SMALLEST_SHARE = 1 << 20, 32 << 10
_HALVING_BYTES = 16 << 20
_LARGEST_SEGMENT = 32 << 20
_POLL = 0.05

_held: weakref.WeakKeyDictionary[Segment, int] = weakref.WeakKeyDictionary()
_holding = threading.Lock()

#: Raises if the group has been aborted.
Check = Callable[[], None]


class SegmentSeat(NamedTuple):
    """This process is `member` of a group of `size`, and there are at most `ranks` on its host."""

    member: int
    size: int
    ranks: int
    check: Check


def host_identity() -> str:
    """Equal for processes that can hand each other a segment."""
    if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < 2 * _LARGEST_SEGMENT:
        return secrets.token_hex()  # `ulimit -f` limits a segment too
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except (FileNotFoundError, PermissionError):
        boot = socket.gethostname()
    spaces = [Path("/proc/self/ns", name) for name in ("net", "user")]
    return repr((boot, os.geteuid(), [space.stat().st_ino for space in spaces if space.exists()]))


class Segment:
    """Semaphores, two bytes of flags for each member, and then `data`."""

    def __init__(self, descriptor: int, seat: SegmentSeat) -> None:
        self.index, self.size, ranks, self.check = seat
        self.mapping = mmap.mmap(descriptor, 0)
        whole = torch.frombuffer(self.mapping, dtype=torch.uint8)
        self.flags_start = self.count_semaphores(self.size) * SEMAPHORE_BYTES
        self.data = whole[self._header_bytes(self.size) :]
        self._address = whole.data_ptr()
        self._may_spin = ranks <= len(os.sched_getaffinity(0))
        with _holding:
            _held[self] = len(self.data) // self.size

    @staticmethod
    def count_semaphores(size: int) -> int:
        raise NotImplementedError

    @classmethod
    def _header_bytes(cls, size: int) -> int:
        nbytes = cls.count_semaphores(size) * SEMAPHORE_BYTES + 2 * size
        return nbytes + -nbytes % mmap.PAGESIZE

    def semaphore(self, number: int) -> Semaphore:
        return Semaphore(self._address + number * SEMAPHORE_BYTES, self._may_spin)

    def prepare(self) -> None:
        """Called by the first member, before any other has the segment."""
        for number in range(self.count_semaphores(self.size)):
            self.semaphore(number).create()

    @classmethod
    def create(cls, door: socket.socket, seat: SegmentSeat) -> Self:
        """Makes one, and waits until every other member has come to `door` for it."""
        _, size, _, check = seat
        with _holding:
            share = _LARGEST_SHARE >> sum(_held.values()) // _HALVING_BYTES
        while share * size > _LARGEST_SEGMENT:
            share //= 2
        nbytes = max(share, _SMALLEST_SHARE, 256 * size) * size
        descriptor = memory_file()
        try:
            os.ftruncate(descriptor, cls._header_bytes(size) + nbytes)
            (segment := cls(descriptor, seat)).prepare()
            missing = size - 1
            while missing:
                check()
                with contextlib.suppress(TimeoutError, ConnectionError), door.accept()[0] as caller:
                    if is_same_user(caller):
                        socket.send_fds(caller, [b"!"], [descriptor])
                        missing -= 1
        finally:
            os.close(descriptor)
        return segment

    @classmethod
    def join(cls, door: str, seat: SegmentSeat) -> Self:
        """Raises `ConnectionError` if the first member has left."""
        with socket.socket(socket.AF_UNIX) as connection:
            # Unlike Python's timeouts, this one waits for room in a listener's full queue.
            patience = struct.pack("ll", 0, int(_POLL * 1e6))
            connection.settimeout(None)
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                connection.setsockopt(socket.SOL_SOCKET, option, patience)
            while (code := connection.connect_ex(door)) == errno.EAGAIN:
                seat.check()
            if code or not is_same_user(connection):
                raise ConnectionRefusedError(code, "a peer on this host does not share its memory")
            descriptor = _receive_descriptor(connection, seat.check)
        try:
            return cls(descriptor, seat)
        finally:
            os.close(descriptor)


def open_door(door: socket.socket, size: int) -> str:
    """Listens at a new name. It is no file, and only this network namespace knows it."""
    door.bind(name := f"\0amonarch-{secrets.token_hex(16)}")
    door.listen(size)
    door.settimeout(_POLL)
    return name


def _receive_descriptor(connection: socket.socket, check: Check) -> int:
    while True:
        try:
            word, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
        except BlockingIOError:
            check()
            continue
        if not word:
            raise ConnectionResetError("a peer on this host left before it shared its memory")
        if not descriptors:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return descriptors[0]
