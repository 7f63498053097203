"""Optimizers, schedulers and clipping, against local torch."""

import copy
import inspect

import pytest
import torch
from support import Gate
from torch import nn
from torch.optim import lr_scheduler
from twins import assert_matches_local, gradients

import amonarch

KINDS = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type)
    and issubclass(kind, torch.optim.Optimizer)
    and kind not in (torch.optim.Optimizer, torch.optim.SparseAdam)
]
SETUPS = [
    pytest.param(kind, {option: True} if option else {}, id=f"{kind.__name__}-{option}")
    for kind in KINDS
    for option in ("", "foreach", "fused")
    if not option or option in inspect.signature(kind).parameters
]


def network(bias=True):
    return nn.Sequential(nn.Linear(4, 5, bias), nn.Tanh(), nn.Linear(5, 2, bias))


def step(model, optimizer, x):
    def closure():
        optimizer.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        return loss

    return optimizer.step(closure)


@pytest.mark.parametrize(("kind", "options"), SETUPS)
@pytest.mark.parametrize("active", [True, False])
def test_optimizer(one, kind, options, active):
    if "momentum" in inspect.signature(kind).parameters:
        options = {**options, "momentum": 0.9}
    if kind is torch.optim.LBFGS:
        options = {"max_iter": 2}
    if options.get("fused"):
        local = torch.zeros(1, device=one.device)
        local.grad = local.clone()
        try:
            kind([local], **options).step()
        except RuntimeError as refusal:  # as of Adagrad on CUDA, in torch 2.11
            pytest.skip(f"plain torch has no such kernel: {refusal}")

    def train(model, x):
        optimizer = kind(model.parameters(), lr=0.05, **options)
        for _ in range(4):
            step(model, optimizer, x)
        return model.state_dict()

    model = network(bias=kind.__name__ != "Muon")
    assert_matches_local(one, train, model, torch.randn(6, 4), active=active)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("active", [True, False])
def test_adamw_makes_no_round_trip(pair, tmp_path, options, active):
    def train(model, x):
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        for _ in range(3):
            step(model, optimizer, x)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return model.state_dict()

    model, x = network(), torch.randn(6, 4)
    expected = train(copy.deepcopy(model), x)
    # A round trip would wait behind the gate for ever.
    with Gate(tmp_path) as gate, (pair if active else amonarch.no_mesh).activate():
        state = train(amonarch.distribute(model, pair), gate.hold(amonarch.distribute(x, pair)))
    torch.testing.assert_close(amonarch.inspect(state), expected)


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (1 + epoch)),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4),
    "cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=6),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("make_rate", [float, torch.tensor])
def test_scheduler(one, name, make_rate):
    def train(model, x):
        optimizer = torch.optim.AdamW(model.parameters(), lr=make_rate(0.1))
        scheduler = SCHEDULERS[name](optimizer)
        for _ in range(5):
            loss = step(model, optimizer, x).detach()
            scheduler.step(*[loss] * (name == "plateau"))
        return model.state_dict(), scheduler.get_last_lr()

    assert_matches_local(one, train, network(), torch.randn(6, 4))


@pytest.mark.parametrize("foreach", [None, True, False])
@pytest.mark.parametrize("norm", [2.0, float("inf")])
def test_clipping(pair, foreach, norm):
    def clip(model, x):
        model(x).square().sum().backward()
        total = nn.utils.clip_grad_norm_(model.parameters(), 0.5, norm, True, foreach)
        nn.utils.clip_grad_value_(model.parameters(), 0.1, foreach)
        return total, gradients(model)

    assert_matches_local(pair, clip, network(), torch.randn(6, 4), active=False)


@pytest.mark.parametrize("fused", [False, True])
def test_gradient_scaler(one, fused):
    def train(model, x):
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for factor in (1.0, float("inf"), 1.0, 1.0):
            optimizer.zero_grad()
            scaler.scale(model(x).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.state_dict(), scaler.get_scale()

    assert_matches_local(one, train, network(), torch.randn(6, 4))


@pytest.mark.parametrize("active", [True, False])
def test_state_survives_a_trip_to_the_controller(one, active):
    def train(model, x):
        first, second = (torch.optim.AdamW(model.parameters(), lr=0.1) for _ in range(2))
        step(model, first, x)
        state = copy.deepcopy(first.state_dict())
        if isinstance(x, amonarch.Tensor):
            state = amonarch.distribute(amonarch.inspect(state), one)
        second.load_state_dict(state)
        step(model, second, x)
        return model.state_dict()

    assert_matches_local(one, train, network(), torch.randn(6, 4), active=active)


def test_weight_averaging(one):
    def train(model, x):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        average = torch.optim.swa_utils.AveragedModel(model)
        for _ in range(3):
            step(model, optimizer, x)
            average.update_parameters(model)
        return average.state_dict()

    assert_matches_local(one, train, network(), torch.randn(6, 4))


@pytest.mark.parametrize("with_closure", [False, True])
def test_a_step_that_would_make_copies_drift_is_refused(pair, with_closure):
    model = amonarch.distribute(nn.Linear(2, 1), pair)
    before = amonarch.fetch(model.state_dict()).result()
    rows = amonarch.distribute(torch.randn(4, 2), pair, {"dp": 0})

    def step(model, average=False):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def backward():
            optimizer.zero_grad()
            model(rows).square().sum().backward()
            if average:
                amonarch.reduce_([p.grad for p in model.parameters()], "dp", "avg")

        optimizer.step(backward if with_closure else backward())

    for copies in (model, copy.deepcopy(model)):
        with pytest.raises(amonarch.UsageError, match=r"shard\(.*reduce_\(.*local\("):
            step(copies)
    torch.testing.assert_close(amonarch.fetch(model.state_dict()).result(), before)
    step(model, average=True)
    assert model.weight.sharding == {}
    amonarch.local(model)
    for _ in range(2):  # local SGD, which averages the parameters now and then
        step(model)
        assert not torch.equal(*amonarch.fetch_all(model.weight).result())
        with torch.no_grad():
            amonarch.reduce_(list(model.parameters()), "dp", "avg")
