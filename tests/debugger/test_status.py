"""The status tells the truth, at any number of ranks, in each of its views."""

import io
import json
import os
import re
import signal

import pytest
import torch
from rich.console import Console
from support import Gate, eventually

import amonarch
from amonarch import MeshStatus, OpaqueRef, RankStatus, Stream, distribute, remote
from amonarch.api.mesh import desk_of
from amonarch.cli.live import draw
from amonarch.debugger.status import survey
from amonarch.debugger.status.sheet import Sheet, sheet_of
from amonarch.handles.mesh import layout_of
from amonarch.worker.debug.load import Meter


def test_busy_time_is_the_union_of_runs_without_their_waits():
    now = 0.0
    meter = Meter(lambda: now)
    meter.tick(0)
    meter.begin_run()
    meter.begin_run()
    now = 0.5
    meter.finish_run(30)

    def wait():
        nonlocal now
        now = 1.75

    meter.waiting(meter.waiting, wait)
    now = 2.0
    meter.tick(10)
    assert meter.report(10) == {"busy": 0.375, "commands_per_second": 20, "history": (0.38,)}


def test_steady_work_is_busy_and_has_a_line(one):
    x = distribute(torch.ones(64, 64), one)

    def look():
        for _ in range(200):
            x.tanh_()
        return one.status().result()[0]

    rank = eventually(lambda: (s := look()).commands_per_second > 100 and s)
    assert rank.state == "busy" and rank.busy > 0 and "test_status.py:" in str(rank)
    assert eventually(lambda: one.status().result()[0].state == "idle")


@pytest.mark.cpu_only("a CUDA stream launches a collective and goes on")
async def test_a_straggler_its_peer_and_their_queues(pair, tmp_path):
    x = distribute(torch.ones(2), pair)
    with Gate(tmp_path) as gate:
        gate.hold(distribute(torch.ones(2), pair.slice(dp=1)))
        total = x.reduce("dp")
        for _ in range(50):
            total.add_(1)
        ahead, behind = eventually(
            lambda: (s := pair.status().result())[0].state == "waiting" and s[1].busy > 0.9 and s
        )
    assert ahead.running == {"main": "Reduce"} and ahead.line.startswith("test_status.py:")
    assert behind.state == "busy" and behind.line.startswith("support.py:")
    assert 51 <= ahead.queued <= 53 < behind.queued + 2
    await total


async def test_a_breakpoint_is_a_pause(one):
    def stop():
        breakpoint()
        return 1

    with one.activate(), Stream("stopping").activate():
        done = remote(stop)()
    session = await one.debugger.next()
    rank = eventually(lambda: (s := one.status().result()[0]).busy < 0.02 and s)
    assert (rank.state, rank.line) == ("paused", f"test_status.py:{session.lineno}")
    await session.resume()
    assert await done == 1


async def test_memory_behind_an_opaque_ref_counts(one):
    (before,) = await one.status()
    with one.activate():
        held = await remote(lambda: OpaqueRef(b"x" * (200 << 20)))()
    (after,) = await one.status()
    assert held and after.process_bytes - before.process_bytes > 150 << 20


@pytest.mark.slow
async def test_a_live_view_outlasts_silence_and_loss(monkeypatch):
    monkeypatch.setattr(survey, "_PATIENCE", 1.0)
    mesh = await amonarch.local_mesh(n=2, device="cpu")
    poller = survey.Poller(desk_of(mesh).chronicle, layout_of(mesh))
    pid = (await mesh.status())[1].pid

    def seen(*states):
        return eventually(
            lambda: (s := poller.look()) and tuple(r.state for r in s) == states and s
        )

    os.kill(pid, signal.SIGSTOP)
    seen("idle", "silent")
    os.kill(pid, signal.SIGKILL)
    assert "rank 1 lost: its worker" in str(seen("idle", "lost"))
    with pytest.raises(amonarch.WorkerLost):  # looking does not count as the program's seeing it
        await mesh.close()
    with pytest.raises(amonarch.MeshClosed):
        poller.look()


def large_status():
    def rank(number):
        state = {7: "lost", 40: "paused", 41: "waiting"}.get(number, "busy")
        busy = 0.0 if state != "busy" else 0.3 if number == 200 else 0.8 + number % 17 / 100
        return RankStatus(
            *(number, {"dp": number // 8, "tp": number % 8}, f"node{number // 8}", 1000 + number),
            running={} if state == "lost" else {"main": "mm"},
            failure="KeyError: [red]<b>\x1b[2J, 3 s ago" if number in (100, 101) else None,
            loss="its worker was killed by SIGKILL (signal 9), 5 s ago"
            if state == "lost"
            else None,
            state=state,
            busy=busy,
            history=tuple(busy * (0.5 + second % 3 / 4) for second in range(30)),
            commands_per_second=busy * 20_000,
            queued=number * 3,
            process_bytes=(2000 + number) << 20,
            device_bytes=(60_000 + number) << 20,
            device_capacity=80 << 30,
            line=f"train.py:{10 + number % 30}",
        )

    return MeshStatus(map(rank, range(256)))


@pytest.mark.parametrize("width", [80, 160])
def test_256_ranks_fit_a_screen_and_the_odd_ones_stand_out(width):
    status = large_status()
    console = Console(width=width, record=True, file=io.StringIO())
    console.print(draw("job", Sheet(*json.loads(json.dumps(sheet_of(status)))), width))
    for text in (console.export_text(), str(status)):
        assert len(text.splitlines()) <= 24 and "\x1b" not in text
        for row in (r"7 .*lost", r"40 .*paused", r"41 .*waiting", r"200 .*busy +30%"):
            assert re.search(f"^{row}", text, re.M), text
        assert "ranks 100-101 failed: KeyError: [red]<b>" in text
    html = status._repr_html_()
    assert html.count('title="rank ') == 256 and "[red]&lt;b&gt;" in html
    assert len(sheet_of(status, every_rank=True).rows) == 256
