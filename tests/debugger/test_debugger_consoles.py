"""The prompts that a person uses: a real pseudo-terminal, the command line and a real kernel."""

import contextlib
import io
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import textwrap

import pexpect
import pytest
import torch
from jupyter_client import KernelManager
from support import ROOT, eventually, per_rank

import amonarch
from amonarch.api.mesh import desk_of
from amonarch.cli import main
from amonarch.transport import runtime_directory

PROGRAM = """
    import os, amonarch

    @amonarch.remote(propagate=lambda x, on: x.clone())
    def scale(x, on):
        factor = 2
        if int(os.environ["RANK"]) in on:
            breakpoint()
        return x * factor

    def total(on):
        try:
            print("total", scale(mesh.rank(), on=on).reduce(()).item())
        except amonarch.RemoteException as error:
            print("failed on", error.rank, type(error.exception).__name__)

    with amonarch.local_mesh(dp=2, tp=2, device="cpu", lost_after=2) as mesh:
        total(range(4))
        total([2])
        total([1])
        local = 41
        breakpoint()
        total([])
        scale(mesh.rank(), on=[3])
        while not mesh.debugger.sessions:
            mesh.status().result()
    print("closed")
"""
PROMPT = r"\[rank (\d)[^\]]*\] \(Pdb\) "


