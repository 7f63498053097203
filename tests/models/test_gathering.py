"""What `fsdp` gathers and frees, and what a module may do with its parameters meanwhile."""

import contextlib
import copy
import gc
import os
import pickle
import signal
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import fail_on, pids_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import amonarch
from amonarch import fetch, parallelize, shard
from amonarch.handles.handle import ref_of
from amonarch.models.fsdp.blocks import find_blocks


def layers(count=4, width=6):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


def both(local, mesh, **options):
    return local, parallelize(copy.deepcopy(local), mesh, **{"fsdp": "dp"} | options)


def grads_of(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


async def assert_close(remote, local, tolerance=2e-5):
    torch.testing.assert_close(await fetch(remote), local, atol=tolerance, rtol=tolerance)


def step_of(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def gathers(traffic):
    return sum(item.kind == "all_gather" for item in traffic)


class Borrowing(nn.Module):
    """Uses its layers' parameters without calling them, out of order, and leaves one unused."""

    def __init__(self):
        super().__init__()
        self.layers, self.unused = layers(), nn.Linear(6, 6)
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.shifts = nn.ParameterList(torch.randn(6) for _ in range(2))

    def forward(self, x):
        x = F.linear(x, self.layers[3].weight, self.layers[0].bias)
        for at in (2, 0, 2, 1):
            x = self.layers[at](x).tanh() * self.scale + self.shifts[at % 2]
        return x @ self.layers[1].weight + sum(p.norm() for p in self.layers[3].parameters())


class Writing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.table = layers(), nn.Embedding(5, 6, max_norm=1.0)

    def forward(self, x):
        self.layers[0].weight.data.clamp_(-0.2, 0.2)
        self.layers[1].bias.data = self.layers[1].bias.data * 0.5
        x = self.layers[:2](x + self.table(torch.tensor([1, 3], device=x.device)).sum(0))
        with torch.no_grad():  # while it is being gathered ahead
            next(self.layers[2].parameters()).mul_(0.9)
        return self.layers[2:](x)


class Recomputing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(lambda x, m: m(F.linear(x, m.weight)), x, layer, use_reentrant=False)
        return x


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(4, 2, 5, dropout=0, batch_first=True)

    def forward(self, x):
        return self.encoder(self.lstm(x.view(-1, 2, 3))[0]) * torch.arange(4, device=x.device)


def convolutions():
    normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 3, 1))
    parts = nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 3, (2, 1)), nn.BatchNorm2d(3), normed
    return nn.Sequential(*parts).to(memory_format=torch.channels_last)


ODD = [Borrowing, Writing, Recomputing, Sequences, convolutions]


@pytest.mark.parametrize("make", ODD)
@pytest.mark.parametrize("how", ["eager", "kept", pytest.param("compiled", marks=pytest.mark.slow)])
async def test_any_module_trains_as_in_one_process(pair, make, how):
    local, model = both(make(), pair, keep_gathered=how == "kept")
    step, expected = step_of(model), step_of(local)
    step = amonarch.compile(step, warmup=1) if how == "compiled" else step
    for x in torch.randn(6 if how == "compiled" else 2, 5, 6):
        with pair.activate():
            loss = step(shard(x, pair, dp=0))
        await assert_close(loss, expected(x))
    await assert_close(model.state_dict(), local.state_dict())


@pytest.mark.parametrize("make", ODD)
async def test_any_module_computes_in_bfloat16(pair, make):
    local, model = both(make(), pair, dtype=torch.bfloat16)
    x = torch.randn(8, 6)
    with pair.activate():
        assert model(shard(x, pair, dp=0)).dtype is torch.bfloat16
        loss = step_of(model)(shard(x, pair, dp=0))
    local(x)
    await assert_close(loss, step_of(local)(x), 0.05)
    await assert_close(model.state_dict(), local.state_dict(), 0.05)


async def test_several_mesh_dimensions_and_copies_along_another(mesh):
    for dims in (("dp", "tp"), "tp"):
        local, model = both(layers(width=5), mesh, fsdp=dims)
        x = torch.randn(7, 5)
        await assert_close(step_of(model)(shard(x, mesh, dp=0, tp=0)), step_of(local)(x))
        await assert_close(model.state_dict(), local.state_dict())


