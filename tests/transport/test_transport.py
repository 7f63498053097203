import contextlib
import mmap
import random
import select
import tempfile
import threading

import pytest

from amonarch.transport.link import CHUNK_BYTES, SHARED_BYTES, Link, LinkError


@pytest.fixture(params=["frames", "shared memory"])
def links(request):
    memory = memoryview(mmap.mmap(-1, SHARED_BYTES)) if request.param != "frames" else None
    with tempfile.TemporaryDirectory(dir="/tmp") as directory, contextlib.ExitStack() as stack:

        def make():
            down = threading.Event()
            link = Link(down.set, lambda: None, shared=memory)
            link.down, link.address = down, f"ipc://{directory}/link"
            stack.callback(link.close)
            return link

        listener, dialer = make(), make()
        listener.listen(listener.address)
        dialer.dial(dialer.address)
        yield listener, dialer, make


def pump(wanted):
    """Runs both ends until each link has received its number of messages."""
    received = {link: [] for link in wanted}
    while any(len(received[link]) < count for link, count in wanted.items()):
        select.select([link.readable_fd for link in wanted], [], [], 0.01)
        for link in wanted:
            link.flush()
            received[link] += link.receive()
    return [[(bytes(body), [*map(bytes, more)]) for body, more in got] for got in received.values()]


def test_messages_of_any_size_arrive_in_order_both_ways_at_once(links):
    a, b, _ = links
    generator = random.Random(0)
    sizes = [0, 1, CHUNK_BYTES, CHUNK_BYTES + 1, SHARED_BYTES + 3]
    messages = [
        (generator.randbytes(body), [generator.randbytes(size) for size in sizes[::-2]])
        for body in sizes
    ] + [(bytes([number % 256]), []) for number in range(2000)]
    for body, attachments in messages:
        for link in (a, b):
            link.send(body, [*map(memoryview, attachments)])
    assert pump({a: len(messages), b: len(messages)}) == [messages, messages]


@pytest.mark.parametrize("receiver", ["keeps up", "is stalled"])
def test_borrowed_memory_can_be_written_once_the_send_has_returned(links, receiver):
    a, b, _ = links
    generator = random.Random(0)
    parts = [generator.randbytes(size) for size in (4 * SHARED_BYTES + 1, 0, 7)]
    sent = [(b"before", parts[:1]), (b"borrowed", parts), (b"after", [])]

    def send():
        memory = [*map(bytearray, parts)]
        a.send(b"before", [memoryview(parts[0])])
        a.send_borrowed(b"borrowed", [*map(memoryview, memory)])
        for part in memory:
            part[:] = bytes(len(part))
        a.send(b"after")

    (sender := threading.Thread(target=send)).start()
    if receiver == "is stalled":
        sender.join()
    assert pump({a: 0, b: 3}) == [[], sent]


def test_a_closed_peer_is_reported_and_a_second_one_never_takes_over(links):
    listener, dialer, make = links
    dialer.send(b"first")
    assert pump({listener: 1, dialer: 0})[0] == [(b"first", [])]
    dialer.close()
    assert listener.down.wait(30)
    stray = make()
    with contextlib.suppress(Exception):
        stray.dial(stray.address)
    stray.send(b"stray")
    assert stray.down.wait(30) and list(listener.receive()) == []


def test_a_lost_message_is_an_error(links):
    listener, dialer, _ = links
    dialer._messages_sent += 1
    dialer.send(b"the second")
    with pytest.raises(LinkError, match="expected message 0"):
        pump({listener: 1, dialer: 0})
