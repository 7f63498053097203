"""HTML views, and `show`."""

import base64
import math
import re
import zlib
from html.parser import HTMLParser

import pytest
import torch
from support import Gate, fail_on, per_rank

import amonarch
from amonarch import distribute, fetch_shard, remote, show
from amonarch.notebook import heatmap
from amonarch.notebook.statistics import measure

MARKUP = "<script>alert('&')</script>"


def text_of(thing):
    """What a reader sees. Any element that the views do not use is a failure."""
    parts = []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attrs):
            assert tag in {"div", "span", "b", "code", "pre", "table", "tr", "th", "td", "img"}

        def handle_data(self, data):
            parts.append(data)

    Reader().feed(thing._repr_html_())
    return "|".join(parts)


async def test_users_text_stays_text(mesh):
    named = mesh.rename(dp=MARKUP)
    x = named.rank()
    value = remote(lambda _: MARKUP)(x)
    failure = fail_on(0, x, ValueError(MARKUP))
    await value
    failed = amonarch.ready(failure)
    assert failed.exception()
    for thing in (named, x, value, failed, await named.status(), await show(x)):
        assert MARKUP in text_of(thing)


async def test_views_do_not_wait_for_busy_workers(pair, tmp_path):
    with Gate(tmp_path) as gate:
        x = gate.hold(distribute(torch.ones(2, 128), pair))
        future = fetch_shard(x.sum())
        assert "(2, 128) torch.float32" in text_of(x)
        assert f"1.0 KiB on {pair.device.type}" in text_of(x)
        assert "pending" in text_of(future)
        assert "rank 2|dp=1" in text_of(pair)
        while not all(rank.running.get("main") == "_after" for rank in await pair.status()):
            pass
        status = await pair.status()
        assert text_of(status).count("main: _after") == 2
        assert str(status[1].pid) in text_of(status[1])
    await future
    assert "tensor(256.)" in text_of(future)
    x.drop()
    assert "dropped" in text_of(x)


@pytest.mark.parametrize("shape", [(), (1,), (7,), (3, 5), (2, 3, 40), (1500, 1000)])
def test_statistics_equal_torchs(shape):
    values = (torch.randn(shape, dtype=torch.float64) + 1e6).transpose(0, -1)
    found = measure(values)
    assert (found["min"], found["max"]) == (values.min(), values.max())
    assert found["mean"] == pytest.approx(values.mean().item(), rel=1e-12)
    assert found["std"] == (pytest.approx(values.std().item()) if values.numel() > 1 else None)


def test_cells_are_block_means_that_keep_nans():
    values = torch.arange(64.0 * 96).view(64, 96)
    expected = values.view(32, 2, 32, 3).mean((1, 3))
    values[3, 95], values[2, 94], values[63, 0] = math.nan, math.inf, -math.inf
    expected[1, 31], expected[31, 0] = math.nan, math.inf
    found = measure(values)
    torch.testing.assert_close(torch.tensor(found["cells"]), expected, equal_nan=True)
    assert (found["nans"], found["infs"], found["max"]) == (1, 2, 64 * 96 - 1)


@pytest.mark.parametrize(
    ("values", "low", "high"),
    [
        (torch.tensor([True, False]), 0, 1),
        (torch.tensor([-3, 9]), -3, 9),
        (torch.tensor([3 + 4j, 1j]), 1, 5),
        (torch.tensor([1.0, 2.0]).to(torch.float8_e4m3fn), 1, 2),
        (torch.tensor([math.nan], dtype=torch.bfloat16), None, None),
        (torch.zeros(0, 3), None, None),
        (torch.zeros(3, 0), None, None),
    ],
)
async def test_any_tensor_can_be_shown(one, values, low, high):
    (shard,) = shards = await show(distribute(values, one))
    assert (shard.min, shard.max) == (low, high)
    assert str(values.dtype) in text_of(shards)


async def test_show_finds_the_rank_with_a_nan_and_moves_little(mesh, capsys):
    values = [torch.randn(512, 512) + rank for rank in range(4)]
    values[2][0, 511] = math.nan
    x = await per_rank(mesh, values).requires_grad_()
    network, rng = mesh._world.controller.network, torch.get_rng_state()
    before = network.bytes_received
    shards = await show(x)
    assert network.bytes_received - before < 64_000
    assert torch.equal(torch.get_rng_state(), rng)
    assert [shard.nans for shard in shards] == [0, 0, 1, 0]
    assert [shard.mean for shard in shards] == pytest.approx(
        [v.nanmean().item() for v in values], 1e-4
    )
    assert capsys.readouterr().out == f"{shards!r}\n"
    assert len(re.findall(r"[.:=+*#%@-]{31}N", repr(shards))) == 1
    png = base64.b64decode(re.findall(r'base64,([^"]*)', shards._repr_html_())[2])
    first_row = zlib.decompress(png[png.index(b"IDAT") + 4 :])[1:97]
    assert tuple(first_row[-3:]) == heatmap.NAN != tuple(first_row[:3])


async def test_show_takes_a_slice_and_any_stream(mesh):
    with amonarch.Stream("side").activate():
        x = mesh.rank()
    assert [shard.coords for shard in await show(x, tp=1)] == [
        {"dp": 0, "tp": 1},
        {"dp": 1, "tp": 1},
    ]
    assert [shard.max for shard in await show(x.slice_mesh(dp=1))] == [2, 3]
    with pytest.raises(ValueError, match="unknown dimension"):
        show(x, pp=0)
    for wrong in (torch.ones(2), [x], fetch_shard(x)):
        with pytest.raises(TypeError, match="one remote tensor"):
            show(wrong)


async def test_show_draws_how_parts_tile_the_whole_and_leaves_padding_out(mesh):
    value = torch.arange(15.0).view(5, 3)
    shards = await show(amonarch.shard(value, mesh, dp=0, tp=1))
    parts = [value[:3, :2], value[:3, 2:], value[3:, :2], value[3:, 2:]]
    assert [shard.mean for shard in shards] == [part.mean() for part in parts]
    assert shards[3].region == (range(3, 5), range(2, 3))
    assert "[3:5] │ dp=1, tp=0 │ dp=1, tp=1 │" in repr(shards)
    assert "[:, 2:3]" in shards._repr_html_()
    few = await show(amonarch.shard(torch.ones(1), mesh, dp=0))
    assert [shard.mean for shard in few] == [1, 1, None, None] and "dp=0 │" in repr(few)
    total = await show(amonarch.shard(value, mesh, dp=0).sum())
    assert [shard.mean for shard in total] == [105] * 4
