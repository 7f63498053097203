"""`compile(module)`, against the same program in local torch."""

import contextlib
import copy
import functools
import inspect as signatures
import random

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import amonarch
from amonarch import compile, distribute

bodies = []
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 4)
        self.drop = nn.Dropout(0.0)

    def forward(self, x, scale=1.0):
        bodies.append(None)
        return x + scale * self.down(self.drop(self.norm(self.up(x)).tanh()))


class Net(nn.Module):
    def __init__(self, recompute=None):
        super().__init__()
        self.blocks, self.recompute = nn.ModuleList(Block() for _ in range(3)), recompute

    def forward(self, x):
        for block in self.blocks:
            if self.recompute is None:
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.recompute)
        return x


class Wrapping(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(4, 4), function

    def forward(self, *args):
        return self.function(self, *args)


def batch(step):
    with amonarch.no_mesh.activate():
        return torch.randn(4, 4, generator=torch.Generator().manual_seed(step))


def each_block(model):
    for at, block in enumerate(model.blocks):
        model.blocks[at] = compile(block)
    return model


def compare(mesh, make, program, wrap=compile, steps=4, tolerance=1e-4, **parallel):
    """`program(model, x)` runs at each step, and gives what is compared beside the gradients.

    Returns how many times the blocks' bodies ran on the mesh.
    """
    torch.manual_seed(0)
    local, outcomes = make(), []
    remote = wrap(amonarch.parallelize(copy.deepcopy(local), mesh, **parallel))
    for model in (local, remote):
        bodies.clear()
        optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
        for step in range(steps):
            x = batch(step) if model is local else amonarch.shard(batch(step), mesh, dp=0)
            optimizer.zero_grad()
            seen.append((program(model, x.requires_grad_()), x.grad))
            optimizer.step()
        outcomes.append((seen, model.state_dict(), [p.grad for p in model.parameters()]))
    torch.testing.assert_close(
        amonarch.fetch(outcomes[1]).result(), outcomes[0], rtol=tolerance, atol=tolerance
    )
    return len(bodies)


def train(model, x):
    loss = model(x).square().mean()
    loss.backward()
    return loss.detach()


def twice_before_backward(model, x):
    first, second = model(x), model(x.sin())
    (first * model(second)).mean().backward()


def backward_twice(model, x):
    y = model(x)
    y.mean().backward(retain_graph=True)
    y.square().mean().backward()


def with_evaluation(model, x):
    y = model(x)
    with torch.no_grad():
        evaluated = model.eval()(x)
    assert not evaluated.requires_grad
    model.train()
    y.square().mean().backward()
    return evaluated


def by_autograd_grad(model, x):
    return torch.autograd.grad(model(x).square().mean(), [x, *model.parameters()])


def in_a_checkpoint(model, x, reentrant=False):
    checkpoint(model, x, use_reentrant=reentrant).square().mean().backward()


def in_a_reentrant_checkpoint(model, x):
    in_a_checkpoint(model, x, reentrant=True)


def offloaded(model, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        y = model(x)
    y.square().mean().backward()


@pytest.mark.parametrize(
    "program",
    [
        *(train, twice_before_backward, backward_twice, with_evaluation, by_autograd_grad),
        *(in_a_checkpoint, in_a_reentrant_checkpoint, offloaded),
    ],
)
@pytest.mark.parametrize("parallel", [{}, slow({"fsdp": "dp"})], ids=["copies", "fsdp"])
def test_a_loop_equals_local_torch_and_stops_running_the_body(pair, program, parallel):
    assert compare(pair, Block, program, steps=6, **parallel) <= 4


@pytest.mark.parametrize(
    ("wrap", "recompute", "parallel"),
    [
        (each_block, False, {"fsdp": "dp"}),
        (compile, None, {"fsdp": "dp"}),
        *(
            slow(wrap, recompute, parallel)
            for wrap in (compile, each_block)
            for recompute in (None, False, True)
            for parallel in ({}, {"fsdp": "dp"}, {"fsdp": "dp", "keep_gathered": True})
        ),
        slow(each_block, None, {"tp": "dp", "plan": {"*.up": "colwise", "*.down": "rowwise"}}),
    ],
)
def test_a_parallel_model_or_each_of_its_blocks(pair, wrap, recompute, parallel):
    assert compare(pair, lambda: Net(recompute), train, wrap, steps=5, **parallel) <= 12


@pytest.mark.parametrize("recompute", [None, False, True])
@pytest.mark.parametrize("wrap", [compile, each_block])
def test_dropout_draws_what_eager_code_does(one, wrap, recompute):
    outcomes = []
    for wrapper in (lambda model: model, wrap):
        torch.manual_seed(0)
        model = distribute(Net(recompute), one)
        for block in model.blocks:
            block.drop.p = 0.5
        model, x = wrapper(model), distribute(batch(0), one).requires_grad_()
        results = [model(x) for _ in range(4)]
        for result in results:
            result.square().sum().backward()
        outcomes.append(amonarch.inspect((results, x.grad)))
    torch.testing.assert_close(*outcomes)
    assert not torch.equal(*outcomes[1][0][-2:])


def test_autocast(pair):
    def mixed(model, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            y = model(x)
        assert y.dtype is torch.bfloat16 and model(x).dtype is torch.float32
        y.float().sum().backward()

    compare(pair, lambda: nn.Linear(4, 4), mixed, tolerance=0.02)


def test_hooks_run_at_each_call(pair):
    def hooked(model, x):
        kept, collected, counted = {}, [], []
        with contextlib.ExitStack() as hooks:
            for hook in (
                model.register_forward_pre_hook(lambda _, args: counted.append(1)),
                model.up.register_forward_hook(lambda _, args, y: kept.update(up=y)),
                model.down.register_full_backward_hook(lambda _, a, b: collected.append(b[0])),
                model.up.weight.register_hook(lambda grad: grad * 2),
                model.up.bias.register_post_accumulate_grad_hook(lambda _: counted.append(1)),
            ):
                hooks.enter_context(hook)
            for _ in range(4):
                (model(x).mean() + kept["up"].square().mean()).backward()
        return collected, len(counted)

    compare(pair, Block, hooked, steps=1)


def test_tensors_that_it_assigns_or_collects_are_renewed(pair):
    def routing(self, x):
        self.penalty = (y := self.linear(x)).abs().mean()
        return {"y": y.tanh(), "first": y[0], "same": x, "index": y.argmax(1)}

    def program(model, x):
        out = model(x)
        (out["first"].sum() + out["same"].sum() + model.penalty).backward()
        return out["index"], out["y"].detach()

    compare(pair, lambda: Wrapping(routing), program)

    def collecting(model, x):
        seen = []
        with model.up.register_forward_hook(lambda _, args, y: seen.append(y)):
            for _ in range(4):
                model(x)
        sum(seen).mean().backward()

    compare(pair, Block, collecting, steps=1)


@pytest.mark.needs_values("it divides by a count that the device keeps")
def test_a_module_that_a_recording_refuses_runs_eagerly(pair):
    def averaging():
        block = Block()
        block.norm.momentum = None  # so it reads its count of batches
        return block

    def picking(self, x):
        y = self.linear(x)
        return y[y > 0]

    def watching():
        block = Block()
        block.up.register_full_backward_hook(lambda _, a, b: (a[0] / b[0].norm().item(),))
        return block

    def shrinking(self, x):
        self.linear.weight.data = self.linear.weight.data * 0.9
        return self.linear(x)

    def skipping(self, x):
        return self.linear(x) * torch.rand(()).item()

    def seeded(model, x):
        torch.manual_seed(1)
        return train(model, x)

    for make in (averaging, watching):
        compare(pair, make, train)
    for forward in (picking, shrinking, skipping):
        compare(pair, functools.partial(Wrapping, forward), seeded)
    compare(pair, averaging, with_evaluation)


@pytest.mark.parametrize("wrap", [lambda drop: drop, compile])
@pytest.mark.parametrize("hook", [lambda grad: grad.sum().item(), lambda _: len(bodies)])
def test_a_backward_that_runs_eagerly_recomputes_the_draws_of_its_forward(one, wrap, hook):
    drop = wrap(nn.Dropout(0.5))

    def forward(self, x):
        y = checkpoint(drop, x, use_reentrant=False)
        y.register_hook(lambda grad: bodies.append(hook(grad)))
        return y * 1

    model = compile(distribute(Wrapping(forward), one))
    for _ in range(4):
        x = distribute(torch.ones(64), one).requires_grad_()
        (y := model(x)).sum().backward()
        assert torch.equal(x.grad, y)


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("once", [False, True])
def test_a_hook_that_forward_gives_a_parameter_is_registered_as_often_as_eagerly(pair, once, reads):
    def hooking(self, x):
        if not (once and hasattr(self, "is_hooked")):
            self.linear.weight.register_hook(lambda grad: grad / 2)
        if once:
            self.is_hooked = True
        return self.linear(x) * (x.mean().item() if reads else 1)

    compare(pair, functools.partial(Wrapping, hooking), train)


@pytest.mark.parametrize(
    "make", [random.Random, numpy.random.RandomState, numpy.random.default_rng]
)
def test_a_call_that_is_undone_takes_back_its_draws(pair, make):
    def scaling(self, x):
        return self.linear(x) * self.generator.random() * x.mean().item()

    def model():
        module = Wrapping(scaling)
        module.generator = make(0)
        return module

    compare(pair, model, train, steps=2)


def test_what_a_hook_detaches_and_collects_is_replayed(pair):
    def program(model, x):
        norms = []
        with model.up.register_forward_hook(lambda _, args, y: norms.append(y.detach().norm())):
            for n in range(5):
                train(model, x * n)
        return norms

    assert compare(pair, Block, program, steps=1) == 2


class Reversing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, module):
        ctx.module, ctx.sign = module, x.sign()
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.sign * ctx.module.strength, None


def test_backward_sees_python_state_as_it_is_then(pair):
    def program(model, x):
        y = model(x)
        model.strength = getattr(model, "strength", 0) % 2 + 1
        y.sum().backward()

    make = functools.partial(Wrapping, lambda self, x: Reversing.apply(self.linear(x), self))
    compare(pair, make, program, wrap=functools.partial(compile, verify=False), steps=6)


class Cache:
    rows = None


def caching(self, x, cache):
    y = self.linear(x)
    cache.rows = y if cache.rows is None else torch.cat([cache.rows, y])
    return cache.rows.sum()


@pytest.mark.parametrize(
    ("make", "program"),
    [
        (
            lambda: Wrapping(caching),
            lambda m, x: (m(x, cache := Cache()) * m(x, cache)).tanh().backward(),
        ),
        (lambda: nn.Sequential(nn.ReLU(inplace=True), Block()), lambda m, x: train(m, x * 2)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), train),
        (lambda: nn.utils.spectral_norm(nn.Linear(4, 4)), train),
        (lambda: nn.LSTM(4, 4), lambda m, x: m(x, (x[:1] * 0, x[:1] * 0))[0].sum().backward()),
    ],
    ids=["a cache", "writes its argument", "parametrized", "a computed weight", "LSTM"],
)
def test_unusual_modules_are_right(pair, make, program):
    compare(pair, make, program)


@pytest.mark.parametrize("victim", ["weight", "argument", "result"])
def test_a_write_to_what_backward_needs_is_refused(one, victim):
    model = compile(distribute(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), one))
    x = distribute(batch(0), one).requires_grad_() * 1
    y = model(x)
    with torch.no_grad():
        {"weight": model[0].weight, "argument": x, "result": y}[victim].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_wrong_write_in_forward_and_a_second_derivative_are_refused(one):
    x = distribute(batch(0), one).requires_grad_()
    model = compile(distribute(Wrapping(lambda self, x: self.linear(x).exp().mul_(2)), one))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(x).sum().backward()
    with pytest.raises(amonarch.UsageError, match="create_graph"):
        torch.autograd.grad(compile(model.linear)(x).sum(), x, create_graph=True)


