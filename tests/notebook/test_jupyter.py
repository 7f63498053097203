"""Meshes in a real Jupyter kernel, and in terminal IPython."""

import re
import sys

import pexpect
import pytest
from jupyter_kernels import Kernel, environment, started_manager
from support import eventually, is_gone

SET_UP = "mesh = await amonarch.local_mesh(dp=2, tp=2, device='cpu')"
PIDS = "[rank.pid for rank in await mesh.status()]"


@pytest.fixture(scope="module")
def kernel():
    with started_manager() as manager:
        kernel = Kernel(manager)
        # Backward starts autograd's threads, which a worker forked from the kernel would lack.
        kernel.run("import os, time, torch; torch.ones(2, requires_grad=True).sum().backward()")
        kernel.run("import amonarch")
        kernel.run(SET_UP)
        kernel.run("%load_ext amonarch")
        yield kernel
        kernel.client.stop_channels()


def test_a_function_from_a_cell_runs_and_prints_in_the_running_cell(kernel):
    kernel.run("""
        @amonarch.remote
        def gradient(t):
            print("differentiating")
            (t.requires_grad_() ** 2).sum().backward()
            return t.grad
    """)
    cell = kernel.run("""
        with mesh.activate():
            x = await (torch.arange(2.0) + mesh.rank("tp"))
            slope = await gradient(x * torch.ones(2))
    """)
    assert re.fullmatch(r"(\[.*\] differentiating\n)+", cell.stdout)
    assert kernel.value("(await amonarch.fetch_shard(slope, tp=1)).tolist()") == [2, 4]
    assert kernel.value("type(torch.ones(1)) is torch.Tensor")


def test_the_default_mesh_lasts_from_a_cell_that_awaits(kernel):
    kernel.run("await mesh.status(); amonarch.set_default_mesh(mesh)")
    assert kernel.value("torch.ones(2).mesh is mesh")
    assert kernel.value("(await torch.ones(2)).reduce('dp').tolist()") == [2, 2]
    kernel.run("amonarch.set_default_mesh(None)")
    assert kernel.value("type(torch.ones(1)) is torch.Tensor")


@pytest.mark.parametrize("wait", ["await slow", "slow.item()", "await mesh.status(); slow.item()"])
def test_interrupting_a_cell_keeps_the_mesh(kernel, tmp_path, wait):
    gate, reached = tmp_path / "gate", tmp_path / "reached"
    request = kernel.start(f"""
        def hold(t):
            open("{reached}", "w").close()
            while not os.path.exists("{gate}"):
                time.sleep(0.01)
            return t + 1

        with mesh.activate():
            slow = amonarch.remote(hold, propagate=torch.clone)(torch.tensor(6))
            open("{tmp_path}/issued", "w").close()
            {wait}
    """)
    eventually(lambda: reached.exists() and (tmp_path / "issued").exists())
    kernel.manager.interrupt_kernel()
    assert re.match("KeyboardInterrupt|CancelledError", kernel.finish(request).error)
    gate.touch()
    assert kernel.value("slow.item(), type(torch.ones(1)) is torch.Tensor") == (7, True)


def test_views_appear_and_show_displays_once(kernel):
    for source in ("mesh", "mesh.rank('dp')", "mesh.status()", "await mesh.status()"):
        (view,) = kernel.run(source).views
        assert view.keys() == {"text/plain", "text/html"}
    views = kernel.run("""
        await amonarch.show(mesh.rank("dp"), tp=0)
        await amonarch.show(mesh.rank("dp"))
    """).views
    assert [view["text/html"].count("tp=") for view in views] == [2, 4]
    kernel.run("shards = await amonarch.show(mesh.rank('dp'))")
    assert len(kernel.run("shards").views) == 1


def test_a_remote_cell_reads_shards_and_keeps_its_own_variables(kernel):
    kernel.run("x = mesh.rank() * 10; offset = 1; item = open(os.devnull)")
    source = "%%remote dp=1\nfor item in [x]: mine = item.item() + offset\nmine"
    assert sorted(kernel.run(source).stdout.splitlines()) == ["[dp=1, tp=0] 21", "[dp=1, tp=1] 31"]
    kernel.run("offset = 2; mine = 'the notebook'")
    assert kernel.run("%%remote mesh dp=1, tp=1:\nmine, offset").stdout == "[dp=1, tp=1] (31, 2)\n"
    assert kernel.run("%%remote dp=0 tp=0\nprint(mine)").stdout == "[dp=0, tp=0] the notebook\n"
    kernel.run("%%remote dp=1\ndel mine")
    assert kernel.run("%%remote dp=1 tp=1\nprint(mine)").stdout == "[dp=1, tp=1] the notebook\n"


def test_a_remote_cell_finds_variables_that_it_only_seems_to_assign(kernel):
    kernel.run("same = mesh.rank() + 0.5; rate = 3; maybe = 4")
    kernel.run("%%remote dp=0 tp=0\nsame = same.float()\ndef doubled(): return rate * 2")
    source = "%%remote dp=0 tp=0\nif not doubled(): maybe = 5\nfloat(same), doubled(), maybe"
    assert kernel.run(source).stdout == "[dp=0, tp=0] (0.5, 6, 4)\n"


