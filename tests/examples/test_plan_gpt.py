"""The planner's program trains as local torch does, and its command line ranks plans."""

import json
import math

import plan_gpt
import pytest
import torch
import torch.nn.functional as F
from plan_gpt import Job, Plan
from sharded_gpt import SPLIT, Model
from sharded_training import Trainer
from torch.testing import assert_close

import amonarch

TINY = {"layers": 4, "hidden": 16, "heads": 4, "seq": 6, "vocabulary": 200}
SMALL = "--hardware a100 --layers 2 --hidden 1024 --heads 16 --seq 1024 --batch 8 --micro-batch 2"


def gathered(trainer, buffer):
    """Each part's whole weights, from the shards in the stages' `buffer`."""
    parts = []
    for stage in trainer.stages:
        shards = [
            amonarch.inspect(getattr(stage, buffer), tp=at) for at in range(stage.mesh.size("tp"))
        ]
        for part in range(len(stage.places)):
            views = [stage.views(shard, part) for shard in shards]
            parts.append(
                {
                    name: torch.cat([each[name] for each in views], SPLIT[name])
                    if name in SPLIT
                    else views[0][name].clone()
                    for name in views[0]
                }
            )
    return parts


def local_parts(trainer):
    parts = gathered(trainer, "master")
    parts[-1]["words"] = parts[0]["words"]
    weights = dict.fromkeys(w.requires_grad_() for part in parts for w in part.values())
    return parts, list(weights)


def local_loss(model, parts, batch):
    """The usual GPT, with sequences first and torch's own attention and loss."""
    (embedding, *blocks, head), size = parts, (model.hidden,)
    x = embedding["words"][batch[:, :-1]] + embedding["positions"]
    for w in blocks:
        h = F.linear(F.layer_norm(x, size, w["norm"], w["norm_bias"]), w["qkv"], w["qkv_bias"])
        q, k, v = h.unflatten(-1, (model.heads, 3, -1)).permute(3, 0, 2, 1, 4)
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + F.linear(h, w["mix"], w["mix_bias"])
        h = F.layer_norm(x, size, w["second_norm"], w["second_norm_bias"])
        h = F.gelu(F.linear(h, w["up"], w["up_bias"]), approximate="tanh")
        x = x + F.linear(h, w["down"], w["down_bias"])
    logits = F.linear(F.layer_norm(x, size, head["norm"], head["norm_bias"]), head["words"])
    return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def arranged(mesh, plan):
    return mesh.flatten("all").split(all=Plan._fields, pp=plan.pp, dp=plan.dp)


@pytest.mark.parametrize("plan", [Plan(2, 1, 2), Plan(1, 2, 2), Plan(4, 1, 1)], ids=str)
def test_training_matches_local_torch(mesh, plan):
    model = Model(**TINY, dropout=0, dtype=torch.float32)
    trainer = Trainer(model, arranged(mesh, plan), micro_batch=2)
    parts, weights = local_parts(trainer)
    optimizer = torch.optim.Adam(weights, 1e-3)
    for batch in torch.randint(model.vocabulary, (3, 12, model.seq + 1)):
        optimizer.zero_grad()
        (expected := local_loss(model, parts, batch)).backward()
        assert_close(amonarch.inspect(trainer.forward_backward(batch)), expected.detach())
        grads = [{name: w.grad for name, w in part.items()} for part in parts]
        assert_close(gathered(trainer, "flat_grad"), grads)
        optimizer.step()
        for stage in trainer.stages:
            stage.update()


def test_mixed_precision_learns_a_batch(mesh):
    model = Model(**TINY)
    trainer = Trainer(model, arranged(mesh, Plan(2, 1, 2)), micro_batch=2, lr=1e-2)
    batch = torch.randint(model.vocabulary, (4, model.seq + 1))
    expected = local_loss(model, local_parts(trainer)[0], batch).item()
    losses = amonarch.inspect([trainer.step(batch) for _ in range(12)])
    assert losses[0].item() == pytest.approx(expected, rel=0.01)
    assert losses[-1] < 0.75 * losses[0]
    assert trainer.stages[0].flat.dtype == torch.bfloat16