def test_tied_weights_under_fsdp(pair):
    def tied():
        layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        layers[2].weight = layers[0].weight
        return layers

    compare(pair, tied, train, fsdp="dp")


def with_hidden_state(self, x):
    hidden = self.linear(x)
    return hidden, hidden.tanh()


def retained(tensor, loss):
    tensor.retain_grad()
    loss.backward()
    return tensor.grad


def hooked(tensor, loss):
    tensor.register_hook((seen := []).append)
    loss.backward()
    return seen[0]


@pytest.mark.parametrize(
    "gradient", [retained, hooked, lambda tensor, loss: torch.autograd.grad(loss, tensor)[0]]
)
def test_the_gradient_of_a_result_is_whole_or_refused(one, gradient):
    model, x = compile(distribute(Wrapping(with_hidden_state), one)), distribute(batch(0), one)
    for at, used in [(0, [0]), (1, [0, 1])]:
        results = model(x)
        found = gradient(results[at], sum(results[i].sum() for i in used))
        assert amonarch.inspect(found).eq(1).all()
    hidden, last = model(x)
    with pytest.raises(amonarch.UsageError, match="hidden state"):
        gradient(hidden, (hidden + last).sum())


def test_batched_gradients_are_refused(one):
    model, x = compile(distribute(nn.Linear(4, 4), one)), distribute(batch(0), one)
    with pytest.raises(amonarch.UsageError, match="batched"):
        torch.autograd.functional.jacobian(model, x, vectorize=True)