@pytest.mark.parametrize(("keep_gathered", "again"), [(False, 3), (True, 0)])
def test_a_block_is_gathered_once_each_way(pair, keep_gathered, again):
    model = parallelize(layers(), pair, fsdp="dp", keep_gathered=keep_gathered)
    x = shard(torch.randn(4, 6), pair, dp=0)
    for _ in range(2):
        with pair.traffic() as forward:
            loss = model(x).sum()
        with pair.traffic() as backward:
            loss.backward()
        # The first layer's input needs no gradient, so backward has no use for its weight.
        assert (gathers(forward), gathers(backward)) == (4, again)
        assert {item.kind for item in backward} <= {"all_gather", "reduce_scatter"}


def test_the_order_of_the_blocks_is_learned(pair):
    class Reversed(nn.Sequential):
        def forward(self, x):
            for layer in reversed(self):
                x = layer(x)
            return x

    model = parallelize(Reversed(*layers()), pair, fsdp="dp")
    x, counts = shard(torch.randn(4, 6), pair, dp=0), []
    for _ in range(2):
        with pair.traffic() as traffic:
            model(x)
        counts.append(gathers(traffic))
    assert counts == [7, 4]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("keep_gathered", "total"), [(False, 8), (True, 4)])
def test_a_recomputation_gathers_for_its_backward_too(pair, reentrant, keep_gathered, total):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = checkpoint(layer, x, use_reentrant=reentrant)
            return x

    model = parallelize(Checkpointed(*layers()), pair, fsdp="dp", keep_gathered=keep_gathered)
    x = shard(torch.randn(4, 6), pair, dp=0).requires_grad_()
    with pair.traffic() as traffic:
        model(x).sum().backward()
    assert gathers(traffic) == total


async def test_kept_blocks_serve_later_calls_until_their_parameters_change(pair):
    local, model = both(layers(), pair, keep_gathered=True)
    x = torch.randn(4, 6)
    with torch.inference_mode():
        model(shard(x, pair, dp=0))
    with pair.traffic() as traffic:
        model(shard(x, pair, dp=0))
    assert gathers(traffic) == 0
    for each in (local, model):
        each[1].weight.data.mul_(2)
        each[2].weight.data = each[2].weight.data + 1
    await assert_close(model(shard(x, pair, dp=0)).detach(), local(x))


def simulated_peak(count, how):
    """In blocks, over what the parameters and gradients take."""
    simulator = amonarch.Simulator(dp=64)
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(count)))
    parallelize(model, simulator.mesh, fsdp="dp")
    model.requires_grad_(how != "frozen")
    with simulator.mesh.activate():
        x = shard(torch.zeros(64, 512, device="cuda"), simulator.mesh, dp=0).requires_grad_()

    def step():
        with torch.set_grad_enabled(how != "no_grad"):
            loss = model(x).sum()
        if loss.requires_grad:
            torch.autograd.backward(loss, retain_graph=how == "frozen")
        x.grad = None
        model.zero_grad()

    (amonarch.compile(step) if how == "compiled" else step)()
    return simulator.report().peak_memory / (4 * 512**2) - 2 * count / 64


@pytest.mark.parametrize(
    ("how", "blocks"), [("no_grad", 2), ("frozen", 3), ("eager", 4), ("compiled", 4)]
)
def test_memory_does_not_grow_with_the_number_of_blocks(how, blocks):
    assert simulated_peak(16, how) <= blocks + 0.1


@pytest.mark.slow
async def test_nothing_stays_on_the_workers(pair, live_tensors):
    model = parallelize(Borrowing(), pair, fsdp="dp", dtype=torch.bfloat16)
    x = shard(torch.randn(4, 6), pair, dp=0)
    before = live_tensors()
    with pair.activate():
        step_of(model)(x)
        model(x)
        model.layers[1](x)
    assert live_tensors() == before


