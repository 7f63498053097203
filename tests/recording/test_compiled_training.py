import contextlib
import copy
import math

import pytest
import torch
from support import assert_same
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler

import amonarch
from amonarch import compile, distribute, inspect


class Run:
    """A data-parallel training loop, whose step is compiled if there are `options`."""

    def __init__(self, mesh, make_optimizer, options=None, inside=False):
        torch.manual_seed(0)
        layers = [nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1)]
        self.mesh, self.model = mesh, distribute(nn.Sequential(*layers), mesh)
        self.optimizer = make_optimizer(self.model.parameters())
        self.bodies, self.inside = [], inside
        self.call = self.body if options is None else compile(self.body, **options)

    def body(self, x):
        self.bodies.append(None)
        self.optimizer.zero_grad()
        with self.mesh.vary_rng("dp"):
            loss = self.model(x).square().mean()
        loss.backward()
        amonarch.reduce_([p.grad for p in self.model.parameters()], "dp", "avg")
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        return loss.detach()

    def steps(self, count, scheduler=None):
        losses = []
        for _ in range(count):
            x = distribute(torch.randn(8, 4), self.mesh, {"dp": 0})
            with self.mesh.activate() if self.inside else contextlib.nullcontext():
                losses.append(self.call(x))
            if scheduler:
                scheduler.step()
        return inspect((losses, dict(self.model.state_dict())), dp=1)


def fused(parameters):
    return AdamW(parameters, lr=0.01, fused=True)


def warming_up(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: max(0, step - 2) / 20 * 0.97**step)


CASES = {
    "fused AdamW": (fused, warming_up, 3),
    "default AdamW": (AdamW, warming_up, 3),
    "local tensor lr": (lambda p: AdamW(p, lr=torch.tensor(0.01), fused=True), warming_up, 3),
    "SGD": (lambda p: SGD(p, lr=0.1, momentum=0.9, weight_decay=0.1), warming_up, 3),
    "foreach SGD": (lambda p: SGD(p, lr=0.1, momentum=0.9, foreach=True), warming_up, 3),
    "cycling betas": (fused, lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=51), 4),
}


@pytest.mark.parametrize("inside", [False, True], ids=["outside activate", "inside activate"])
@pytest.mark.parametrize("case", CASES)
def test_fifty_compiled_steps_with_a_scheduler_equal_eager_ones(pair, case, inside):
    make_optimizer, make_scheduler, bodies = CASES[case]
    outcomes = []
    for options in (None, {"warmup": 1}):
        run = Run(pair, make_optimizer, options, inside)
        outcomes.append(run.steps(50, make_scheduler(run.optimizer)))
    assert_same(*outcomes)
    assert len(run.bodies) == bodies


def change_lr(run):
    run.optimizer.param_groups[0]["lr"] = 0.5


def rebind_data(run):
    run.model[0].weight.data = run.model[0].weight.data * 0.5


def reload_optimizer(run):
    state = copy.deepcopy(run.optimizer.state_dict())
    state["state"][0]["exp_avg"] += 1
    run.optimizer.load_state_dict(state)


def replace_buffer(run):
    run.model[1].running_var = run.model[1].running_var + 1


def change_decay(run):
    run.optimizer.param_groups[0]["weight_decay"] = 0.9


@pytest.mark.parametrize(
    ("change", "recordings"),
    [
        (change_lr, 0),
        (lambda run: run.body(distribute(torch.ones(4, 4), run.mesh)), 1),
        (rebind_data, 1),
        (reload_optimizer, 1),
        (replace_buffer, 1),
        (change_decay, 1),
        (lambda run: run.model[1].eval(), 1),
        (lambda run: run.model[3].bias.requires_grad_(False), 1),
    ],
)
def test_a_change_between_steps_takes_effect(pair, change, recordings):
    outcomes = []
    for options in (None, {"warmup": 1, "verify": False}):
        run = Run(pair, fused, options)
        run.steps(4)
        change(run)
        outcomes.append(run.steps(4))
    assert_same(*outcomes)
    assert len(run.bodies) == 2 + recordings


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("make_optimizer", [fused, lambda p: SGD(p, lr=0.1, momentum=0.9), AdamW])
def test_a_step_that_makes_the_optimizers_state_runs_eagerly(pair, make_optimizer, inside):
    outcomes = []
    for options in (None, {}):
        run = Run(pair, make_optimizer, options, inside)
        frozen = run.model[0].weight.requires_grad_(False)
        run.steps(5)
        bodies = len(run.bodies)
        frozen.requires_grad_()
        outcomes.append(run.steps(4))
    assert_same(*outcomes)
    assert bodies == 3 and "2 recordings" in repr(run.call)


