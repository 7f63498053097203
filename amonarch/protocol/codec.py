"""Messages to bytes and back."""

from __future__ import annotations

import contextlib
import io
import pickle
import zlib
from collections.abc import Callable, Sequence, Sized
from typing import Any, NoReturn

from amonarch.protocol.data import INLINE_BYTES, Data, Unreceived, memory_of

# What CRC-32 gives for any bytes that end in their own checksum.
_RESIDUE = 0x2144DF1C
# A receiver cannot go on without a body, and it can without an attachment. So bodies stay small.
_LONGEST_BODY = 4 << 20
_SMALL_TENSOR_BYTES = 4096


class Garbled(ValueError):
    """These are not the bytes that were encoded."""


def encode(message: object) -> tuple[bytes, list[memoryview]]:
    """The message's body, and the large tensors and pickles that follow it as attachments."""
    buffers: list[pickle.PickleBuffer] = []
    try:
        body = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    except MemoryError:
        body = b""
    if 0 < len(body) <= _LONGEST_BODY:
        attachments = [buffer.raw() for buffer in buffers]
    else:
        del body
        body, attachments = _Detaching.dumps(message)
    return body + _checksum(body, attachments).to_bytes(4, "little"), attachments


def decode(body: bytes | bytearray, attachments: Sequence[Any]) -> Any:
    # One wrong byte can make the unpickler take gigabytes, or run the wrong code.
    if _checksum(body, attachments) != _RESIDUE:
        raise Garbled(f"a message of {len(body)} bytes fails its checksum")
    if attachments:
        return _Attaching(body, attachments).load()
    return pickle.loads(body)


class _Detaching(pickle.Pickler):
    """The slow way, which moves out all data but the smallest. Large `bytes` are always pickles."""

    _pickles: list[memoryview]

    @classmethod
    def dumps(cls, message: object) -> tuple[bytes, list[memoryview]]:
        body = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        pickler = cls(body, 5, buffer_callback=buffers.append)
        pickler._pickles = []
        pickler.dump(message)
        return body.getvalue(), [*(buffer.raw() for buffer in buffers), *pickler._pickles[::-1]]

    def persistent_id(self, value: object) -> tuple[int, int] | None:
        if type(value) is not bytes or len(value) <= INLINE_BYTES:
            return None
        self._pickles.append(memoryview(value))
        return -len(self._pickles), zlib.crc32(value)

    def reducer_override(self, value: object) -> Any:
        return value.__reduce__(_SMALL_TENSOR_BYTES) if type(value) is Data else NotImplemented


class _Attaching(pickle.Unpickler):
    def __init__(self, body: bytes | bytearray, attachments: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(body), buffers=attachments)
        self._attachments = attachments

    def persistent_load(self, name: tuple[int, int]) -> bytes:
        """With no memory for a pickle, one that raises: it fails whatever would have loaded it."""
        position, checksum = name
        attachment = self._attachments[position]
        if not isinstance(attachment, Unreceived):
            memory = memory_of(attachment, len(attachment))
            if zlib.crc32(memory) != checksum:
                raise Garbled(f"an attachment of {len(memory)} bytes fails its checksum")
            with contextlib.suppress(MemoryError):
                return bytes(memory)
        return pickle.dumps(CallWhenUnpickled(_raise, Unreceived(len(attachment)).error()))


class CallWhenUnpickled:
    """Unpickles as what `function(*args)` gives there."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._parts = function, args

    def __reduce__(self) -> tuple[object, ...]:
        return self._parts


def _raise(error: Exception) -> NoReturn:
    raise error


def _checksum(body: bytes | bytearray, attachments: Sequence[Sized]) -> int:
    """Of attachments, only the lengths: nothing parses their data, and there may be much of it."""
    start = zlib.crc32(repr([*map(len, attachments)]).encode()) if attachments else 0
    return zlib.crc32(body, start)
