"""What workers print and log, as the controller shows it."""

import ctypes
import logging
import os
import re
import sys
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Gate, eventually, run_script

from amonarch import distribute, fetch_shard, remote
from amonarch.controller.merging import Merger, label
from amonarch.controller.output import OutputWriter
from amonarch.protocol.geometry import Layout
from amonarch.protocol.log_lines import LogLine
from amonarch.protocol.replies import Printed

GRID = Layout.of({"dp": 2, "tp": 2})


def on(mesh, function):
    with mesh.activate():
        return remote(function, propagate="inspect")()


def accounted_bytes(text):
    """The bytes that one rank's lines show, plus those that they say are missing."""
    lines = [line.partition("] ")[2] for line in text.splitlines()]
    notices = [re.fullmatch(r"\.\.\. ([\d,]+) bytes of output left out \.\.\.", x) for x in lines]
    return sum(
        int(notice[1].replace(",", "")) if notice else len(line) + 1
        for line, notice in zip(lines, notices, strict=True)
    )


def test_a_repeat_on_one_rank_differs_from_a_line_on_all(capsys):
    output = OutputWriter(GRID)
    for at in (3, 0, 2):
        output.add(at, Printed("stdout", "start\nend\n"))
    output.add(1, Printed("stdout", "start\ntwice\ntwice\nend\n"))
    output.write_all()
    assert capsys.readouterr().out.splitlines() == [
        "[all 4 ranks] start",
        "[dp=0, tp=1] twice",
        "[dp=0, tp=1] twice",
        "[all 4 ranks] end",
    ]


def test_a_line_waits_a_moment_for_other_ranks(capsys):
    now = 0.0
    output = OutputWriter(GRID, lambda: now)
    output.add(0, Printed("stdout", "first\n"))
    now = 0.3
    output.write_due()
    output.add(1, Printed("stdout", "first\nsecond\n"))
    now = 0.5
    output.write_due()
    assert capsys.readouterr().out == "[2 ranks: dp=0] first\n"
    now = 1.0
    output.write_due()
    assert capsys.readouterr().out == "[dp=0, tp=1] second\n"


@given(st.lists(st.text("abc", max_size=8), min_size=1, max_size=5))
def test_merging_keeps_every_ranks_lines_in_order(printed):
    merger = Merger()
    for at, lines in enumerate(printed):
        for line in lines:
            merger.add(at, line, 0)
    merged = list(merger.take(0))
    assert not merger
    for at, lines in enumerate(printed):
        assert "".join(line for line, ranks in merged if at in ranks) == lines


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([5], "host=1, gpu=1"),
        (range(8), "all 8 ranks"),
        ([1, 5], "2 ranks: gpu=1"),
        ([0, 1, 3], "3 ranks: host=0, gpu=0-1,3"),
        ([0, 7], "2 ranks: host=0, gpu=0; host=1, gpu=3"),
        ([0, 1, 2, 3, 4, 6, 7], "7 ranks: 0-4,6-7"),
    ],
)
def test_labels(ranks, expected):
    assert label(Layout.of({"host": 2, "gpu": 4}), ranks) == expected


def test_a_steady_flood_is_bounded_and_spares_other_ranks(capsys):
    now = 0.0
    output = OutputWriter(GRID, lambda: now)
    chunk = "".join(f"line {number}\n" for number in range(20_000))
    for _ in range(100):
        now += 0.1
        output.add(0, Printed("stdout", chunk))
        output.write_due()
    output.add(1, Printed("stderr", "a quiet rank\n"))
    output.write_all()
    out, err = capsys.readouterr()
    assert len(out) < 1 << 20
    assert accounted_bytes(out) == 100 * len(chunk)
    assert err == "[dp=0, tp=1] a quiet rank\n"


def test_hidden_log_records_are_no_flood(capsys):
    output, chatter = (
        OutputWriter(GRID),
        LogLine(logging.INFO, "library", "chatter").encode() + "\n",
    )
    output.add(0, Printed("stderr", chatter * 50_000 + "seen\n" + chatter * 1000))
    output.write_all()
    assert capsys.readouterr().err == "[dp=0, tp=0] seen\n"


async def test_python_and_c_output_comes_before_the_result(one, capsys):
    def talk():
        print("from Python: é")
        print("10%\r50%\r100%", file=sys.stderr)
        os.write(2, b"not UTF-8: \xff\n")
        ctypes.CDLL(None).printf(b"from C, unfinished")

    await on(one, talk)
    out, err = capsys.readouterr()
    assert out == "[dp=0, tp=0] from Python: é\n[dp=0, tp=0] from C, unfinished\n"
    assert err == "[dp=0, tp=0] 100%\n[dp=0, tp=0] not UTF-8: \ufffd\n"


async def test_output_comes_before_a_tensor_and_before_a_failure(one, capsys):
    def loud(tensor, fail):
        print("failing" if fail else "working", end="")
        return tensor[:: 0 if fail else 1].clone()

    call, x = remote(loud, propagate=lambda t, fail: t.clone()), distribute(torch.ones(2), one)
    await call(x, False)
    assert capsys.readouterr().out == "[dp=0, tp=0] working\n"
    with pytest.raises(ValueError, match="step"):
        await call(x, True)
    assert capsys.readouterr().out == "[dp=0, tp=0] failing\n"


