"""Optimizers, libraries, the simulator and a restart, on split data."""

import copy
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from random_programs import global_programs
from support import pids_of
from torch import nn

import amonarch
from amonarch import fetch, shard
from amonarch.sharding.ops.mirrors import Source


def assert_as_local(mesh, program, model, *batch, **splits):
    expected = program(copy.deepcopy(model), *batch)
    model, batch = shard(model, mesh, **splits), shard(batch, mesh, dp=0)
    with mesh.activate():
        result = program(model, *batch)
    torch.testing.assert_close(fetch(result).result(), expected, rtol=1e-4, atol=1e-4)
    return expected


def test_every_dense_optimizer(mesh):
    kinds = set(torch.optim.Optimizer.__subclasses__()) | {torch.optim.AdamW}
    others = torch.optim.SparseAdam, getattr(torch.optim, "Muon", None)  # which rounds to bfloat16

    def train(model, x):
        for kind in sorted(kinds.difference(others), key=str):
            if kind.__module__.startswith("torch.optim"):
                limit = {"max_iter": 2} if kind is torch.optim.LBFGS else {}
                optimizer = kind(model.parameters(), lr=0.01, **limit)

                def closure():
                    model.zero_grad()
                    loss = model(x).sin().square().mean()
                    loss.backward()
                    return loss

                optimizer.step(closure)
                optimizer.step(closure)
        return dict(model.state_dict())

    assert_as_local(mesh, train, nn.Linear(4, 5, bias=False), torch.randn(7, 4), tp=0)


@pytest.mark.parametrize("foreach", [True, False])
def test_clipping_sees_the_whole_gradient(mesh, foreach):
    def clip(model, x):
        model(x).square().sum().backward()
        parameters = list(model.parameters())
        norms = [
            nn.utils.clip_grad_norm_(parameters, 1, kind, error_if_nonfinite=True, foreach=foreach)
            for kind in (torch.inf, 2, 1)
        ]
        nn.utils.clip_grad_value_(parameters, 0.05, foreach=foreach)
        return norms, [parameter.grad for parameter in parameters]

    assert_as_local(mesh, clip, nn.Linear(4, 5), torch.randn(7, 4), tp=0)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.needs_values("it divides by a count that the device keeps")
def test_batch_norm_with_ranks_that_have_one_row_or_none(mesh, rows):
    def train(model, x):
        (y := model(x)).sin().sum().backward()
        return y, model.weight.grad, dict(model.state_dict())

    model, x = nn.SyncBatchNorm(3, momentum=None), torch.randn(rows, 3, 2) + 5
    assert_as_local(mesh.flatten("dp"), train, model, x)


def test_all_ranks_skip_the_step_in_which_one_overflows(mesh):
    def train(model, x):
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler(x.device.type, growth_interval=2)
        for step in range(3):
            y = x.clone()
            y[6, 0] = torch.inf if step == 1 else 0
            scaler.scale(model(y).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return dict(model.state_dict()), scaler.get_scale()

    assert assert_as_local(mesh, train, nn.Linear(4, 5), torch.randn(7, 4), tp=0)[1] == 2.0**15


def test_metrics_see_every_row(pair):
    metrics = pytest.importorskip("torchmetrics")

    def measure(_, scores, labels):
        kinds = metrics.Accuracy, metrics.ConfusionMatrix
        made = (kind(task="multiclass", num_classes=3) for kind in kinds)
        return [each.to(scores.device)(scores, labels) for each in made]

    assert_as_local(pair, measure, [], torch.randn(11, 3), torch.arange(11) % 3)


def test_metrics_keep_their_state_over_batches(pair):
    metrics = pytest.importorskip("torchmetrics")

    def measure(kinds, scores, labels):
        kinds.update(scores[:5], labels[:5])
        return kinds(scores[5:], labels[5:]), kinds.compute()

    options = {"task": "multiclass", "num_classes": 3}
    kinds = metrics.MetricCollection([metrics.AUROC(**options), metrics.F1Score(**options)])
    assert_as_local(pair, measure, kinds, torch.randn(12, 3), torch.arange(12) % 3)


@pytest.mark.needs_values("the device says when to stop")
def test_generation_with_rows_that_end_at_different_steps(pair):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    tokens, mask = torch.randint(1, 9, (5, 4)), torch.ones(5, 4, dtype=torch.int64)
    mask[1, :2] = 0
    options = {"max_new_tokens": 3, "pad_token_id": 0}
    end = model.generate(tokens, attention_mask=mask, **options)[4, 4].item()

    def generate(model, tokens, mask):
        positions = torch.tensor([[0, 1, 0, 1]] * 5, device=tokens.device)
        packed = model(tokens, position_ids=positions, use_cache=False)
        return model.generate(tokens, attention_mask=mask, eos_token_id=end, **options), packed[0]

    last = assert_as_local(pair, generate, model, tokens, mask)[0][:, -1]
    assert last[4] == 0 and last.any()


def test_the_simulator_runs_global_tensors_on_gpus_that_are_not_there():
    simulator = amonarch.Simulator(dp=8, tp=2, hardware="h100")
    mesh = simulator.mesh
    model = shard(nn.Linear(64, 128), mesh, tp=0)
    x, labels = shard((torch.ones(1025, 64), torch.zeros(1025, dtype=torch.int64)), mesh, dp=0)
    with mesh.activate(), mesh.traffic() as traffic:
        with torch.autocast("cuda", torch.bfloat16):
            scores = model(x)
        F.cross_entropy(scores.float(), labels).backward()
    assert (scores.shape, scores.dtype, scores.is_cuda) == ((1025, 128), torch.bfloat16, True)
    assert model.weight.grad.sharding == {"tp": 0}
    assert {entry.kind for entry in traffic} == {"all_reduce"}
    x[3].zero_()
    assert simulator.report().time > 0


def test_overwriting_a_global_tensor_mends_it_and_its_views_after_a_restart():
    x = torch.randn(5, 4)
    with amonarch.local_mesh(dp=2, device="cpu") as mesh:
        split = shard(x, mesh, dp=0)
        row, total = split[3], split.sum(0)
        os.kill(pids_of(mesh)[1], signal.SIGKILL)
        with pytest.raises(amonarch.WorkerLost):
            fetch(split).result()
        mesh.restart().result()
        for lost in (split, row + 1, total.exp()):
            with pytest.raises(amonarch.AmonarchError, match=r"(?i)lost"):
                fetch(lost).result()
        split.copy_(shard(x * 2, mesh, dp=0))
        total.copy_(x[0])
        torch.testing.assert_close(fetch((split, row, total)).result(), (x * 2, x[3] * 2, x[0]))


@pytest.mark.filterwarnings("ignore:Tensor.mT")
def test_random_programs_agree_with_one_device(mesh, monkeypatch):
    for seed in range(3):
        global_programs.check(mesh, seed)
    monkeypatch.setattr(Source, "outdate", lambda self: None)
    with pytest.raises(AssertionError, match="not equal"):
        for seed in range(20):
            global_programs.check(mesh, seed, ["eager"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Tensor.mT")
@pytest.mark.parametrize("seed", range(20, 50))
def test_more_random_programs(mesh, seed):
    global_programs.check(mesh if seed % 2 else mesh.flatten("dp").slice(dp=slice(3)), seed)
