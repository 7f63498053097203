"""Opening and closing links between hosts."""

import select
import socket
import threading
import types

import pytest

from amonarch.transport import listeners
from amonarch.transport.link import Link

SECRET = "ab" * 32


def test_nng_frees_no_listener_while_its_accept_is_being_cancelled(monkeypatch):
    """The thread that frees a listener first reports the end of its connection."""
    reaped, pauses = threading.Event(), []
    links = [Link(reaped.set, lambda: None) for _ in range(3)]
    ports = [link.listen_secured("127.0.0.1", 0, SECRET) for link in links]
    peer = Link(lambda: None, lambda: None)
    peer.dial(f"127.0.0.1:{ports[0]}", SECRET)
    peer.send(b"hello")
    assert select.select([links[0].readable_fd], [], [], 30)[0]
    clock = types.SimpleNamespace(sleep=lambda _: pauses.append(reaped.wait(0.2)))
    monkeypatch.setattr(listeners, "time", clock)
    monkeypatch.setattr(listeners, "_LONGEST_HOLD", 60)

    Link.stop_listening(links)
    assert reaped.wait(30)
    for port in ports:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
    for link in (*links, peer):
        link.close()
    assert pauses == [False]


def test_a_handshake_that_is_broken_off_is_tried_again():
    controller, worker = (Link(lambda: None, lambda: None) for _ in range(2))
    server = socket.create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]

    def hang_up_once():
        with server:
            connection, _ = server.accept()
        with connection:
            controller.listen_secured("127.0.0.1", port, SECRET)

    threading.Thread(target=hang_up_once, daemon=True).start()
    worker.dial(f"127.0.0.1:{port}", SECRET, attempts=2)
    worker.send(b"hello")
    assert select.select([controller.readable_fd], [], [], 30)[0]
    assert [body for body, _ in controller.receive()] == [b"hello"]
    worker.close()
    controller.close()