def test_mistakes_in_a_remote_cell_are_explained(kernel):
    for line, problem in [
        ("pp=0", "unknown dimension 'pp'"),
        ("dp=2", "out of range"),
        ("dp=x", "cannot read 'dp=x'"),
        ("torch", "not a variable that holds a mesh"),
    ]:
        assert problem in kernel.attempt(f"%%remote {line}\npass").stderr
    assert kernel.attempt("%%remote\n1 +").error.startswith("SyntaxError")
    assert "mesh cannot be sent" in kernel.attempt("%%remote\nmesh.sizes").error
    kernel.run("part = mesh(dp=0).rank()")
    assert "'part' is on" in kernel.attempt("%%remote mesh\npart").error
    error = kernel.attempt("%%remote tp=1\nzero = 0\n1 / zero").error
    assert re.search(r"ZeroDivisionError.*line 3, in <module>\n +1 / zero", error, re.S)
    assert "IPython" not in error


def test_autoreload_reaches_the_workers(kernel, tmp_path):
    module = tmp_path / "live.py"
    module.write_text("def answer():\n    return 1\n")
    call = "await amonarch.remote(lambda _: live.answer())(mesh.rank())"
    kernel.run(f"import sys; sys.path.append('{tmp_path}'); import live")
    kernel.run("%load_ext autoreload\n%autoreload 1\n%aimport live")
    assert kernel.value(call) == 1
    module.write_text("def answer():\n    return 22\n")
    assert kernel.value(call) == 22
    kernel.run("%autoreload 0")


def test_a_death_spares_the_kernel_and_the_set_up_cell_replaces_the_mesh(kernel):
    old = kernel.value(PIDS)
    kernel.run("amonarch.set_default_mesh(mesh); stale = torch.ones(2); half = mesh(dp=0)")
    kernel.run("mesh")  # into `Out`
    death = kernel.attempt("%%remote dp=1 tp=1\nos.kill(os.getpid(), 9)")
    assert re.match("WorkerLost: rank 3 .*SIGKILL", death.error)
    assert kernel.run("mesh").views[0]["text/html"].count(" lost") == 1
    assert kernel.value("half.rank().reduce('tp').item()") == 1

    assert "Closed the earlier DeviceMesh(dp=2, tp=2)" in kernel.run(SET_UP).stderr
    assert all(map(is_gone, old))
    assert re.match("MeshClosed: .*another in its place", kernel.attempt("stale + 1").error)
    assert kernel.value("torch.ones(()).reduce(()).item()") == 4
    kernel.run("amonarch.set_default_mesh(None)")


def test_a_second_mesh_stays_open_until_its_own_cell_runs_again(kernel):
    start = "setup = {'kept': [await amonarch.local_mesh(%s=1, device='cpu')]}"
    assert kernel.run(start % "first", cell_id="second mesh").stderr == ""
    assert kernel.value("mesh.rank().reduce(()).item()") == 6
    assert "DeviceMesh(first=1)" in kernel.run(start % "edited", cell_id="second mesh").stderr
    assert kernel.value("mesh.rank().reduce(()).item()") == 6


def test_restarting_the_kernel_ends_the_workers(kernel):
    pids = kernel.value(PIDS)
    kernel.run("busy = amonarch.remote(lambda _: time.sleep(600))(mesh.rank())")
    kernel.manager.shutdown_wait_time = 1
    kernel.manager.restart_kernel()
    eventually(lambda: all(map(is_gone, pids)))
    kernel.client.wait_for_ready(60)
    assert kernel.value("'mesh' in globals()") is False


@pytest.mark.slow
def test_terminal_ipython(tmp_path):
    options = ["-m", "IPython", "--simple-prompt", "--colors=nocolor", "--no-banner"]
    terminal = pexpect.spawn(
        sys.executable, options, env=environment(tmp_path), encoding="utf-8", timeout=60, echo=False
    )

    def enter(line=None):
        if line is not None:
            terminal.sendline(line)
        terminal.expect(r"In \[\d+\]: ")
        return terminal.before

    def start(ranks):
        said = enter(f"mesh = await amonarch.local_mesh(gpu={ranks}, device='cpu')")
        return said, [int(pid) for pid in re.findall(r"\d+", enter(f"print({PIDS})"))]

    with terminal:
        enter()
        enter("import amonarch, time, torch")
        _, old = start(1)
        said, new = start(2)
        assert "Closed the earlier" in said
        assert [is_gone(pid) for pid in old + new] == [True, False, False]
        enter("with mesh.activate(): x = (await torch.arange(4.0)) * torch.ones(4)")
        assert "True" in enter("x.mesh is mesh and amonarch.get_active_mesh() is None")
        enter("amonarch.set_default_mesh(mesh); x = x / mesh.rank()")
        assert re.search(r"NaN +1 +NaN +0", enter("await amonarch.show(x)"))
        terminal.sendline("await amonarch.remote(lambda: (print('busy'), time.sleep(600)))()")
        terminal.expect(r"\] busy")
        terminal.sendintr()
        assert "KeyboardInterrupt" in enter()
        assert "<lambda>" in enter("print([rank.running for rank in await mesh.status()])")
        terminal.sendline("exit")
        terminal.expect("Ctrl-C abandons it")
        terminal.sendintr()
        terminal.expect(pexpect.EOF)
        assert "Traceback" not in terminal.before
    eventually(lambda: all(map(is_gone, new)))
