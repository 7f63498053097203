"""Messages to bytes and back."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any


def encode(message: object) -> tuple[bytes, list[memoryview]]:
    """The message's body, and the large tensors that follow it as attachments."""
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    return body, [buffer.raw() for buffer in buffers]


def decode(body: bytes | bytearray, attachments: Sequence[Any]) -> Any:
    return pickle.loads(body, buffers=attachments)
