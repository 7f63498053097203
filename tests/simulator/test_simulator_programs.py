"""Every feature runs on a simulated mesh, and what needs a value says so."""

import asyncio
import base64
import json
import pickle
import re
from typing import get_args

import pipeline
import pytest
import tensor_parallel
import torch
import torch.distributed as dist
import train_gpt
from traces import lines, tracks

import amonarch
from amonarch import Hardware, NoValues, Simulator, Stream, remote
from amonarch.controller.outbox import Entry
from amonarch.controller.sites import caller
from amonarch.demo.gpt import GPT, Config
from amonarch.handles.mesh import place_on
from amonarch.protocol.commands import Attach, Command, FirstUse, Lend, Receive, Route, Send
from amonarch.simulator.recording.handlers import HANDLERS


@pytest.fixture
def sim():
    return Simulator(dp=2, hardware=Hardware())


def takes(seconds, x):
    return remote(torch.clone, propagate=torch.clone, cost=seconds)(x)


@pytest.mark.parametrize("kind", get_args(Command))
def test_every_kind_of_command_is_simulated(kind):
    assert kind in HANDLERS


async def data_parallel(mesh, model, batches):
    return [loss async for loss in train_gpt.train(mesh, model, batches, len(batches))]


@pytest.mark.parametrize(
    ("train", "dims"),
    [
        (data_parallel, {"dp": 2}),
        (tensor_parallel.train, {"dp": 1, "tp": 2}),
        (pipeline.train, {"pp": 2}),
    ],
)
async def test_the_examples_run_unchanged_on_simulated_gpus(train, dims):
    sim = Simulator(dims, placeholder=0.5)
    model = GPT(Config(vocabulary=10, context=8, width=32, layers=1))
    weights = 4 * sum(p.numel() for p in model.parameters())
    assert await train(sim.mesh, model, [torch.zeros(4, 9, dtype=torch.int64)] * 3) == [0.5] * 3
    ranks = sim.report().ranks
    assert all(rank.compute > 0 and rank.communication > 0 for rank in ranks)
    assert sum(rank.peak_memory for rank in ranks) > 3 * weights  # with gradients and momenta


def test_host_tensors_are_not_device_memory_and_take_time_to_move():
    sim = Simulator(dp=2, hardware=Hardware(host_bandwidth=1000))
    with sim.mesh.activate():
        on_host = torch.empty(500, device="cuda").cpu()
    rank = sim.report().ranks[0]
    assert (rank.memory, rank.peak_memory, rank.busy) == (0, 2000, 2)
    assert sim.mesh.status().result()[1].tensor_bytes == on_host.nbytes
    assert "host tensors" not in str(sim.report())
    on_host.view(1, -1) @ on_host.view(-1, 1)
    assert 'device="cuda"' in str(sim.report())


@pytest.mark.parametrize(
    ("read", "remedy"),
    [
        (lambda x: x.sum().item(), "`await` the tensor"),
        (lambda x: x.tolist(), "placeholder"),
        (lambda x: amonarch.fetch_shard({"x": x}, dp=1).result(), "`await` the tensor"),
        (lambda x: x.nonzero(), "fixed shapes"),
        (lambda x: remote(torch.neg)(x).result(), "propagate="),
        (lambda x: remote(torch.neg, propagate="cached")(x), "propagate="),
        (lambda x: remote(len).call_on_all_and_fetch(x).result(), "propagate="),
        (lambda x: amonarch.create_pipe(print).recv(), "remote_generator"),
    ],
)
async def test_reading_a_value_names_the_line_and_the_remedy(sim, read, remedy):
    with sim.mesh.activate():
        x = torch.ones(3, device="cuda")
        with pytest.raises(NoValues, match=remedy) as raised:
            read(x)
    assert f'{__file__}", line {read.__code__.co_firstlineno}' in str(raised.value)
    assert await x is x