@pytest.mark.parametrize("effect", ["iterator", "local tensor"])
def test_a_first_step_that_cannot_be_undone_is_refused(pair, effect):
    eager = Run(pair, AdamW).steps(3)[1]
    run, numbers, total = Run(pair, AdamW), iter(range(9)), torch.zeros(2)
    before = (lambda: next(numbers)) if effect == "iterator" else (lambda: total.add_(1))
    run.call = compile(lambda x: (before(), run.body(x))[1])
    with torch.random.fork_rng(), pytest.raises(amonarch.UsageError, match="warmup=1"):
        run.steps(1)
    run.call = run.body
    assert_same(run.steps(3)[1], eager)


def test_a_scheduler_or_a_new_setting_inside_is_refused(pair):
    run = Run(pair, fused)
    scheduler = lr_scheduler.StepLR(run.optimizer, step_size=1000)
    run.steps(1)
    x = distribute(torch.ones(4, 4), pair)
    with pytest.raises(amonarch.UsageError, match=r"scheduler.*after each call"):
        compile(lambda x: (run.body(x), scheduler.step()))(x)
    with pytest.raises(amonarch.UsageError, match=r"settings.*after each call"):
        compile(lambda x: (change_lr(run), run.body(x)))(x)
    assert scheduler.last_epoch == 0


def test_a_learning_rate_that_escapes_tracing_still_takes_effect(pair):
    class RootSGD(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.sub_(p.grad, alpha=math.sqrt(self.param_groups[0]["lr"]))

    outcomes = []
    for options in (None, {"warmup": 1, "verify": False}):
        run = Run(pair, lambda p: RootSGD(p, {"lr": 0.01}), options)
        outcomes.append(run.steps(6, lr_scheduler.ExponentialLR(run.optimizer, 0.5)))
    torch.testing.assert_close(*outcomes)


def test_gradients_accumulate_across_replays_or_it_is_an_error(pair):
    weight, x = distribute((torch.ones(2, requires_grad=True), torch.arange(2.0)), pair)
    accumulate = compile(lambda x: (weight * x).sum().backward(), warmup=1, verify=False)
    for _ in range(5):
        accumulate(x)
    assert inspect(weight.grad).tolist() == [0, 5]
    weight.grad = None
    accumulate(x)
    with pytest.raises(amonarch.Dropped, match="left by another way"):
        inspect(weight.grad)
    with pytest.raises(amonarch.Dropped):
        accumulate(x)


def both_ways(mesh, program):
    """`program(wrap, weight, optimizer)` must leave the same weight, compiled or not."""
    outcomes = []
    for wrap in (lambda fn: fn, compile):
        weight = distribute(torch.ones(2, requires_grad=True), mesh)
        program(wrap, weight, SGD([weight], lr=0.5))
        outcomes.append(inspect(weight))
    assert_same(*outcomes)


@pytest.mark.parametrize(
    "set_to_none", [[False] * 6, [True] * 6, [False, False, False, True, False]]
)
def test_compiled_parts_of_an_eager_step_see_its_gradients(one, set_to_none):
    def program(wrap, weight, optimizer):
        evaluate, update = wrap(lambda: weight.detach() * 2), wrap(lambda: optimizer.step())
        evaluate()
        for step, to_none in enumerate(set_to_none):
            optimizer.zero_grad(to_none)
            (weight * step).sum().backward()
            evaluate()
            update()

    both_ways(one, program)


def test_the_body_may_read_and_compare_the_learning_rate(one):
    def program(wrap, weight, optimizer):
        @wrap
        @torch.no_grad()
        def decay():
            weight.mul_(1 - min(optimizer.param_groups[0]["lr"], 0.25))

        for step in range(8):
            optimizer.param_groups[0]["lr"] = step / 16
            decay()

    both_ways(one, program)


def test_an_optimizer_that_counts_in_its_groups_is_refused(one):
    class Counting(SGD):
        def step(self):
            self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1

    optimizer = Counting([distribute(torch.ones(1, requires_grad=True), one)])
    with pytest.raises(amonarch.UsageError, match="settings were changed"):
        compile(lambda: optimizer.step())()


def test_a_replay_leaves_a_module_in_the_mode_that_the_body_does(one):
    model, x = distribute((nn.Dropout(), torch.ones(4)), one)
    evaluate = compile(lambda: model.eval()(x) + 0)
    for _ in range(5):
        model.train()
        assert inspect(evaluate()).sum() == 4 and not model.training