@pytest.mark.needs_values("it divides by a gradient's length")
def test_backward_draws_the_dropout_masks_of_its_forward(mesh):
    """Or the gradient would not be the slope of the loss."""
    model = Model(**TINY, dropout=0.5, dtype=torch.float64)
    trainer = Trainer(model, arranged(mesh, Plan(2, 1, 2)), micro_batch=2)
    batch, first = torch.randint(model.vocabulary, (4, model.seq + 1)), trainer.stages[0]

    def loss():
        torch.manual_seed(1)
        return amonarch.inspect(trainer.forward_backward(batch)).item()

    before = loss()
    slope = first.views(first.flat_grad, 0)["positions"].clone()
    length = amonarch.inspect(slope).norm().item()
    first.views(first.flat, 0)["positions"].add_(slope, alpha=1e-3 / length)
    assert (loss() - before) / 1e-3 == pytest.approx(length, rel=0.02)


def last_line(capsys, arguments):
    plan_gpt.main(arguments.split())
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_ranked_plans_have_the_figures_of_each_plan_alone(capsys):
    ranked = last_line(capsys, f"{SMALL} --gpus 2")
    plans = ranked.pop("plans")
    assert {(p["tp"], p["dp"], p["pp"]) for p in plans} == {(2, 1, 1), (1, 2, 1), (1, 1, 2)}
    assert plans == sorted(plans, key=lambda p: p["step_ms"]) and ranked == plans[0]
    alone = last_line(capsys, f"{SMALL} --tp 1 --dp 2 --pp 1")
    assert alone in plans
    weights = 2 * 12 * 1024**2 + 50_304 * 1024
    assert alone["peak_gb"] > 16 * weights / 1e9
    assert alone["step_ms"] > 1e3 * 6 * weights * 4 * 1024 / 312e12


def test_plans_that_do_not_fit_are_left_out():
    job, a100 = Job(Model(2, 1024, 16, 1024), 8, 2), amonarch.Hardware.preset("a100")
    whole = plan_gpt.simulate(job, Plan(1, 2, 1), a100)[0].peak_memory
    ranked = plan_gpt.rank_plans(job, 2, a100.replace(memory=whole - 1))
    assert ranked and all(figures["dp"] == 1 for figures in ranked)
    with pytest.raises(SystemExit, match="no plan fits; use more --gpus"):
        plan_gpt.rank_plans(job, 2, a100.replace(memory=1e8))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--tp 3", "16 heads do not divide over --tp 3"),
        ("--pp 4", "2 layers do not divide over --pp 4"),
        ("--dp 8", "make it a multiple of 16"),
        ("--dp 0", "must be a positive integer"),
        ("--gpus 4 --tp 2", "give either it or them"),
        ("--gpus 7", "no plan divides"),
        ("--heads 5", "does not divide into 5 heads"),
        ("--hardware tpu", "unknown hardware 'tpu'"),
    ],
)
def test_impossible_arguments_are_explained(capsys, arguments, complaint):
    with pytest.raises(SystemExit) as caught:
        plan_gpt.main(f"{SMALL} {arguments}".split())
    assert caught.value.code and complaint in f"{caught.value}{capsys.readouterr().err}"


# What the presets add to a roofline and a ring


def time_of(hardware, program, **dims):
    sim = amonarch.Simulator(dims, hardware=hardware)
    with sim.mesh.activate():
        program(sim.mesh)
    return sim.report()


@pytest.mark.parametrize(
    ("ops", "seconds"),
    [("sss", 3 + 0.25), ("Lsss", 1 + 10.75), ("sssL", 4 + 10), ("L" + "s" * 20, 21.25)],
)
def test_a_host_launches_ahead_of_its_device(ops, seconds):
    def program(mesh):
        x = torch.empty(4, device="cuda")
        for op in ops:
            x = (x.sin() if op == "s" else x.log()).view(4)

    hardware = amonarch.Hardware(dispatch_overhead=1, op_costs={"sin": 0.25, "log": 10})
    report = time_of(hardware, program)
    assert report.time == pytest.approx(seconds)
    assert report.ranks[0].busy == pytest.approx(0.25 * ops.count("s") + 10 * ops.count("L"))


def test_a_host_loses_its_lead_at_a_receive():
    def program(mesh):
        with mesh.slice(pp=0).activate():
            x = torch.empty(4, device="cuda").log()
        x.to_mesh(mesh.slice(pp=1)).sin().sin()

    hardware = amonarch.Hardware(dispatch_overhead=1, op_costs={"log": 10})
    assert time_of(hardware, program, pp=2).time == pytest.approx(1 + 10 + 2)


def test_a_collective_also_goes_through_its_own_buffer():
    def program(mesh):
        torch.empty(100, device="cuda").reduce("dp")

    hardware = amonarch.Hardware(link_bandwidth=100, collective_bandwidth=200)
    assert math.isclose(time_of(hardware, program, dp=4).time, 1.5 * 400 / 100 + 400 / 200)