async def test_a_loop_of_awaits_lets_other_tasks_run(sim):
    x, other = amonarch.distribute(torch.ones(1), sim.mesh), asyncio.create_task(asyncio.sleep(0))
    for _ in range(3):
        await x
    assert other.done()


def test_a_mocked_function_is_charged_for_its_ops_and_its_temporaries():
    def block(x):
        wide = torch.ones(8, 64, device="cuda")
        return (x @ wide).relu().sum(1)

    def simulate(run):
        sim = Simulator(dp=2, hardware=Hardware(flops=1, memory_bandwidth=1, launch_overhead=1))
        with sim.mesh.activate():
            y = run(torch.empty(4, 8, device="cuda"))
        assert y.shape == (4,) and y.is_cuda
        report = sim.report()
        return report.time, report.ranks[0].peak_memory, report.ranks[0].memory

    assert simulate(remote(block, propagate="mocked")) == simulate(block)
    assert simulate(remote(block, propagate="mocked", cost=3))[0] == 3


def test_a_mocked_function_is_charged_the_same_under_inference_mode():
    def block(x):
        q = torch.nn.functional.linear(x, x[0, 0])
        return torch.nn.functional.scaled_dot_product_attention(q, q, q).sum()

    def simulate(run):
        sim = Simulator(dp=2, hardware=Hardware(flops=1, launch_overhead=0.5))
        with sim.mesh.activate():
            run(torch.empty(2, 3, 16, 8, dtype=torch.bfloat16, device="cuda"))
        return sim.report().time, sim.report().peak_memory

    block = torch.inference_mode()(block)
    assert simulate(remote(block, propagate="mocked")) == simulate(block)


def test_a_profilers_marks_in_a_mocked_function_are_no_work():
    def marked(x):
        with torch.profiler.record_function("step"):
            return x + 1

    sim = Simulator(dp=2)
    with sim.mesh.activate():
        remote(marked, propagate="mocked")(torch.empty(1, device="cuda"))
    assert pickle.loads(pickle.dumps(sim.workload())).report(Hardware(launch_overhead=1)).time == 1


async def test_functions_are_never_run_and_one_without_a_cost_is_pointed_out(sim, tmp_path):
    with sim.mesh.activate():
        assert await remote((tmp_path / "ran").touch, propagate="inspect")() is None
        state = remote(dict, propagate=lambda: amonarch.OpaqueRef(None), cost=2)()
        await state
    assert not any(tmp_path.iterdir())
    assert sim.report().time == 2 and str(sim.report()).endswith("left out: touch.")


def test_a_function_with_a_process_group_starts_when_the_group_has_come():
    sim = Simulator(dp=2, tp=2, hardware=Hardware())
    with sim.mesh.slice(dp=0, tp=0).activate():
        takes(5, torch.ones(1))
    with sim.mesh.activate():
        remote(print, propagate="inspect", cost=1)(sim.mesh.process_group("tp"))
    with sim.mesh.slice(tp=1).activate():
        takes(2, torch.ones(1))
    ends = [cohort.tracks["main"].end[-1] for cohort in sim.report()._outcome.cohorts]
    assert ends == [6, 8, 1, 3]


def sharded(x, group):
    whole, own = x.new_empty(len(x) * dist.get_world_size(group)), torch.empty_like(x)
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(whole, x, group=group)  # 2.11
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(own, whole, group=group)
    dist.all_reduce(x, group=group, async_op=True).wait()
    return own


def test_a_mocked_function_is_charged_for_its_collectives():
    sim = Simulator(dp=4, tp=2, hardware=Hardware(link_bandwidth=1000))
    with sim.mesh.activate():
        x, group = torch.ones(250, device="cuda"), sim.mesh.process_group("dp")
        remote(sharded, propagate="mocked")(x, group)
        with pytest.raises(amonarch.UsageError, match="propagator of its own"):
            remote(lambda group: group.send([x], 0, 0), propagate="mocked")(group)
    report = sim.report()
    assert report.time == report.ranks[0].communication == 3 + 3 + 1.5
    assert report.peak_memory == 6000 and "no cost=" not in str(report)


