"""Proof that bytes come from a worker of this mesh, since anyone may reach gloo's ports.

Each worker has a key, which its peers learn through the controller.
"""

from __future__ import annotations

import base64
import hashlib
import hmac
import json
import secrets
from collections.abc import Sequence

import torch
import torch.distributed as dist

from amonarch.protocol.replies import Failure

_NAME_BYTES, _SEAL_BYTES = 8, 40


def _name(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()[:_NAME_BYTES]


OWN_KEY = secrets.token_bytes(32)
_keys = {_name(OWN_KEY): OWN_KEY}


def trust(key: bytes) -> None:
    _keys[_name(key)] = key


def _seal(key: bytes, payload: bytes) -> bytes:
    return _name(key) + hmac.digest(key, payload, "sha256")


def sealed(payload: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(_seal(OWN_KEY, payload) + payload), dtype=torch.uint8)


def unsealed(tensor: torch.Tensor) -> bytes:
    received = tensor.cpu().numpy().tobytes()
    seal, payload = received[:_SEAL_BYTES], received[_SEAL_BYTES:]
    key = _keys.get(seal[:_NAME_BYTES])
    if key is None or not hmac.compare_digest(seal, _seal(key, payload)):
        raise dist.DistNetworkError(
            f"refused {len(received)} bytes that no worker of this mesh has sealed. Either a peer "
            "sent a tensor where an object was expected, or something altered them on the network"
        )
    return payload


def encode_failures(failures: Sequence[Failure | None]) -> bytes:
    """As JSON. The exception stays a string of bytes, which only the controller opens."""
    places = {failure: at for at, failure in enumerate(dict.fromkeys(filter(None, failures)))}
    distinct = [[*f[:4], base64.b64encode(f.exception).decode(), f.origin] for f in places]
    return json.dumps([distinct, [failure and places[failure] for failure in failures]]).encode()


def decode_failures(payload: bytes) -> list[Failure | None]:
    rows, places = json.loads(payload)
    distinct = [
        Failure(ident, step, rank, text, base64.b64decode(exception), tuple(origin))
        for ident, step, rank, text, exception, origin in rows
    ]
    return [None if at is None else distinct[at] for at in places]
