"""TLS between a controller and supervisors on other hosts, authenticated both ways by one key.

Each end derives the same two certificates from the key, shows one, and trusts only the other.
"""

from __future__ import annotations

import datetime
import hashlib
import math
import os
import socket
import ssl

from amonarch.transport.memory_files import memory_file

KEY_VARIABLE = "AMONARCH_KEY"


def tls_context(key: str | bytes, *, server: bool) -> ssl.SSLContext:
    # Slow on purpose: a stranger sees the server's certificate, and can try guesses against it.
    seeds = hashlib.scrypt(os.fsencode(key), salt=b"amonarch", n=1 << 14, r=8, p=1, dklen=64)
    controller, worker = _identity("controller", seeds[:32]), _identity("worker", seeds[32:])
    (certificate, private_key), (trusted, _) = (controller, worker)[:: 1 if server else -1]
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=trusted.decode())
    if server:
        context.num_tickets = 0
    # The library reads files alone, and this one never reaches a disk.
    with open(memory_file(), "wb", buffering=0) as file:
        file.write(private_key + certificate)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


def _identity(role: str, seed: bytes) -> tuple[bytes, bytes]:
    """A certificate and its private key. Ed25519 signs the same on every host."""
    from cryptography import x509  # which a local mesh need not wait for
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"amonarch {role}")])
    valid = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 1, 1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *valid).sign(key, None)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(pem), private


def parse_address(address: str) -> tuple[str, int]:
    """`HOST:PORT`, with an IPv6 host in brackets."""
    text = address if isinstance(address, str) else ""
    for scheme in ("tcp://", "tls+tcp://"):
        text = text.removeprefix(scheme)
    host, _, port = text.rpartition(":")
    host = host.removeprefix("[").removesuffix("]")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"an address is HOST:PORT, such as '10.0.0.1:29600', not {address!r}")
    return host, int(port)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def fail_when_unreachable(connection: socket.socket, seconds: float) -> None:
    """Has the kernel do the asking. The peer's answers even while the peer is stopped or busy."""
    # Probes are a second apart, and the first must have gone unanswered.
    patience = min(max(math.floor(seconds) - 1.1, 0.9), 86_400)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * patience))