def test_a_copy_starts_with_no_gradients(one):
    model = compile(distribute(nn.Linear(4, 4), one))
    model(distribute(batch(0), one)).sum().backward()
    assert model.weight.grad is not None and copy.deepcopy(model).weight.grad is None


def test_it_is_the_same_module_in_all_else(one):
    model = distribute(Block(), one)
    twin = compile(model)
    assert isinstance(twin, Block) and twin.up is model.up and repr(twin) == repr(model)
    assert [*twin.state_dict()] == [*model.state_dict()]
    assert signatures.signature(twin.forward) == signatures.signature(model.forward)
    assert not twin.eval().training and not model.training
    x, other = distribute(batch(0), one), copy.deepcopy(twin)
    assert other.up.weight is not model.up.weight
    bodies.clear()
    results = [call(x) for call in (model, other, compile(torch.no_grad()(lambda x: twin(x))))]
    torch.testing.assert_close(amonarch.inspect(results), [amonarch.inspect(twin(x))] * 3)
    for _ in range(5):
        model(x), other(x)
    assert len(bodies) == 4 + 5 + 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_it(pair, tmp_path):
    lightning = pytest.importorskip("pytorch_lightning")

    class Task(lightning.LightningModule):
        def __init__(self, model, place):
            super().__init__()
            self.model, self.place = model, place

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return self.place(batch)

        def training_step(self, x):
            return self.model(x).square().mean()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    torch.manual_seed(0)
    local = Block()
    remote = compile(amonarch.parallelize(copy.deepcopy(local), pair, fsdp="dp"))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    data = torch.utils.data.DataLoader(torch.cat([batch(step) for step in range(4)]), 4)
    tasks = Task(local, lambda x: x), Task(remote, lambda x: amonarch.shard(x, pair, dp=0))
    for task, device in zip(tasks, ("cpu", pair.device.type), strict=True):
        bodies.clear()
        trainer = lightning.Trainer(
            accelerator=device,  # where it moves the model
            devices=1,
            max_epochs=2,
            gradient_clip_val=0.5,
            default_root_dir=tmp_path,
            **quiet,
        )
        trainer.fit(task, data, data)
    torch.testing.assert_close(amonarch.fetch(remote.state_dict()).result(), local.state_dict())
    assert len(bodies) <= 4