@pytest.mark.parametrize("keep_gathered", [False, True])
async def test_a_dropped_model_is_freed_without_the_collector(pair, keep_gathered):
    local, model = both(layers(), pair, keep_gathered=keep_gathered)
    x = torch.randn(4, 6)
    model(shard(x, pair, dp=0)).sum().backward()
    model(shard(x, pair, dp=0))
    layer, weight = copy.deepcopy(model[1]), weakref.ref(ref_of(model[1].weight))
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
    with pair.traffic() as traffic:
        await assert_close(layer(shard(x, pair, dp=0)).detach(), local[1](x))
    assert gathers(traffic) == 1


async def test_names_ties_hooks_and_submodules_stay(pair):
    local = layers()
    local[3].weight = local[0].weight
    seen = []
    local[1].register_forward_pre_hook(lambda module, args: seen.append(module.weight.shape))
    local, model = both(local, pair)
    model[2].weight.register_hook(lambda grad: seen.append(grad.sharding))
    assert model[3].weight is model[0].weight and model[0].weight.sharding == {"dp": 0}
    assert [*model.state_dict()] == [*local.state_dict()] and repr(model) == repr(local)
    x = torch.randn(4, 6)
    model(shard(x, pair, dp=0)).sum().backward()
    assert seen == [(6, 6), {"dp": 0}]
    local(x).sum().backward()
    await assert_close(grads_of(model), grads_of(local))
    with pair.traffic() as traffic:
        alone = model[2](shard(x, pair, dp=0))
    assert gathers(traffic) == 1
    await assert_close(alone.detach(), local[2](x))
    outside = F.linear(shard(x, pair, dp=0), model[1].weight)
    await assert_close(outside.detach(), F.linear(x, local[1].weight))


async def test_autograd_works_as_on_one_device(pair):
    def gradients(model, x):
        loss = model(x).tanh().sum() + model(x * 2).square().sum()
        first = torch.autograd.grad(loss, [*model.parameters()], create_graph=True)
        loss.backward(retain_graph=True)
        sum(grad.square().sum() for grad in first).backward()
        per_row = torch.func.vmap(model)(x)
        by_func = torch.func.grad(lambda p: torch.func.functional_call(model, p, x).sum())
        rest = per_row.detach(), by_func({n: p.detach() for n, p in model.named_parameters()})
        return [grad.detach() for grad in first], grads_of(model), rest

    local, model = both(layers(), pair)
    x = torch.randn(4, 6)
    await assert_close(gradients(model, shard(x, pair, dp=0)), gradients(local, x), 1e-4)