def test_the_same_mocked_function_runs_on_real_workers(pair):
    with pair.activate():
        x = torch.ones(3, device=pair.device)
        own = remote(sharded, propagate="mocked")(x, pair.process_group("dp"))
    assert own.tolist() == x.tolist() == [2, 2, 2]


def test_the_report_points_out_a_misspelt_cost_and_free_links(sim):
    with sim.mesh.activate():
        x = takes(1, torch.ones(1))
    costs = dict.fromkeys(
        ["clone", "bmm", "aten.add.Tensor", "where", "matmul", "mmm", "aten.mm.x", "a.b", ""], 1
    )
    assert str(sim.report(Hardware(op_costs=costs))).endswith("run: matmul, mmm, aten.mm.x, a.b, .")
    x.reduce("dp")
    assert "for free" in str(sim.report()) and "for free" not in str(sim.report("h100"))


async def test_a_pipe_gives_what_its_propagator_promises(sim):
    @amonarch.remote_generator(print)
    def batches(pipe):
        yield torch.empty(pipe.recv(), dtype=torch.uint8)
        yield torch.empty(30, dtype=torch.uint8)
        yield "done"

    with sim.mesh.activate(), batches() as pipe:
        pipe.send(100)
        first = pipe.recv().cuda()
        second, last = [message async for message in pipe]
        second = second.cuda()
    assert (first.shape, last, sim.report().ranks[1].memory) == ((100,), "done", 130)


async def test_a_checkpoint_is_loaded_again_and_never_written(sim, tmp_path):
    state = {"weight": amonarch.distribute(torch.ones(250), sim.mesh), "step": 7}
    await amonarch.save(state, tmp_path / "run")
    loaded = await amonarch.load(tmp_path / "run", sim.mesh)
    await amonarch.load(tmp_path / "run", into=state)
    assert loaded["step"] == 7 and sim.report().ranks[0].memory == 2000
    assert not any(tmp_path.iterdir())
    with pytest.raises((amonarch.CheckpointError, FileNotFoundError)):
        amonarch.load(tmp_path / "run", Simulator(dp=2).mesh)


async def test_the_mesh_answers_and_closes(sim):
    async with sim.mesh as mesh:
        x = takes(1, amonarch.distribute(torch.ones(5), mesh.slice(dp=1)))
        status = await mesh.status()
        assert [(rank.tensors, rank.tensor_bytes) for rank in status] == [(0, 0), (1, 20)]
        assert "idle" in await mesh.stacks() and await mesh.interrupt() == []
    with pytest.raises(amonarch.MeshClosed):
        x + 1
    assert sim.report().time == 1


def issue(sim, *steps):
    """Commands in an order of one's own, which the public API never gives."""
    controller = sim.mesh._world.controller
    entries = [Entry(place_on(mesh, stream).lane, step, caller()) for mesh, stream, step in steps]
    controller.submit(entries)


async def test_a_deadlock_is_reported_with_its_cycle(sim):
    a, b = sim.mesh.slice(dp=0), sim.mesh.slice(dp=1)
    x = amonarch.distribute(torch.ones(1), a)
    there, back = (Route(p._layout, "main", q._layout, "side") for p, q in ((a, b), (b, a)))
    offer, end = -1, -2
    issue(
        sim,
        (a, "main", Attach((end,), offer)),
        (a, "main", FirstUse((end,), ())),
        (a, "main", Send((), (), there)),
        (b, "side", Receive((), (), there)),
        (b, "side", Send((), (), back)),
        (a, "side", Receive((), (), back)),
        (a, "side", Lend((), (offer,))),
    )
    with pytest.raises(amonarch.Deadlock, match="cycle") as raised:
        sim.report()
    assert re.findall(r"'(\w+)' of \((.*?)\) waits in (\w+)", str(raised.value)) == [
        ("main", "dp=0", "FirstUse"),
        ("side", "dp=0", "Receive"),
        ("side", "dp=1", "Receive"),
    ]
    assert __file__ in str(raised.value)
    with pytest.raises(amonarch.Deadlock):
        await x