@pytest.mark.cpu_only("on CUDA an index out of range ends the worker")
def test_a_failure_in_forward_reaches_the_gradients_and_no_later_call(one):
    model = compile(distribute(nn.Sequential(nn.Embedding(3, 2), nn.Tanh()), one))
    for index in (0, 1, 2, 0, 7, 1):
        model.zero_grad()
        model(distribute(torch.tensor([index]), one)).sum().backward()
        with pytest.raises(amonarch.RemoteException) if index == 7 else contextlib.nullcontext():
            assert amonarch.inspect(model[0].weight.grad).sum(1).nonzero().item() == index


def test_the_simulator_charges_a_compiled_module_and_adam_as_it_does_eager_ones():
    seconds = []
    for wrap in (lambda fn, **_: fn, compile):
        simulator = amonarch.Simulator(dp=2, hardware="h100")
        with simulator.mesh.activate():
            with torch.device("cuda"):  # where torch 2.11 would also put Adam's counters
                model, x = wrap(Block()), torch.randn(4, 4)
            update = wrap(torch.optim.AdamW(model.parameters()).step, warmup=1)
            for _ in range(4):
                model.zero_grad(set_to_none=False)
                model(x).sum().backward()
                update()
        seconds.append(simulator.report().ranks[0].compute)
    assert seconds[1] == pytest.approx(seconds[0], rel=0.1) and seconds[0] > 0
