"""`Hardware.measure`, on real workers."""

import functools
import math
import pickle
import statistics
import time

import pytest
import rig
import torch

import amonarch
from amonarch import Hardware, OpWork, Simulator
from amonarch.demo.gpt import GPT, Config, next_token_loss
from amonarch.simulator.calibration import kernels, measuring, probes


@pytest.fixture
def small_probes(monkeypatch):
    caches = (measuring._common_calls, measuring._simulated_steps)
    for device in ("cpu", "cuda"):
        monkeypatch.setitem(measuring._WIDTHS, device, (16, 16))
        monkeypatch.setitem(measuring._LARGE_BYTES, device, 1 << 20)
    for cache in caches:
        monkeypatch.setattr(measuring, cache.__name__, functools.cache(cache.__wrapped__))


def test_a_profile_has_every_common_op_and_those_of_a_workload(pair, small_probes):
    device = pair.device.type
    sim = Simulator(dp=2, device=device)
    with sim.mesh.activate():
        torch.empty(37, 5, device=device).cumsum(0).reduce("dp")
    state = torch.get_rng_state()
    with torch.no_grad(), pair.activate():
        hardware = Hardware.measure(pair, sim.workload(), rounds=1)
    assert torch.equal(state, torch.get_rng_state())
    rates = (hardware.flops[torch.float32], hardware.memory_bandwidth, hardware.link_bandwidth)
    assert all(0 < x < math.inf for x in (*rates, hardware.issue_overhead, hardware.link_latency))
    timed = {op for cost in hardware.op_costs.values() for op in cost.samples}
    assert timed == {*measuring._common_calls(device), *sim.workload()._graph.calls}

    (seconds,) = hardware.op_costs["aten.cumsum.default"].samples.values()
    bare = pickle.loads(pickle.dumps(hardware)).replace(command_overhead=0)
    assert sim.report(bare).ranks[0].compute == pytest.approx(seconds)
    assert sim.report(bare).ranks[0].communication > 0


def test_the_probes_ranks_meet_as_often_as_is_assumed():
    sim = Simulator(dp=2, hardware=Hardware(collective_overhead=1), device="cpu")
    probes.training_step(sim.mesh, 16, meeting=True)()
    assert sim.report().time == probes.MEETINGS


def test_an_op_of_another_size_is_estimated_from_the_nearest_samples():
    def product(flops, dtype=torch.float32):
        return OpWork("aten.mm.default", flops=flops, dtype=dtype)

    cost = kernels.MeasuredOp(Hardware(flops=1), {product(10): 50, product(10**6): 2e6})
    assert cost(product(10)) == 50
    assert [cost(product(n)) / n for n in (20, 10**7)] == pytest.approx([5, 2])
    assert cost(product(10, torch.float16)) == 10


def test_ops_that_made_up_integers_could_break_are_not_run():
    sim = Simulator(dp=1)
    with sim.mesh.activate(), sim.mesh.device:
        counts = torch.empty(3, dtype=torch.int64)
        torch.repeat_interleave(counts + 1, output_size=6)
        torch._assert_async(torch.empty(()))
        torch.nn.functional.embedding(counts, torch.empty(3, 2))
    calls = sim.workload()._graph.calls
    safe = {op.name.split(".")[1]: kernels.can_time(op.name, calls[op]) for op in calls}
    assert safe == {
        "add": True,
        "embedding": True,
        "repeat_interleave": False,
        "_assert_async": False,
    }


def test_bad_input_is_refused(pair):
    with pytest.raises(amonarch.UsageError, match="real workers"):
        Hardware.measure(Simulator(dp=2).mesh)
    with pytest.raises(TypeError, match=r"workload\(\)"):
        Hardware.measure(pair, Simulator(dp=2))
    with pytest.raises(ValueError, match="positive"):
        Hardware.measure(pair, rounds=0)


def gpt_step(mesh, config, rows):
    with mesh.activate(), mesh.device:
        model = GPT(config)
        batch = torch.randint(config.vocabulary, (rows, config.context + 1))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        with torch.autocast(mesh.device.type, torch.bfloat16):
            loss = next_token_loss(model(batch[:, :-1]), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def compare_a_step(mesh, config, rows, real_peak):
    """Prints the real figures beside the simulated ones, and gives both peaks."""
    sim, steps, times = Simulator(device=mesh.device.type), 5, []
    step = gpt_step(sim.mesh, config, rows)
    amonarch.ready([step(), step()]).result()
    before = sim.workload()
    amonarch.ready([step() for _ in range(steps)]).result()
    after = sim.workload()

    step = gpt_step(mesh, config, rows)
    for _ in range(4):
        start = time.perf_counter()
        amonarch.ready([step() for _ in range(steps)]).result()
        times.append((time.perf_counter() - start) / steps)
    with mesh.activate():
        peak = amonarch.remote(real_peak).call_on_shard_and_fetch().result()
    print(f"\nreal: {1e3 * statistics.median(times[1:]):.1f} ms, {peak / 2**20:.0f} MiB")

    profiles = {"measured": Hardware.measure(mesh), "with its ops": Hardware.measure(mesh, after)}
    for name, hardware in {"h100": "h100", "a100": "a100", **profiles}.items():
        report = after.report(hardware)
        seconds = (report.time - before.report(hardware).time) / steps
        print(f"{name}: {1e3 * seconds:.1f} ms, {report.peak_memory / 2**20:.0f} MiB")
    print(hardware)
    timed = {op for cost in hardware.op_costs.values() for op in cost.samples}
    wanted = {*measuring._common_calls(mesh.device.type), *after._graph.calls}
    print("not timed:", sorted({op.name for op in wanted - timed}))
    assert {op.name for op in after._graph.calls if op.flops} <= {op.name for op in timed}
    return report.peak_memory, peak


@pytest.mark.gpu
@pytest.mark.timeout(540)
@pytest.mark.skipif(rig.ACTIVE, reason="it times kernels, for minutes")
def test_a_simulated_gpt_step_beside_a_real_gpu(capsys):
    config = Config(vocabulary=32768, context=1024, width=1024, heads=16, layers=12)
    with amonarch.local_mesh(gpu=1, device="cuda") as mesh, capsys.disabled():
        simulated, real = compare_a_step(mesh, config, 8, torch.cuda.max_memory_allocated)
    assert simulated == pytest.approx(real, rel=0.1)  # cuBLAS and other kernels hold workspaces