def test_backward_refuses_a_parameter_that_was_written_since_forward(pair):
    model = parallelize(layers(), pair, fsdp="dp")
    loss = model(shard(torch.randn(4, 6), pair, dp=0)).sum()
    with torch.no_grad():
        model[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


async def test_a_returned_parameter_can_be_read_after_its_block_is_freed(pair):
    class Returning(nn.Linear):
        def forward(self, x):
            return super().forward(x), self.weight.t()

    local, model = both(Returning(6, 5), pair)
    _, weight = model(shard(torch.randn(4, 6), pair, dp=0))
    await assert_close(weight.detach(), local.weight.t())


@pytest.mark.parametrize(
    ("error", "where"),
    [
        (KeyboardInterrupt, "forward"),
        (ValueError, "coalescing"),
        (ValueError, "forward"),
        (KeyboardInterrupt, "backward"),
    ],
)
@pytest.mark.slow
async def test_training_goes_on_after_an_exception(pair, live_tensors, error, where):
    def fail(*_):
        raise error

    local, model = both(layers(), pair)
    x, before = torch.randn(4, 6), live_tensors()
    if where == "backward":
        hook = model[2].weight.register_hook(fail)
    else:
        hook = model[2].register_forward_pre_hook(fail)
    block = amonarch.coalescing() if where == "coalescing" else contextlib.nullcontext()
    with contextlib.suppress(error), block:
        step_of(model)(shard(x, pair, dp=0))
        pytest.fail("the hook did not run")
    hook.remove()
    assert model[2].weight is next(model[2].parameters())
    model.zero_grad()
    with amonarch.coalescing():
        step_of(model)(shard(x, pair, dp=0))
    step_of(local)(x)
    await assert_close(model.state_dict(), local.state_dict())
    assert live_tensors() == before


async def test_copies_of_a_model_are_models_of_their_own(pair):
    local, model = both(layers(), pair)
    twin, x = copy.deepcopy(model), torch.randn(4, 6)
    expected = local(x)
    with pair.traffic() as traffic:
        loss = twin(model(shard(x, pair, dp=0))).sum()
    assert gathers(traffic) == 8
    loss.backward()
    local_twin = copy.deepcopy(local)
    local_twin(expected).sum().backward()
    await assert_close([grads_of(model), grads_of(twin)], [grads_of(local), grads_of(local_twin)])
    fetched = await fetch(model)
    torch.testing.assert_close(pickle.loads(pickle.dumps(fetched))(x), expected)


async def test_parallelizing_again_replaces_the_options(pair):
    local, model = both(layers(), pair, dtype=torch.bfloat16)
    x = torch.randn(4, 6)
    for options, count in (({"fsdp": "dp"}, 4), ({}, 0)):
        parallelize(model, pair, **options)
        with pair.traffic() as traffic:
            y = model(shard(x, pair, dp=0))
        assert gathers(traffic) == count
        await assert_close(y.detach(), local(x))


@pytest.mark.leaves_failures
async def test_a_failure_in_one_part_reaches_the_loss(pair):
    local, model = both(layers(), pair)
    x = torch.randn(4, 6)
    with torch.no_grad():
        part = model[2].weight.local()
        part.copy_(fail_on(2, part))
    with pytest.raises(amonarch.RemoteException):
        await fetch(step_of(model)(shard(x, pair, dp=0)))
    await amonarch.copy_weights(local, model)
    await assert_close(step_of(model)(shard(x, pair, dp=0)), step_of(local)(x))


@pytest.mark.slow
@pytest.mark.parametrize("keep_gathered", [False, True])
async def test_a_worker_is_lost_between_forward_and_backward(keep_gathered):
    async with amonarch.local_mesh(dp=2, device="cpu") as mesh:
        local, model = both(layers(), mesh, keep_gathered=keep_gathered)
        x = torch.randn(4, 6)
        loss = model(shard(x, mesh, dp=0)).sum()
        os.kill(pids_of(mesh)[1], signal.SIGKILL)
        with pytest.raises(amonarch.WorkerLost):
            await fetch(loss * 2)
        await mesh.restart()
        loss.backward()
        with pytest.raises(amonarch.AmonarchError, match=r"(?i)lost"):
            await fetch(model[0].weight.grad)
        model.zero_grad()
        await amonarch.copy_weights(local, model)
        await assert_close(step_of(model)(shard(x, mesh, dp=0)), step_of(local)(x))


def test_blocks_are_the_items_of_lists_and_what_lies_beside_them():
    def stage(count):
        return nn.ModuleDict({"layers": layers(count, 32), "norm": nn.LayerNorm(32)})

    model = nn.Module()
    model.embed = nn.Embedding(32, 32)
    model.deep = nn.Sequential(*(layers(2, 16) for _ in range(2)))
    model.stages = nn.ModuleList([stage(2), stage(2)])
    model.head = nn.Linear(32, 32)
    names = {module: name for name, module in model.named_modules()}
    assert [[names[root] for root in block.roots] for block in find_blocks(model)] == [
        *(["embed"], ["deep.0"], ["deep.1"], ["stages.0.layers.0"], ["stages.0.layers.1"]),
        *(["stages.0.norm", "stages.1.layers.0"], ["stages.1.layers.1"], ["stages.1.norm", "head"]),
    ]


@pytest.mark.parametrize(
    "options", [{"dtype": "bf16"}, {"dtype": torch.int8}, {"keep_gathered": 2}]
)
def test_a_bad_option_leaves_the_model_alone(pair, options):
    model = layers()
    with pytest.raises(TypeError, match=next(iter(options))):
        parallelize(model, pair, fsdp="dp", **options)
    assert not isinstance(model[0].weight, amonarch.Tensor)
