"""Readers that come, give up and come back get each message once and in order. No process runs."""

import asyncio
import random
import threading

import pytest
import trio

from amonarch.controller.future import Future, settle
from amonarch.functions.turns import Delivery, Turns


class Source:
    """Message `n` is `n`."""

    def __init__(self):
        self.turns, self.asked, self.sent = Turns(), [], 0

    def ask(self):
        self.asked.append(Future(lambda number: number))
        self.send(0)
        return Delivery(self.asked[-1])

    def recv(self):
        return self.turns.next(self.ask)

    def send(self, count=1):
        self.sent += count
        for number, future in enumerate(self.asked[: self.sent]):
            settle(future, number)


def timed_out(reader):
    with pytest.raises(TimeoutError):
        reader.result(0)
    return reader


def test_a_reader_that_comes_back_has_its_old_place_unless_that_message_has_gone():
    source = Source()
    first, second = timed_out(source.recv()), source.recv()
    source.send(4)
    assert (first.result(), second.result()) == (0, 1)
    source = Source()
    first, second = timed_out(source.recv()), source.recv()
    source.send()
    assert second.result() == 0 and not first.done()
    source.send()
    assert first.done() and first.result() == first.result() == 1


def test_a_future_that_is_never_read_skips_a_message_and_one_that_timed_out_does_not():
    source = Source()
    source.recv()
    assert not timed_out(source.recv()).done()
    source.send(3)
    assert source.recv().result() == 1


async def test_a_message_that_arrives_as_its_reader_is_cancelled_goes_to_the_one_behind():
    source = Source()
    first, second = (asyncio.ensure_future(source.recv()) for _ in range(2))
    await asyncio.sleep(0)
    source.send()
    first.cancel()
    assert await second == 0 and first.cancelled()


async def test_callbacks_and_a_second_waiter_outlast_a_cancelled_one():
    source, heard = Source(), asyncio.Queue()
    source.recv().add_done_callback(lambda future: heard.put_nowait(future.result()))
    shared = source.recv()
    leaving, staying = asyncio.ensure_future(shared), asyncio.ensure_future(shared)
    done, (last,) = await asyncio.wait([source.recv()], timeout=0.001)
    leaving.cancel()
    await asyncio.wait([leaving])
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    source.send(3)
    assert (await heard.get(), await staying, await last, done) == (0, 1, 2, set())


@pytest.mark.parametrize("arrivals", [[0, 0, 1, 0, 1, 0, 0], [1, 1, 0, 0], [0, 2, 0, 0]])
async def test_polling_with_wait_or_done_loses_no_message_and_keeps_the_order(arrivals):
    waited, polled, got = Source(), Source(), ([], [])
    for count in arrivals:
        waited.send(count)
        polled.send(count)
        done, _pending = await asyncio.wait([waited.recv()], timeout=0.001)
        got[0].extend(reader.result() for reader in done)
        if (reader := polled.recv()).done():
            got[1].append(reader.result())
    waited.send()
    polled.send()
    for source, some in zip((waited, polled), got, strict=True):
        reader = source.recv()
        some += [await reader]
        assert len(some) > 1 and some == list(range(len(some)))


def test_under_trio():
    async def main():
        source = Source()
        with trio.move_on_after(0):
            await source.recv()
        source.send(2)
        return await source.recv()

    assert trio.run(main) == 0


def test_threads_that_poll_share_the_messages_out():
    source, got, count = Source(), [], 300

    def poll(seed):
        rng = random.Random(seed)
        while len(got) < count:
            reader = source.recv()
            try:
                got.append(reader.result(rng.random() / 2000)) if rng.randrange(4) else None
            except TimeoutError:
                continue
            reader.cancel()

    threads = [threading.Thread(target=poll, args=[seed], daemon=True) for seed in range(3)]
    for thread in threads:
        thread.start()
    for _ in range(count):
        source.send()
        threading.Event().wait(0.0002)
    for thread in threads:
        thread.join(30)
    assert sorted(got) == list(range(count))