def test_a_receive_that_comes_before_its_send_is_no_deadlock(sim):
    a, b = sim.mesh.slice(dp=0), sim.mesh.slice(dp=1)
    route = Route(a._layout, "main", b._layout, "main")
    issue(sim, (b, "main", Receive((), (), route)))
    for mesh in (a, b):
        takes(2, amonarch.distribute(torch.ones(1), mesh))
    with pytest.raises(amonarch.Deadlock, match="never issued"):
        sim.report()
    issue(sim, (a, "main", Send((), (), route)))
    assert sim.report().time == 4


def small_program(mesh, stream="side"):
    with mesh.slice(pp=0).activate():
        x = takes(1, torch.ones(250, device="cuda"))  # <b>
        lent, borrow = Stream(stream).borrow(x)
        with borrow, Stream(stream).activate():
            takes(2, lent)
    return takes(1, x.to_mesh(mesh.slice(pp=1)))


@pytest.mark.parametrize("dp", [1, 512])
async def test_the_trace_has_tracks_counters_and_arrows(dp, tmp_path):
    sim, path = Simulator(pp=2, dp=dp, hardware=Hardware()), tmp_path / "trace.json"
    y = small_program(sim.mesh)
    await y
    sim.report().save_trace(path)
    found = {(p.partition(",")[0], thread): slices for (p, thread), slices in tracks(path).items()}
    (side,) = [s for s in found["rank 0 (pp=0", "stream side"] if s["name"] == "clone"]
    assert (side["ts"], side["dur"]) == (1e6, 2e6)
    assert lines(found[f"rank {dp} (pp=1", "stream main"], "Receive")[0].startswith("return takes")
    assert lines(found["controller", "waits"], "wait") == ["await y"]
    events = json.loads(path.read_text())["traceEvents"]
    assert {event["pid"] for event in events} == {0, 1, dp + 1}
    levels = [e["args"]["bytes"] for e in events if e["ph"] == "C" and e["pid"] == 1]
    assert (max(levels), levels[-1]) == (2000, 0)
    starts, ends = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "sf")
    arrows = [(starts[n]["tid"], end["tid"], end["ts"]) for n, end in ends.items()]
    main, there = 1 << 16, (dp + 1) << 16
    assert sorted(arrows) == [(main, main + 1, 1e6), (main, there, 3e6), (main + 1, main, 3e6)]


async def test_mesh_trace_writes_the_simulated_times_of_its_block(sim, tmp_path):
    with sim.mesh.activate():
        x = takes(1, torch.ones(1))
        async with sim.mesh.trace(tmp_path / "trace.json"):
            takes(2, x)
    (only,) = tracks(tmp_path / "trace.json")["rank 1 (dp=1)", "stream main"]
    assert (only["name"], only["ts"], only["dur"]) == ("clone", 1e6, 2e6)


def test_a_notebook_gets_a_timeline_and_a_memory_plot_with_users_text_escaped():
    sim = Simulator({"pp": 2, "<i>": 2}, hardware=Hardware(name="<u>"))
    assert "<img" not in sim.report()._repr_html_()
    small_program(sim.mesh, stream="<script>")
    html = sim.report()._repr_html_()
    assert not re.search("<script>|<i>|<u>|# <b>", html) and "&lt;script&gt;" in html
    pictures = re.findall(r'base64,([^"]+)" alt="(\w+)', html)
    assert [alt for _, alt in pictures] == ["timeline"] * 3 + ["memory"] * 2
    assert len({base64.b64decode(picture) for picture, _ in pictures}) == 5