async def test_an_ops_warning_comes_once_and_names_the_users_line(one, capsys):
    x = distribute(torch.ones(1), one)
    for _ in range(5):  # checked calls, and then generated code
        spread = x.var()
    await fetch_shard(spread)
    shown = capsys.readouterr().err
    assert shown.count("UserWarning: var(): degrees of freedom") == 1
    assert "spread = x.var()" in shown and "ops.py" not in shown
    await on(one, lambda: warnings.warn("about my caller", stacklevel=2))
    await on(one, lambda: warnings.warn("about me", stacklevel=1))
    shown = capsys.readouterr().err
    assert "return remote(function" in shown and "runner.py" not in shown
    assert re.search(r"test_output.py:\d+: UserWarning: about me", shown)


async def test_output_arrives_while_the_function_runs(one, capsys, tmp_path):
    with Gate(tmp_path) as gate:
        done = on(one, lambda: (print("waiting...", end="", flush=True), gate.wait(), print()))
        assert eventually(lambda: capsys.readouterr().out) == "[dp=0, tp=0] waiting...\n"
    await done
    assert capsys.readouterr().out == ""


async def test_a_flood_keeps_its_ends_and_counts_the_rest(mesh, capsys):
    def flood():
        sys.stdout.write("first\n" + ("x" * 99 + "\n") * 300_000 + "last\n")

    network = mesh._world.controller.network
    before = network.bytes_received
    await on(mesh.slice(dp=1, tp=1), flood)
    out = capsys.readouterr().out
    assert out.startswith("[dp=1, tp=1] first\n")
    assert out.endswith("[dp=1, tp=1] last\n")
    assert len(out) < 2 << 20
    assert network.bytes_received - before < 15_000_000
    assert accounted_bytes(out) == 30_000_011


async def test_log_records_keep_their_level_and_obey_the_controllers(one, caplog, capsys):
    def log():
        logger = logging.getLogger("training")
        logger.info("step %d: 100%%", 3)
        logger.error("two\nlines")

    await on(one, log)
    error = ("training", logging.ERROR, "[dp=0, tp=0] two\nlines")
    assert caplog.record_tuples == [error]
    caplog.clear()
    with caplog.at_level(logging.INFO, "training"):
        await on(one, log)
    assert caplog.record_tuples == [("training", logging.INFO, "[dp=0, tp=0] step 3: 100%"), error]
    assert capsys.readouterr().err == ""


async def test_a_record_that_the_worker_prints_itself_comes_once(one, caplog, capsys):
    def log():
        logger, handler = logging.getLogger("own"), logging.StreamHandler()
        logger.addHandler(handler)
        logger.warning("once")
        logger.removeHandler(handler)

    await on(one, log)
    assert (capsys.readouterr().err, caplog.messages) == ("[dp=0, tp=0] once\n", [])


def test_logging_a_remote_value_while_its_worker_logs_does_not_deadlock(one, caplog, tmp_path):
    gate = Gate(tmp_path)

    def compute(tensor):
        gate.wait()
        logging.getLogger("training").warning("computing")
        return tensor + 1

    class Loss:
        def __str__(self):  # runs with the handler's lock held
            gate.open()
            return f"{loss:.1f}"

    loss = remote(compute, propagate=torch.clone)(distribute(torch.tensor(1.0), one))
    logging.getLogger("training").warning("loss %s", Loss())
    eventually(lambda: len(caplog.messages) == 2)
    assert set(caplog.messages) == {"loss 2.0", "[dp=0, tp=0] computing"}


def test_everything_arrives_when_the_block_is_left_at_once(tmp_path):
    result = run_script(
        tmp_path,
        """
        import logging, os, sys
        sys.modules["IPython"] = None  # it is optional
        import amonarch

        def talk():
            logging.warning("careful")
            logging.info("hidden")
            print("\\n".join(f"{os.environ['RANK']} says {n}" for n in range(1000)), end="")

        with amonarch.local_mesh(gpu=3, device="cpu") as mesh, mesh.activate():
            amonarch.remote(talk)()
        """,
    )
    for at in range(3):
        lines = [line for line in result.stdout.splitlines() if line.startswith(f"[gpu={at}]")]
        assert lines == [f"[gpu={at}] {at} says {number}" for number in range(1000)]
    assert {line.partition("] ")[2] for line in result.stderr.splitlines()} == {
        "WARNING:root:careful"
    }


async def test_output_after_the_file_is_emptied_arrives_whole(one, capsys):
    def overwrite(text):
        os.system(f"echo {text} > /dev/stderr")

    with one.activate():
        await remote(overwrite)("short")
        await remote(overwrite)("a longer line than the first")
    err = capsys.readouterr().err
    assert "] a longer line than the first" in err and "use >>" in err


async def test_hidden_log_records_do_not_crowd_out_warnings(one, caplog):
    def chatter():
        for number in range(6000):
            logging.info("x" * 2000)
            if number % 1000 == 500:
                logging.warning("important")

    with one.activate():
        await remote(chatter)()
    assert caplog.text.count("important") == 6
