"""Messages to bytes and back."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Sequence
from typing import Any

# What CRC-32 gives for any bytes that end in their own checksum.
_RESIDUE = 0x2144DF1C


class Garbled(ValueError):
    """These are not the bytes that were encoded."""


def encode(message: object) -> tuple[bytes, list[memoryview]]:
    """The message's body, and the large tensors that follow it as attachments."""
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    attachments = [buffer.raw() for buffer in buffers]
    return body + _checksum(body, attachments).to_bytes(4, "little"), attachments


def decode(body: bytes | bytearray, attachments: Sequence[Any]) -> Any:
    # One wrong byte can make the unpickler take gigabytes, or run the wrong code.
    if _checksum(body, attachments) != _RESIDUE:
        raise Garbled(f"a message of {len(body)} bytes fails its checksum")
    return pickle.loads(body, buffers=attachments)


def _checksum(body: bytes | bytearray, attachments: Sequence[Any]) -> int:
    """Of attachments, only the lengths: nothing parses their data, and there may be much of it."""
    start = zlib.crc32(repr([*map(len, attachments)]).encode()) if attachments else 0
    return zlib.crc32(body, start)
