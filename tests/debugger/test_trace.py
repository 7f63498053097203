"""`mesh.trace`."""

import pytest
import torch
from support import Gate
from traces import lines, tracks

import amonarch


async def test_a_trace_has_a_track_for_each_rank_and_stream_with_source_lines(mesh, tmp_path):
    path, odd = tmp_path / "trace.json", '"</script>\\ é\n'
    with mesh.activate():
        x = torch.ones(3).cos()
        async with mesh.trace(path):
            y = x.sin()
            total = y.reduce("dp")
            with amonarch.Stream(odd).activate():
                torch.zeros(2)
            await total
        x.tan()
    found = tracks(path)
    assert lines(found["controller", "program"], "send")
    assert lines(found["controller", "waits"], "wait") == ["await total"]
    for rank in range(4):
        name = f"rank {rank} (dp={rank // 2}, tp={rank % 2})"
        main = found[name, "stream main"]
        assert lines(main, "sin") == ["y = x.sin()"]
        assert lines(main, "reduce sum over dp") == ['total = y.reduce("dp")']
        assert lines(main, "cos") == lines(main, "tan") == []
        assert lines(found[name, f"stream {odd}"], "zeros") == ["torch.zeros(2)"]


def test_replays_are_traced_with_the_calls_inside_them(one, tmp_path):
    negate = amonarch.remote(torch.neg, propagate=torch.clone)

    @amonarch.compile(verify=False)
    def step(x):
        return negate(x + 1)

    with one.activate():
        x = step(torch.zeros(()))
        with one.trace(tmp_path / "trace.json"):
            for _ in range(4):
                x = step(x)
    assert x.item() == -1
    slices = tracks(tmp_path / "trace.json")["rank 0 (dp=0, tp=0)", "stream main"]
    assert lines(slices, "replay") == ["x = step(x)"] * 4
    assert lines(slices, "neg") == ["return negate(x + 1)"] * 4


async def test_an_error_still_leaves_a_trace_even_of_stuck_work(one, tmp_path):
    with Gate(tmp_path) as gate, one.activate(), pytest.raises(KeyError):
        async with one.trace(tmp_path / "trace.json"):
            gate.hold(await torch.ones(1))
            raise KeyError
    assert lines(tracks(tmp_path / "trace.json")["rank 0 (dp=0, tp=0)", "stream main"], "ones")


def test_misuse_is_refused_before_the_work(one, tmp_path):
    with pytest.raises(FileNotFoundError), one.trace(tmp_path / "missing" / "trace.json"):
        pytest.fail("the block ran")
    refused = pytest.raises(amonarch.UsageError, match="traced already")
    with one.trace(tmp_path / "outer.json"), refused, one.trace(tmp_path / "inner.json"):
        pytest.fail("the block ran")