@contextlib.contextmanager
def terminal(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TERM": "dumb"} | variables
    child = pexpect.spawn(sys.executable, [*arguments], env=environment, encoding="utf-8")
    child.timeout = 90
    try:
        yield child
    finally:
        child.close(force=True)


def say(child, line, prompt=PROMPT):
    """What came between the echo of `line` and the next prompt."""
    child.sendline(line)
    child.expect(prompt)
    return child.before.replace("\r", "").partition("\n")[2]


def test_the_terminal_prompts_while_the_program_blocks(tmp_path):
    (tmp_path / "program.py").write_text(textwrap.dedent(PROGRAM))
    with terminal(str(tmp_path / "program.py")) as child:
        child.expect(PROMPT)
        assert "-> return x * factor" in child.before or "-> breakpoint()" in child.before
        eventually(lambda: say(child, "ranks").count(", in scale at") == 4)
        say(child, "rank dp=1 tp=0")
        assert child.after == "[rank 2 dp=1 tp=0] (Pdb) "
        assert say(child, "p x") == "tensor(2)\n"
        assert "factor = 2" in say(child, "list")
        assert say(child, "cast p factor") == "ranks 0-3:\n  2\n"
        assert say(child, "cast p int(x) // 2") == "ranks 0, 1:\n  0\nranks 2, 3:\n  1\n"
        assert say(child, "cast dp=1 factor = 10") == ""
        assert "unknown dimension" in say(child, "cast pp=0 p x")
        assert "no such rank" in say(child, "rank 9")
        assert "continue all" in say(child, "help")
        assert "total 52" in say(child, "continue all")

        assert "failed on 2 BdbQuit" in say(child, "q")
        say(child, "interact", r"\] >>> ")
        assert say(child, "factor + 1", r"\[rank 1 dp=0 tp=1\] >>> ") == "3\n"
        child.sendeof()
        child.expect(PROMPT)
        child.sendeof()
        child.expect("failed on 1 BdbQuit")

        # The controller's own breakpoint is plain pdb, and may last longer than `lost_after`.
        child.expect(r"\n\(Pdb\) ")
        assert say(child, "p __import__('time').sleep(2.5) or local + 1", r"\(Pdb\) ") == "42\n"
        child.sendline("c")
        child.expect("total 12")
        child.expect("closed")
        child.expect(pexpect.EOF)
        assert child.wait() == 0


@amonarch.remote(propagate=torch.clone)
def paused(x):
    breakpoint()
    return x + 1


@pytest.fixture
def address(mesh, monkeypatch):
    """The shared mesh, as a job without a terminal, and its name on the command line."""
    monkeypatch.setattr(sys, "stdin", None)
    yield desk_of(mesh)._server._listening[1].stem
    mesh.debugger.mode = "ignore"
    mesh.debugger.mode = "auto"


@pytest.mark.needs_values("a false sum leaves its terminal attached")
def test_a_second_terminal_attaches_and_may_vanish(pair, address, caplog, capsys):
    x = per_rank(pair, torch.tensor([1, 2]))
    y = paused(x)
    eventually(lambda: f"amonarch debug {os.getpid()}" in caplog.text)
    eventually(lambda: len(pair.debugger.sessions) == 2)
    assert main(["status", address]) == main(["stacks", address]) == 0
    shown = capsys.readouterr().out
    assert re.search(
        r"\n2 +dp=1, tp=0 +paused .* test_debugger_consoles.py:\d+ · main: paused", shown
    )
    assert re.search(r"\n3 +dp=1, tp=1 +(idle|busy) ", shown)
    assert "ranks 0, 2, stream main: in paused" in shown and "y = paused(x)" in shown

    with terminal("-m", "amonarch", "debug", address) as child:
        child.expect(PROMPT)
        assert say(child, "cast p x.item()").split("\n")[1::2] == ["  1", "  2"]
        assert main(["debug", address]) == 1
        assert "another `amonarch debug` is attached" in capsys.readouterr().err
        say(child, "c all", "Waiting for a breakpoint")
        assert amonarch.fetch_all(y).result() == [2, 3]
        y = paused(y)
        child.expect(PROMPT)
        eventually(lambda: len(pair.debugger.sessions) == 2)
        child.kill(signal.SIGKILL)
        assert amonarch.fetch_all(y).result(30) == [3, 4]


def test_piped_commands_end_with_the_input(one, address):
    y = paused(per_rank(one, torch.tensor([7])))
    eventually(lambda: one.debugger.sessions)
    command = [sys.executable, "-m", "amonarch", "debug", address]
    done = subprocess.run(command, input="p x\n", capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, "tensor(7" in done.stdout) == (0, True)
    with pytest.raises(amonarch.RemoteException, match="quit in the debugger"):
        y.item()


def test_only_the_user_can_reach_a_controller(address, tmp_path, monkeypatch, capsys):
    assert runtime_directory.directory().stat().st_mode & 0o777 == 0o700
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert main(["status", address]) == 1
        assert "no program of yours" in capsys.readouterr().err
    tmp_path.chmod(0o755)
    monkeypatch.setenv("AMONARCH_RUNTIME_DIR", str(tmp_path))
    assert main(["debug"]) == 1
    assert "only you can use" in capsys.readouterr().err


@pytest.fixture
def kernel():
    with tempfile.TemporaryDirectory() as directory:
        manager = KernelManager(transport="ipc", ip=f"{directory}/kernel")
        manager.kernel_spec.argv[0] = sys.executable
        manager.start_kernel(env=os.environ | {"PYTHONPATH": str(ROOT)})
        client = manager.client()
        client.start_channels()
        try:
            client.wait_for_ready(60)
            yield manager, client
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def run_cell(kernel, source, *answers):
    """All that the cell showed. It must ask for each answer; `KeyboardInterrupt` interrupts."""
    manager, client = kernel
    shown, left = [], list(answers)
    request = client.execute(textwrap.dedent(source), allow_stdin=True, stop_on_error=False)
    while True:
        with contextlib.suppress(queue.Empty):
            shown.append(client.get_stdin_msg(timeout=0)["content"]["prompt"])
            answer = left.pop(0)
            manager.interrupt_kernel() if answer is KeyboardInterrupt else client.input(answer)
        with contextlib.suppress(queue.Empty):
            message = client.get_iopub_msg(timeout=0.02)
            content = message["content"]
            if message["parent_header"].get("msg_id") == request:
                shown.append(content.get("text") or content.get("ename", ""))
                if content.get("execution_state") == "idle":
                    assert not left, shown
                    return "".join(shown)


def test_a_notebook_prompts_in_its_input_box(kernel):
    setup = """
        import torch, amonarch
        mesh = await amonarch.local_mesh(gpu=1, device="cpu")

        @amonarch.remote(propagate=torch.clone)
        def shift(x):
            offset = 5  # only in this cell
            breakpoint()
            return x + 10 // offset
    """
    assert run_cell(kernel, setup) == ""
    cell = "print('got', await amonarch.fetch_shard(shift(mesh.rank())))"
    shown = run_cell(kernel, cell, "list", "p offset * 100", "c")
    assert "[rank 0 gpu=0] (Pdb) " in shown and "# only in this cell" in shown
    assert "500" in shown and "got tensor(2)" in shown

    # An interrupted cell takes its prompt back, and the next that waits gets it again.
    shown = run_cell(kernel, "y = shift(mesh.rank()); y.item()", KeyboardInterrupt)
    assert "KeyboardInterrupt" in shown
    assert run_cell(kernel, "print(input('name? '))", "mine") == "name? mine\n"
    assert "got 10" in run_cell(kernel, "print('got', y.item())", "offset = 1", "c")

    cell = """
        try:
            await shift(mesh.rank())
        except ZeroDivisionError as error:
            await (await error.post_mortem()).console()
    """
    shown = run_cell(kernel, cell, "offset = 0", "c", "p offset - 77", "q")
    assert "post-mortem] (Pdb) " in shown and "-77" in shown


def test_lines_typed_behind_a_slow_command_stay_with_its_rank(pair, address):
    y = paused(per_rank(pair, torch.tensor([1, 2])))
    eventually(lambda: len(pair.debugger.sessions) == 2)
    lines = "rank 0\n__import__('time').sleep(2.5)\nx = x * 10\nc all\n"
    command = [sys.executable, "-m", "amonarch", "debug", address]
    subprocess.run(command, input=lines, capture_output=True, text=True, cwd=ROOT, check=True)
    assert amonarch.fetch_all(y).result() == [11, 3]


def edit_lines(child, gate):
    """On a terminal that takes escape codes, at a prompt in a frame where `x` is a tensor."""

    def press(keys, answer):
        child.send(keys)
        child.expect(answer)
        child.expect(r"\(Pdb\)")

    child.expect(r"\(Pdb\)")
    press("long_name = 6 * 7; print(long_name + 1)\r", "43")
    child.send("p 1000 + long_n\t")
    child.expect("ame")
    press("\r", "1042")
    press("\x1b[A\x01" + "\x1b[C" * 2 + "5\r", "51042")  # up, home, right, right
    child.send("p x.is_floating_p\t")
    child.expect("oint")
    press("()\r", "False")
    press("raise SystemExit\x03", r"\n")
    child.send(f"open({str(gate)!r}, 'w').close() or __import__('time').sleep(600)\r")
    eventually(gate.exists)
    child.sendintr()
    child.expect("KeyboardInterrupt")
    child.expect(r"\(Pdb\)")
    press("p long_name * 2\r", "84")


@pytest.mark.slow
def test_the_attached_prompt_edits_and_completes_lines(one, address, tmp_path):
    y = paused(per_rank(one, torch.tensor([7])))
    with terminal("-m", "amonarch", "debug", address, TERM="xterm") as child:
        edit_lines(child, tmp_path / "gate")
        child.sendline("c")
        child.expect("Waiting for a breakpoint")
        child.sendintr()
        child.expect(pexpect.EOF)
    assert y.item() == 8


FAILING = """
    import sys, torch, amonarch

    @amonarch.remote(propagate=torch.clone)
    def broken(x):
        secret = 41
        raise ValueError("no good")

    def main(mesh, wait):
        y = broken(mesh.rank())
        if wait:
            y.item()

    opening = amonarch.local_mesh(dp=1, device="cpu")
    if sys.argv[1] == "never closed":
        main(opening.__enter__(), True)
    with opening as mesh:
        main(mesh, sys.argv[1] == "raised")
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["raised", "never awaited", "never closed"])
def test_a_script_stops_in_the_frame_that_failed(tmp_path, how):
    (script := tmp_path / "program.py").write_text(textwrap.dedent(FAILING))
    plain = {"PYTHON_COLORS": "0"}  # from 3.13 on, Python colours a traceback
    with terminal(str(script), how, AMONARCH_POST_MORTEM="1", TERM="xterm", **plain) as child:
        child.logfile_read = shown = io.StringIO()
        if how == "raised":
            edit_lines(child, tmp_path / "gate")
        else:
            child.expect(r"post-mortem\] \(Pdb\)")
        child.sendline("p secret * 100")
        child.expect("4100")
        child.sendline("c")
        child.expect(pexpect.EOF)
        assert child.getecho() and child.wait() == 1
    assert "RemoteException: rank 0 (dp=0) failed: ValueError: no good" in shown.getvalue()
    assert str(ROOT / "amonarch") not in shown.getvalue()
